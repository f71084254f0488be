"""What `Ema` must know of a `fit`: the backend, the other callbacks and the optimizer's steps."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from ema_jax._text import require

_MOST_REJECTED = 32  # Steps in a row that loss scaling may reject while it finds its scale.
_FINALIZE = "finalize_variable_values"
_NEEDS_JAX = "ema_jax.keras needs Keras's JAX backend. Set KERAS_BACKEND=jax before Python starts."

try:
    import keras
except ModuleNotFoundError as error:
    # Importing Keras imports its backend, which is TensorFlow unless the user chose another.
    # https://github.com/keras-team/keras/blob/v3.16.0/keras/src/backend/__init__.py
    if str(error.name).startswith(("tensorflow", "torch")):
        raise ImportError(_NEEDS_JAX) from error
    keras = require("keras", "keras")


def check_backend() -> None:
    """Refuses any backend but JAX."""
    backend = keras.config.backend()
    if backend != "jax":
        raise ValueError(f"The backend is {backend!r}, but {_NEEDS_JAX}")


def listed_around(callback: Any) -> tuple[list[Any], list[Any]]:
    """The callbacks before this one, and those after it. Call this from one of its hooks.

    Keras gives a callback no reference to the `CallbackList` that calls it, so this looks for the
    list on the call stack. A callback that is called in some other way has no neighbours.
    https://github.com/keras-team/keras/blob/v3.16.0/keras/src/callbacks/callback_list.py
    """
    for variables in _callers_variables():
        caller: Any = variables.get("self")
        if isinstance(caller, keras.callbacks.CallbackList) and callback in caller.callbacks:
            position = caller.callbacks.index(callback)
            return caller.callbacks[:position], caller.callbacks[position + 1 :]
    return [], []


def fit_validates(model: Any) -> bool:
    """Whether the `fit` that is calling a hook has validation data.

    Keras does not tell a callback, so this looks at the call stack. By the time of the first hook,
    `fit` has turned any `validation_split` into `validation_data`.
    https://github.com/keras-team/keras/blob/v3.16.0/keras/src/backend/jax/trainer.py
    """
    for variables in _callers_variables():
        if variables.get("self") is model and "validation_data" in variables:
            return variables["validation_data"] is not None
    return False


def _callers_variables() -> Iterator[Mapping[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_locals
        frame = frame.f_back


def check_backups(callbacks: list[Any], *, has_prefix: bool) -> None:
    """Refuses a `BackupAndRestore` that would restore weights with no average to match them."""
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.BackupAndRestore):
            continue
        if not has_prefix:
            raise ValueError(
                "BackupAndRestore does not save the average, so a resumed `fit` would lose it. "
                "Pass Ema a prefix of its own, such as prefix='run'."
            )
        if callback.save_freq != "epoch":
            raise ValueError(
                "BackupAndRestore would restore weights from within an epoch, and Ema saves its "
                "average at an epoch's end. Pass save_freq='epoch'."
            )


def check_order(before: list[Any], after: list[Any]) -> None:
    """Refuses a callback that would keep the wrong weights, beside an `Ema` that swaps.

    The callbacks `before` the `Ema` see the raw weights, and those `after` it see the average.
    """
    if any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in after):
        raise ValueError(
            "BackupAndRestore is listed after Ema, so it would back up the average in place of "
            "the raw weights. List BackupAndRestore before Ema."
        )
    for callback in filter(_keeps_by_validation, before):
        name = type(callback).__name__
        raise ValueError(
            f"{name} is listed before Ema, so it would judge the average but keep the raw "
            f"weights. To keep the model that was scored, list {name} after Ema. To keep the raw "
            "weights, pass Ema(swap_on_epoch=False)."
        )


def _keeps_by_validation(callback: Any) -> bool:
    """Whether it chooses the weights to keep, or names their file, by a validation score."""
    if isinstance(callback, keras.callbacks.EarlyStopping):
        keeps_best = callback.restore_best_weights
    elif hasattr(callback, "save_best_only"):  # ModelCheckpoint, and the newer OrbaxCheckpoint.
        keeps_best = callback.save_best_only
    else:
        return False
    names_by_score = "{val_" in str(getattr(callback, "filepath", ""))
    return names_by_score or (keeps_best and callback.monitor.startswith("val_"))


def real_steps(optimizer: Any) -> jax.Array:
    """The steps that changed the weights: none that only accumulate or that were rejected."""
    count = _stepping_optimizer(optimizer).iterations
    return getattr(count, "value", count)  # A variable, or under accumulation an array.


def most_batches_for_a_step(optimizer: Any) -> int:
    """After this many batches, an optimizer that is in use has taken a real step."""
    batches = _batches_per_step(_stepping_optimizer(optimizer))
    if hasattr(optimizer, "inner_optimizer"):
        return batches * _MOST_REJECTED
    return batches


def has_own_average(optimizer: Any) -> bool:
    """Whether the optimizer, or any that it wraps, has `use_ema=True`."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    members = getattr(optimizer, "optimizers", [optimizer])
    return any(member.use_ema for member in members)


def _stepping_optimizer(optimizer: Any) -> Any:
    """The optimizer, inside any wrappers, whose `iterations` are the real steps."""
    # A LossScaleOptimizer does not call its inner optimizer when the gradients are non-finite.
    # https://github.com/keras-team/keras/blob/v3.16.0/keras/src/optimizers/loss_scale_optimizer.py
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)

    # A MultiOptimizer counts every batch, even while its members only accumulate gradients. It
    # neither builds nor calls a member that has no variables.
    # https://github.com/keras-team/keras/blob/v3.16.0/keras/src/optimizers/multi_optimizer.py
    members = [member for member in getattr(optimizer, "optimizers", ()) if member.built]
    return min(members, key=_batches_per_step, default=optimizer)


def _batches_per_step(optimizer: Any) -> int:
    return optimizer.gradient_accumulation_steps or 1


class _StopHook:
    """Stands in for an optimizer's `finalize_variable_values`, for one call."""

    def __init__(self, optimizer: Any, action: Callable[[], None]) -> None:
        self._optimizer = optimizer
        self._action = action
        self._replaced = vars(optimizer).get(_FINALIZE)  # None, unless the user has patched it.
        vars(optimizer)[_FINALIZE] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.remove()
        self._action()
        return self._optimizer.finalize_variable_values(*args, **kwargs)

    def remove(self) -> None:
        del vars(self._optimizer)[_FINALIZE]
        if self._replaced is not None:
            vars(self._optimizer)[_FINALIZE] = self._replaced


def add_stop_hook(optimizer: Any, action: Callable[[], None]) -> None:
    """Calls `action` when the epochs of `fit` stop, even on an error. An optimizer gets one hook.

    Keras calls no callback after an error or a Ctrl-C. But the `finally` around the epochs calls
    the optimizer's `finalize_variable_values`. So add the hook within an epoch: it is then sure to
    be called, and to remove itself.
    https://github.com/keras-team/keras/blob/v3.16.0/keras/src/backend/jax/trainer.py
    """
    if not isinstance(vars(optimizer).get(_FINALIZE), _StopHook):
        _StopHook(optimizer, action)


def remove_stop_hook(optimizer: Any) -> None:
    """Removes a hook that was never called: a custom loop does not finalize the optimizer."""
    hook = vars(optimizer).get(_FINALIZE)
    if isinstance(hook, _StopHook):
        hook.remove()
