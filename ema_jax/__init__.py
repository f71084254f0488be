"""Weight averaging for JAX."""

import importlib
from typing import TYPE_CHECKING

from ema_jax import momentum, presets, schedules
from ema_jax._base._mask import select
from ema_jax._base._shard_over import shard_over
from ema_jax._core._functions import ema_init, ema_update
from ema_jax._optax._access import ema_params, has_ema, set_ema
from ema_jax._optax._migrate import migrate
from ema_jax._optax._transform import Averaging, ema, switch_ema
from ema_jax._state import ParamsEmaState
from ema_jax._train_state import TrainState
from ema_jax._training._batch_stats import recompute_batch_stats
from ema_jax._training._keep_best import KeepBest, keep_best
from ema_jax._training._report import metrics, summary
from ema_jax.schedules import Decay

__all__ = [
    "Averaging",
    "Decay",
    "KeepBest",
    "ParamsEmaState",
    "TrainState",
    "ema",
    "ema_init",
    "ema_params",
    "ema_update",
    "has_ema",
    "keep_best",
    "metrics",
    "migrate",
    "momentum",
    "presets",
    "recompute_batch_stats",
    "schedules",
    "select",
    "set_ema",
    "shard_over",
    "summary",
    "switch_ema",
]

if TYPE_CHECKING:
    from ema_jax import checkpoint as checkpoint
    from ema_jax import keras as keras
    from ema_jax import nnx as nnx
    from ema_jax import posthoc as posthoc
else:

    def __getattr__(name: str) -> object:
        # These import Orbax, Keras or NNX, which take seconds, so they load on first use.
        if name in ("checkpoint", "keras", "nnx", "posthoc"):
            return importlib.import_module(f"ema_jax.{name}")
        raise AttributeError(f"module 'ema_jax' has no attribute {name!r}")
