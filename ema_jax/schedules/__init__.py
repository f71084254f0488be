"""Decay schedules. `t` is the number of steps finished before the update: 0 on the first."""

from ema_jax.schedules._config import from_config, to_config
from ema_jax.schedules._decays import (
    constant,
    cosine,
    debiased,
    dynamic,
    every,
    half_life,
    inverse_power,
    power,
    start_at,
    uniform,
)
from ema_jax.schedules._horizon import Horizon, horizon, step_weights
from ema_jax.schedules._schedule import Schedule

__all__ = [
    "Horizon",
    "Schedule",
    "constant",
    "cosine",
    "debiased",
    "dynamic",
    "every",
    "from_config",
    "half_life",
    "horizon",
    "inverse_power",
    "power",
    "start_at",
    "step_weights",
    "to_config",
    "uniform",
]
