"""Weight averaging for JAX."""

from ema_jax import momentum, presets, schedules
from ema_jax._keep_best import keep_best
from ema_jax._lookup import ema_params, has_ema, set_ema
from ema_jax._mask import select
from ema_jax._placement import shard_over
from ema_jax._state import ParamsEmaState
from ema_jax._train_state import TrainState
from ema_jax._transform import ema, switch_ema
from ema_jax._update import ema_init, ema_update

__all__ = [
    "ParamsEmaState",
    "TrainState",
    "ema",
    "ema_init",
    "ema_params",
    "ema_update",
    "has_ema",
    "keep_best",
    "momentum",
    "presets",
    "schedules",
    "select",
    "set_ema",
    "shard_over",
    "switch_ema",
]
