"""The callback: what happens at each of Keras's hooks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ema_jax._devices.placement import to_numpy
from ema_jax._files.storage.locations import PathLike
from ema_jax._paths import PyTree
from ema_jax.keras._average import Average
from ema_jax.keras._files import Files, paths_that_differ
from ema_jax.keras._fit import (
    add_stop_hook,
    check_backend,
    check_backups,
    check_order,
    fit_validates,
    has_own_average,
    keras,
    listed_around,
    most_batches_for_a_step,
    real_steps,
    remove_stop_hook,
)
from ema_jax.keras._weights import Values, swaps_in, values_of, variables_of
from ema_jax.schedules._decays import resolve
from ema_jax.schedules._schedule import Decay


class Ema(keras.callbacks.Callback):  # pyright: ignore[reportGeneralTypeIssues]
    """Averages a model's weights during `fit`, and validates with the average.

    Training always goes on from the raw weights. The schedule counts the optimizer's real steps.
    A second `fit` with this callback goes on with its average. Integer variables, and those with
    `overwrite_with_gradient` such as float8's scales, are copied.

    Args:
        decay: As for `ema_jax.ema`.
        dynamic: As for `ema_jax.ema`.
        start_step: As for `ema_jax.ema`.
        every: As for `ema_jax.ema`.
        prefix: Each epoch writes `<prefix>.ema.weights.h5`, `<prefix>.original.weights.h5` and
            `<prefix>.ema.json`. If they exist at the start, the average resumes from them, and
            a model that does not hold the saved weights is refused.
        mask: Which variables to average: `ema_jax.select(...)` over their paths, a dict from each
            `variable.path` to a bool, or a function from `{path: array}` to such a dict. The other
            variables keep their live values.
        swap_on_epoch: Put the average in the model at the end of each epoch, so that callbacks
            listed after this one see it, and `fit` ends with it. Otherwise they see the raw
            weights, and `fit` ends with those. By default, the average that `fit` validates is
            swapped in, so that the weights which were judged are the ones kept.
    """

    def __init__(
        self,
        decay: Decay = 0.999,
        *,
        dynamic: bool = True,
        start_step: int = 0,
        every: int = 1,
        prefix: PathLike | None = None,
        mask: PyTree = None,
        swap_on_epoch: bool | None = None,
    ) -> None:
        super().__init__()
        check_backend()
        self._schedule = resolve(decay, dynamic, start_step, every)
        self._files = None if prefix is None else Files(prefix)
        self._mask = mask
        self._swap_on_epoch = swap_on_epoch
        self._swaps = bool(swap_on_epoch)  # In this `fit`.

        self._average: Average | None = None
        self._averaged_model: Any = None
        self._resume_is_unchecked = False  # Loaded from the files, but not yet trained with.
        self._open_swapped_blocks = 0
        self._batches_in_fit = 0
        self._step_before_fit = 0

    @property
    def ema_weights(self) -> list[np.ndarray]:
        """The average, as `model.get_weights()` would give it."""
        model = self._synced_model()
        average = self._updated_average(model)
        values = values_of(average.variables) | _averaged_weights(model, average)
        return [
            np.array(to_numpy(values[path]), variable.dtype)
            for path, variable in average.variables.items()
        ]

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Within this block, the model holds the average. Its weights return even on an error."""
        model = self._synced_model()
        average = self._updated_average(model)
        with swaps_in(model).holding(model, _averaged_weights(model, average)):
            self._open_swapped_blocks += 1
            try:
                yield
            finally:
                self._open_swapped_blocks -= 1
                # An interrupted `evaluate` or `predict` leaves its state to be synced later.
                # Sync now, or that state would overwrite the weights that are about to return.
                self._synced_model()

    def on_train_begin(self, logs: Any = None) -> None:
        """Checks the callbacks' order, and puts back raw weights that the last `fit` set aside."""
        if self._open_swapped_blocks:
            raise ValueError("Leaving `swapped()` would undo this training. Call `fit` outside it.")
        self._swaps = bool(self._swap_on_epoch)
        if self._swap_on_epoch is None:
            self._swaps = fit_validates(self.model) and self._is_validated()
        before, after = listed_around(self)
        check_backups([*before, *after], has_prefix=self._files is not None)
        if self._swaps:
            self._check_can_swap()
        swaps_in(self.model).begin_fit()
        self._batches_in_fit = 0
        if self._average is not None:
            self._average.stop_following()  # In case the last `fit` was interrupted.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Puts the raw weights back, if the last epoch ended with the average in the model."""
        if self._swaps:
            swaps_in(self.model).begin_epoch()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Updates the average with the step before this one."""
        # If any callback has `on_train_batch_end`, Keras waits for the loss of every batch.
        # https://github.com/keras-team/keras/blob/v3.16.0/keras/src/callbacks/callback_list.py
        model = self._synced_model()
        add_stop_hook(model.optimizer, swaps_in(model).end_validation)
        if self._average is not None and self._average.is_following:
            self._update(model, self._average)
        else:
            # Not in `on_train_begin`, since a later callback may load weights there.
            average = self._updated_average(model)
            self._check_resume(model, average)
            average.follow(real_steps(model.optimizer))
            self._step_before_fit = average.step
        self._batches_in_fit += 1

    def on_test_begin(self, logs: Any = None) -> None:
        """Swaps the average in, unless validation is to score that of another `Ema`."""
        if not self._is_validated():
            return
        model = self._synced_model()
        swaps = swaps_in(model)
        swaps.end_interrupted_validation()
        average = self._updated_average(model)
        self._check_resume(model, average, is_training=False)
        swaps.begin_validation(model, _averaged_weights(model, average))

    def on_test_end(self, logs: Any = None) -> None:
        """Puts back the weights from before validation."""
        swaps_in(self.model).end_validation()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Updates the average with the last step, writes the files, and swaps if asked to."""
        model = self._synced_model()
        average = self._updated_average(model)
        has_stepped = average.step > self._step_before_fit
        if not has_stepped and self._batches_in_fit >= most_batches_for_a_step(model.optimizer):
            raise ValueError(
                "`model.optimizer` has taken no step, and Ema counts by its steps. If the model "
                "has optimizers of its own, give one of them to `compile`."
            )
        if self._files is not None:
            self._files.save(model, _averaged_weights(model, average), average.step)
        if self._swaps:
            swaps_in(model).end_epoch(model, average.values)

    def on_train_end(self, logs: Any = None) -> None:
        """Leaves the raw weights in the model, or under `swap_on_epoch` the average."""
        model: Any = self.model
        remove_stop_hook(model.optimizer)
        if self._average is not None:
            self._average.stop_following()
        swaps = swaps_in(model)
        if self._swaps and not swaps.is_between_epochs:  # A resumed run had no epoch left.
            average = self._updated_average(model)
            self._check_resume(model, average)
            swaps.end_epoch(model, average.values)

    def _synced_model(self) -> Any:
        """The model, with the results of the last step in its variables.

        Between steps, Keras keeps the arrays outside the variables. Reading a callback's `model`
        property puts them back.
        https://github.com/keras-team/keras/blob/v3.16.0/keras/src/callbacks/callback.py
        """
        model: Any = self.model
        if model is None or not model.built:
            raise ValueError(
                "Ema has no built model yet. Pass it to `fit`, or call `set_model(model)` first."
            )
        return model

    def _updated_average(self, model: Any) -> Average:
        """The average of this model, including the optimizer's latest step."""
        if self._average is None or self._averaged_model is not model:
            self._average = self._first_average(model)
            self._averaged_model = model
        self._average.attach(variables_of(model))
        if self._average.is_following:
            self._update(model, self._average)
        return self._average

    def _first_average(self, model: Any) -> Average:
        """The average in the files if there is one, or else a copy of the model's weights."""
        variables = variables_of(model)
        if self._files is None or not self._files.exist():
            self._resume_is_unchecked = False
            return Average(variables, self._mask, values_of(variables), step=0)

        saved, step = self._files.load(model)
        average = Average(variables, self._mask, saved, step)
        selected = average.values
        left_out = {path: value for path, value in saved.items() if path not in selected}
        if left_out:
            self._files.check_left_out(model, left_out)
        self._resume_is_unchecked = True
        return average

    def _update(self, model: Any, average: Average) -> None:
        raw = values_of(average.variables) | swaps_in(model).set_aside()
        average.update(raw, real_steps(model.optimizer), self._schedule)

    def _check_resume(self, model: Any, average: Average, *, is_training: bool = True) -> None:
        """Refuses an average that was loaded from the files of a run with other weights."""
        if self._files is None or not self._resume_is_unchecked:
            return
        holds_average = not paths_that_differ(average.values, values_of(average.variables))
        if holds_average and not is_training:
            return
        restore_raw = is_training and self._swaps
        self._files.check_model(model, holds_average=holds_average, restore_raw=restore_raw)
        if is_training:
            self._resume_is_unchecked = False

    def _check_can_swap(self) -> None:
        """Refuses a `fit` in which `swap_on_epoch` would lose the raw weights or the average."""
        model: Any = self.model
        if has_own_average(model.optimizer):
            raise ValueError(
                "The optimizer has use_ema=True, so Keras would end `fit` by writing its own "
                "average over that of Ema. Drop use_ema, or pass swap_on_epoch=False."
            )
        before, after = listed_around(self)
        if any(other._swap_on_epoch for other in _emas_among(after)):
            raise ValueError(
                "Two Ema callbacks have swap_on_epoch=True, but the model can hold only one "
                "average. Set it on the one that validation should score."
            )
        check_order(before, after)

    def _is_validated(self) -> bool:
        """Whether this `Ema` is validated: that with `swap_on_epoch=True`, or else the first."""
        before, after = listed_around(self)
        emas = [*_emas_among(before), self, *_emas_among(after)]
        for ema in emas:
            if ema._swap_on_epoch:
                return ema is self
        return emas[0] is self


def _emas_among(callbacks: list[Any]) -> list[Ema]:
    return [callback for callback in callbacks if isinstance(callback, Ema)]


def _averaged_weights(model: Any, average: Average) -> Values:
    """What to put in the model to make it the averaged model.

    A variable that the mask leaves out needs its raw value, if another `Ema` has swapped it.
    """
    return swaps_in(model).set_aside() | average.values
