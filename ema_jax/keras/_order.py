"""The callbacks listed beside an `Ema`, and whether their order suits `swap_on_epoch`."""

import inspect
from typing import Any

from _ema_jax.text import warn
from ema_jax.keras._backend import keras


def listed_around(callback: Any) -> tuple[list[Any], list[Any]]:
    """The callbacks before this one, and those after it. Call this from one of its hooks.

    Keras gives a callback no reference to the `CallbackList` that calls it, so this looks for the
    list on the call stack. A callback that is called in some other way has no neighbours.
    https://github.com/keras-team/keras/blob/v3.16.0/keras/src/callbacks/callback_list.py
    """
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, keras.callbacks.CallbackList) and callback in caller.callbacks:
            position = caller.callbacks.index(callback)
            return caller.callbacks[:position], caller.callbacks[position + 1 :]
        frame = frame.f_back
    return [], []


def check_order(before: list[Any], after: list[Any]) -> None:
    """Under `swap_on_epoch`, callbacks `before` see the raw weights, and `after` the average."""
    for callback in after:
        if isinstance(callback, keras.callbacks.BackupAndRestore) and callback.save_freq == "epoch":
            raise ValueError(
                "BackupAndRestore is listed after Ema(swap_on_epoch=True), so it would back up the "
                "average in place of the raw weights. List BackupAndRestore before Ema."
            )
    for callback in before:
        if _keeps_best_by_validation(callback):
            name = type(callback).__name__
            warn(
                f"{name} is listed before Ema(swap_on_epoch=True), so it judges the average by "
                f"{callback.monitor!r} but keeps the raw weights. To keep the model that was "
                f"scored, list {name} after Ema."
            )


def _keeps_best_by_validation(callback: Any) -> bool:
    if isinstance(callback, keras.callbacks.EarlyStopping):
        keeps_best = callback.restore_best_weights
    elif hasattr(callback, "save_best_only"):  # ModelCheckpoint, and the newer OrbaxCheckpoint.
        keeps_best = callback.save_best_only
    else:
        return False
    return keeps_best and callback.monitor.startswith("val_")
