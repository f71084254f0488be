"""Decay schedules. `t` is the number of steps finished before the update: 0 on the first."""

from ema_jax.schedules._config import from_config, to_config
from ema_jax.schedules._decays import constant, cosine, debiased, dynamic, dynamic_from_rate
from ema_jax.schedules._decays import flat_from_rate, half_life, inverse_power, power, uniform
from ema_jax.schedules._decays import at_least, every, only_on, resolve, shifted, start_at
from ema_jax.schedules._horizon import CHUNK, Horizon, horizon, run_length, running_sum
from ema_jax.schedules._horizon import step_weights
from ema_jax.schedules._schedule import Decay, Schedule, float64_rates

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
