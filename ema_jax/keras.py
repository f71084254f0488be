"""Keras 3 on the JAX backend: the average as a callback."""

import contextlib
import functools
import json
import logging
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from ema_jax._base import fresh_copy, in_first_process, integer, require, scalar_beside, to_numpy
from ema_jax._core import ema_init, step_tree
from ema_jax._storage import PathLike, file_prefix, is_remote, location, read_json, replacing
from ema_jax.schedules import Decay, Schedule, resolve

_BACKEND = "ema_jax.keras needs Keras's JAX backend. Set KERAS_BACKEND=jax before Python starts."
try:
    import keras
except ModuleNotFoundError as error:
    if str(error.name).startswith(("tensorflow", "torch")):
        raise ImportError(_BACKEND) from error
    keras = require("keras", "keras")

__all__ = ["Ema"]

_logger = logging.getLogger("ema_jax")
_validating: set[int] = set()  # The models that hold an average for validation, by id.
_FILES = ".ema.weights.h5", ".ema.json", ".original.weights.h5"
_MOST_REJECTED = 32  # Steps in a row that loss scaling may reject as it finds its scale.


class Ema(keras.callbacks.Callback):  # pyright: ignore[reportGeneralTypeIssues]
    """Averages every weight of a model during `fit`, and validates with the average.

    Training goes on from the raw weights, which the model holds when `fit` ends. The schedule
    counts the optimizer's real steps. A second `fit` with this callback goes on with its average.

    Args:
        decay: As for `ema_jax.ema`.
        dynamic: As for `ema_jax.ema`.
        start_step: As for `ema_jax.ema`.
        every: As for `ema_jax.ema`.
        prefix: Each epoch writes `<prefix>.ema.weights.h5`, `<prefix>.original.weights.h5` and
            `<prefix>.ema.json`. If they exist at the start, the average resumes from them.
    """

    def __init__(
        self,
        decay: Decay = 0.999,
        *,
        dynamic: bool = True,
        start_step: int = 0,
        every: int = 1,
        prefix: PathLike | None = None,
    ) -> None:
        super().__init__()
        if keras.config.backend() != "jax":
            raise ValueError(f"The backend is {keras.config.backend()!r}, but {_BACKEND}")
        self._schedule = resolve(decay, dynamic, start_step, every)
        self._files = [] if prefix is None else [f"{file_prefix(prefix)}{end}" for end in _FILES]
        self._owner: Any = None  # The model that `_average` is of.
        self._average: list[jax.Array] = []
        self._step: Any = 0
        self._seen: Any = None  # During `fit`, the optimizer's count at the last update.
        self._batches = self._first_step = self._swaps = 0
        self._validation = contextlib.ExitStack()

    @property
    def ema_weights(self) -> list[np.ndarray]:
        """The average, as `model.get_weights()` would give it."""
        pairs = zip(self._update().weights, self._average, strict=True)
        return [np.array(to_numpy(average), weight.dtype) for weight, average in pairs]

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Within this, the model holds the average. The raw weights come back even on an error."""
        with self._restoring_weights(self._update()) as weights:
            for weight, average in zip(weights, self._average, strict=True):
                weight.assign(fresh_copy(average, weight.dtype))  # Keras donates its weights.
            self._swaps += 1
            try:
                yield
            finally:
                self._swaps -= 1

    def on_train_begin(self, logs: Any = None) -> None:
        """Makes sure that the raw weights come back if validation is interrupted."""
        if self._swaps:
            raise ValueError("Leaving `swapped()` would undo this training. Call `fit` outside it.")
        model: Any = self.model
        evaluate, self._unguarded = model.evaluate, vars(model).get("evaluate")

        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self._validation:
                return evaluate(*args, **kwargs)

        vars(model)["evaluate"], self._seen = guarded, None
        self._guard = guarded

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Takes in the step before. A hook at its end would make Keras wait for each loss."""
        model = self._update()
        if self._seen is None:  # Not at the start of `fit`, where others may yet load weights.
            self._seen = fresh_copy(_iterations(model))
            self._batches, self._first_step = 0, int(self._step)
        self._batches += 1

    def on_test_begin(self, logs: Any = None) -> None:
        """Swaps the average in, unless an earlier callback has swapped in its own."""
        if (model := id(self.model)) not in _validating:
            self._validation.enter_context(self.swapped())
            self._validation.callback(_validating.discard, model)
            _validating.add(model)

    def on_test_end(self, logs: Any = None) -> None:
        """Swaps the raw weights back."""
        self._validation.close()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Takes in the last step, and writes the files."""
        model = self._update()
        inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        patience = inner.gradient_accumulation_steps or 1
        patience *= 1 if inner is model.optimizer else _MOST_REJECTED
        if int(self._step) == self._first_step and self._batches >= patience:
            raise ValueError(
                "`model.optimizer` has taken no step, and Ema counts by its steps. If the model "
                "has optimizers of its own, give one of them to `compile`."
            )
        if self._files:
            in_first_process(self._save)

    def on_train_end(self, logs: Any = None) -> None:
        """Leaves the model as it was found."""
        self._seen = None
        attributes = vars(self.model)
        if attributes.get("evaluate") is self._guard:
            del attributes["evaluate"]
            attributes.update({"evaluate": self._unguarded} if self._unguarded else {})

    def _update(self) -> Any:
        """Takes in the steps since the last call, if there were any, and returns the model."""
        model: Any = self.model  # This has Keras put the step's results in the model's variables.
        if model is None or not model.built:
            raise ValueError(
                "Ema has no built model yet. Pass it to `fit`, or call `set_model(model)` first."
            )
        if self._owner is not model:
            self._start(model)
        if self._seen is not None:
            weights = [weight.value for weight in model.weights]
            self._average, self._step, self._seen = _advanced(
                self._average, weights, self._step, self._seen, _iterations(model), self._schedule
            )
        return model

    def _start(self, model: Any) -> None:
        found, step = [location(file).exists() for file in self._files[:2]], 0
        with self._restoring_weights(model) as weights:
            if any(found):
                step = self._load(model)
            self._average = ema_init([weight.value for weight in weights])
        self._owner, self._step = model, scalar_beside(self._average, step, jnp.int32)

    @contextlib.contextmanager
    def _restoring_weights(self, model: Any) -> Iterator[list[Any]]:
        weights = model.weights
        raw = [weight.value for weight in weights]
        try:
            yield weights
        finally:
            _ = self.model  # Or Keras would later sync an interrupted call's weights over ours.
            for weight, value in zip(weights, raw, strict=True):
                weight.assign(value)

    def _save(self) -> None:
        model: Any = self.model
        with replacing(*self._files) as (averaged, step, original):
            with self.swapped():
                model.save_weights(averaged)
            step.write_text(json.dumps({"ema_step": int(self._step)}) + "\n")
            model.save_weights(original)

    def _load(self, model: Any) -> int:
        """Puts the saved average in the model, and returns its step."""
        averaged, step_file = map(location, self._files[:2])
        if not (averaged.exists() and step_file.exists()):
            raise FileNotFoundError(
                f"To resume, Ema needs both {averaged} and {step_file}. Restore the one that is "
                "missing, or use another prefix."
            )
        content = read_json(step_file)
        if not isinstance(content, dict) or type(step := content.get("ema_step")) is not int:
            raise ValueError(f"{step_file} has no whole number 'ema_step'. Restore it from a copy.")
        with tempfile.TemporaryDirectory() as folder:
            if is_remote(averaged):
                averaged = epath.Path(averaged).copy(pathlib.Path(folder, averaged.name))
            optimizer = getattr(model, "optimizer", None)
            try:
                model.load_weights(os.fspath(averaged), objects_to_skip=[optimizer])
            except (ValueError, OSError) as error:
                raise ValueError(
                    f"Ema cannot resume from {self._files[0]}, which is damaged or of another "
                    "model. To begin anew, use another prefix."
                ) from error
        _logger.warning("Resuming the average at step %s, from %s", step, self._files[0])
        return integer("ema_step", step, 0)


def _iterations(model: Any) -> jax.Array:
    """The optimizer's real steps: none that only accumulate, and none that loss scaling rejects."""
    count = getattr(model.optimizer, "inner_optimizer", model.optimizer).iterations
    return getattr(count, "value", count)


@functools.partial(jax.jit, static_argnames="schedule", donate_argnames="average")
def _advanced(
    average: Any, weights: Any, step: jax.Array, seen: jax.Array, now: jax.Array, schedule: Schedule
) -> tuple[Any, jax.Array, jax.Array]:
    """One update for all the steps from `seen` to `now`, with the product of their decays."""
    end = step + jnp.maximum(now - seen, 0).astype(jnp.int32)
    rate = jax.lax.fori_loop(step, end, lambda t, r: r + (1 - r) * schedule.rate(t), 0.0)
    average = step_tree(average, None, weights, rate, step, may_skip=True)[0]
    return average, end, jnp.copy(now)
