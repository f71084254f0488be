"""Choosing the average after training: rebuild any schedule from snapshots of others."""

from ema_jax.posthoc._fit import Fit, fit
from ema_jax.posthoc._folder import VERSION, read_manifest, saved_steps
from ema_jax.posthoc._ordinary import Flat
from ema_jax.posthoc._rebuild import Rebuilt, mix_of, plans, rebuild
from ema_jax.posthoc._runs import open_run
from ema_jax.posthoc._sweep import Sweep, sweep
from ema_jax.posthoc._tracker import Tracker

__all__ = ["Fit", "Rebuilt", "Sweep", "Tracker", "fit", "rebuild", "sweep"]
