"""Choosing the average after training: rebuild any schedule from snapshots of others."""

from ema_jax.posthoc._fit import Fit, fit
from ema_jax.posthoc._rebuild import Rebuilt, rebuild
from ema_jax.posthoc._sweep import Sweep, sweep
from ema_jax.posthoc._tracker import Tracker

__all__ = ["Fit", "Rebuilt", "Sweep", "Tracker", "fit", "rebuild", "sweep"]
