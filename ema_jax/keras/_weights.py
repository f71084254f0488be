"""A model's weights by path, and swapping other values into the model for a while."""

import contextlib
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax

from ema_jax._devices.placement import fresh_copy, to_numpy
from ema_jax._text import warn

Variables: TypeAlias = dict[str, Any]  # Keras variables, by path.
Values: TypeAlias = dict[str, jax.Array]  # The arrays that variables hold, by path.


def variables_of(model: Any) -> Variables:
    """`model.weights`, in order, by path. A repeated path gets a suffix, as in `dense/bias#2`."""
    # A path is made of layers' names, and Keras lets two parts of a model use the same names.
    # https://github.com/keras-team/keras/blob/v3.16.0/keras/src/backend/common/variables.py
    variables: Variables = {}
    for variable in model.weights:
        path = variable.path
        occurrence = 1
        while path in variables:
            occurrence += 1
            path = f"{variable.path}#{occurrence}"
        variables[path] = variable
    return variables


def values_of(variables: Variables) -> Values:
    """The arrays that the variables hold now."""
    return {path: variable.value for path, variable in variables.items()}


def assign(variables: Variables, values: Values) -> None:
    """Puts each value in the variable with that path, without a copy."""
    for path, value in values.items():
        variables[path].assign(value)


def checksum(values: Values) -> int:
    """A number to recognise these values by, without keeping them. Every process must call it."""
    total = 0
    for value in values.values():
        total = zlib.crc32(to_numpy(value).tobytes(), total)
    return total


class Swap:
    """Puts values in some of a model's variables, and keeps the values that they replace."""

    def __init__(self, model: Any, values: Values) -> None:
        variables = variables_of(model)
        self.variables = {path: variables[path] for path in variables if path in values}
        self.replaced = values_of(self.variables)
        # `evaluate` and `predict` donate the model's arrays, so the model gets copies.
        # https://github.com/keras-team/keras/blob/v3.16.0/keras/src/backend/jax/trainer.py
        copies = {
            path: fresh_copy(values[path], variable.dtype)
            for path, variable in self.variables.items()
        }
        assign(self.variables, copies)

    def checksum(self) -> int:
        """The checksum of what the swapped variables hold now."""
        return checksum(values_of(self.variables))


class Swaps:
    """The swaps that are open in one model. All the `Ema` callbacks of that model share them.

    An average enters the model in three ways: for validation, between epochs under
    `swap_on_epoch`, and for a `with` block. These can nest, so a callback must not take the model's
    present weights for the raw ones. `set_aside` gives the raw ones.

    This class must hold no reference to the model, or `_swaps_by_model` would keep the model alive.
    """

    def __init__(self) -> None:
        self._open: list[Swap] = []  # The oldest comes first.
        self._validation: Swap | None = None
        self._between_epochs: Swap | None = None
        self._epoch_checksums: list[int] = []  # Of each average swapped in between epochs.

    @property
    def is_between_epochs(self) -> bool:
        """Whether `end_epoch` is in effect."""
        return self._between_epochs is not None

    def set_aside(self) -> Values:
        """The raw value of each variable that now holds another value."""
        raw: Values = {}
        for swap in reversed(self._open):
            raw.update(swap.replaced)
        return raw

    @contextlib.contextmanager
    def holding(self, model: Any, values: Values) -> Iterator[None]:
        """Within this block, the model holds `values`."""
        swap = self._begin(model, values)
        try:
            yield
        finally:
            self._undo(swap)

    def begin_validation(self, model: Any, average: Values) -> None:
        """Swaps the average in until `end_validation`."""
        self._validation = self._begin(model, average)

    def end_validation(self) -> None:
        """Undoes `begin_validation`, if it is in effect."""
        if self._validation is not None:
            self._undo(self._validation)
            self._validation = None

    def end_interrupted_validation(self) -> None:
        """Cleans up after an `evaluate` outside `fit`, which tells no callback of an error."""
        if self._validation is not None:
            self.end_validation()
            warn(
                "An earlier `evaluate` was interrupted while the model held the average. Ema has "
                "now put back the weights from before that call. If you have loaded other weights "
                "since then, load them again."
            )

    def end_epoch(self, model: Any, average: Values) -> None:
        """Swaps the average in until the next epoch, which may be that of another `fit`."""
        self._between_epochs = self._begin(model, average)
        self._epoch_checksums.append(self._between_epochs.checksum())

    def begin_epoch(self) -> None:
        """Undoes `end_epoch`, if it is in effect."""
        if self._between_epochs is None:
            return
        was_changed = self._between_epochs.checksum() != self._epoch_checksums[-1]
        self._undo(self._between_epochs)
        self._between_epochs = None
        if was_changed:
            raise ValueError(
                "A callback changed the model's weights while the model held the average. The "
                "change would be lost, since training goes on from the raw weights. List that "
                "callback before Ema if it acts at an epoch's end, or after Ema if at its start."
            )

    def begin_fit(self) -> None:
        """Puts back the raw weights of the last `fit`, unless the user has loaded other weights.

        The model may hold the average of any epoch, since `EarlyStopping` restores the best one.
        """
        self.end_interrupted_validation()
        last_swap = self._between_epochs
        if last_swap is not None and last_swap.checksum() in self._epoch_checksums:
            self._undo(last_swap)
        # Whatever the model holds now is what this `fit` trains, and so counts as raw.
        self._between_epochs = None
        self._epoch_checksums.clear()
        self._open.clear()

    def _begin(self, model: Any, values: Values) -> Swap:
        swap = Swap(model, values)
        self._open.append(swap)
        return swap

    def _undo(self, swap: Swap) -> None:
        assign(swap.variables, swap.replaced)
        if swap in self._open:
            self._open.remove(swap)


_swaps_by_model: weakref.WeakKeyDictionary[Any, Swaps] = weakref.WeakKeyDictionary()


def swaps_in(model: Any) -> Swaps:
    """The model's swaps. They outlive a callback, so that a new `Ema` finds the raw weights."""
    if model not in _swaps_by_model:
        _swaps_by_model[model] = Swaps()
    return _swaps_by_model[model]
