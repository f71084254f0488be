"""Weight averaging for JAX. To read the code, start with `_ema.py`."""

import importlib
from typing import TYPE_CHECKING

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
    "project",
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
    from ema_jax import momentum, presets, schedules
    from ema_jax import nnx as nnx
    from ema_jax import posthoc as posthoc
    from ema_jax._batch_stats import recompute_batch_stats
    from ema_jax._devices.shard_over import shard_over
    from ema_jax._ema import Averaging, ema, ema_init, ema_update
    from ema_jax._keep_best import KeepBest, keep_best
    from ema_jax._lookup import ema_params, has_ema
    from ema_jax._mask import select
    from ema_jax._migrate.migrate import migrate
    from ema_jax._project import project
    from ema_jax._report import metrics, summary
    from ema_jax._restart import set_ema
    from ema_jax._state import ParamsEmaState
    from ema_jax._switch import switch_ema
    from ema_jax._train_state import TrainState
    from ema_jax.schedules._schedule import Decay
else:
    # Each name loads on first use. JAX takes seconds to import, and most commands need none.
    _SUBMODULES = "checkpoint", "keras", "momentum", "nnx", "posthoc", "presets", "schedules"
    _DEFINED_IN = {
        "Averaging": "_ema",
        "Decay": "schedules._schedule",
        "KeepBest": "_keep_best",
        "ParamsEmaState": "_state",
        "TrainState": "_train_state",
        "ema": "_ema",
        "ema_init": "_ema",
        "ema_params": "_lookup",
        "ema_update": "_ema",
        "has_ema": "_lookup",
        "keep_best": "_keep_best",
        "metrics": "_report",
        "migrate": "_migrate.migrate",
        "project": "_project",
        "recompute_batch_stats": "_batch_stats",
        "select": "_mask",
        "set_ema": "_restart",
        "shard_over": "_devices.shard_over",
        "summary": "_report",
        "switch_ema": "_switch",
    }

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"ema_jax.{name}")
        if name not in _DEFINED_IN:
            raise AttributeError(f"module 'ema_jax' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"ema_jax.{_DEFINED_IN[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
