"""The average of one model's weights, and its update."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict

from ema_jax._devices.placement import fresh_copy, scalar_beside
from ema_jax._ema import ema_init
from ema_jax._kernel import step_tree
from ema_jax._mask import apply_mask
from ema_jax._paths import PyTree, name_of
from ema_jax._trees import by_path
from ema_jax.keras._weights import Values, Variables
from ema_jax.schedules import Schedule


class Average:
    """The average of a model's variables, and the number of optimizer steps that it covers."""

    def __init__(self, variables: Variables, mask: PyTree, initial: Values, step: int) -> None:
        self.variables = variables
        self._averaged: Values = {}
        self._copied: Values = {}
        for path in _selected_paths(variables, mask):
            # Such a variable is not learned: the optimizer sets it to its "gradient", which is
            # how float8 layers pass on their scales.
            # https://github.com/keras-team/keras/blob/v3.16.0/keras/src/quantizers/modes/float8.py
            if variables[path].overwrite_with_gradient:
                self._copied[path] = fresh_copy(initial[path])
            else:
                self._averaged[path] = initial[path]
        self._averaged = ema_init(self._averaged)
        self._step = scalar_beside(initial, step, jnp.int32)
        self._optimizer_step: jax.Array | None = None  # During `fit`, as of the last update.

    @property
    def values(self) -> Values:
        """The average of each variable that the mask selects. The next update donates them."""
        return self._averaged | self._copied

    @property
    def step(self) -> int:
        """The steps that the average covers. Reading this waits for the device."""
        return int(self._step)

    @property
    def is_following(self) -> bool:
        """Whether the optimizer's steps count towards the average."""
        return self._optimizer_step is not None

    def follow(self, optimizer_step: jax.Array) -> None:
        """Counts the optimizer's steps from this one on."""
        self._optimizer_step = fresh_copy(optimizer_step)

    def stop_following(self) -> None:
        """Ignores the optimizer's steps until the next `follow`."""
        self._optimizer_step = None

    def update(self, raw: Values, optimizer_step: jax.Array, schedule: Schedule) -> None:
        """Blends in the raw weights, for all the steps since the last update."""
        self._averaged, self._step, self._optimizer_step = _updated(
            self._averaged,
            {path: raw[path] for path in self._averaged},
            self._step,
            self._optimizer_step,
            optimizer_step,
            schedule,
        )
        if self._copied:
            self._copied = _copies({path: raw[path] for path in self._copied})

    def attach(self, variables: Variables) -> None:
        """Takes the model's present variables, and refuses them if they no longer fit."""
        for path in self.variables | variables:
            before = _describe(self.variables.get(path))
            now = _describe(variables.get(path))
            if before != now:
                raise ValueError(
                    f"The model's variable {path!r} was {before} when the average began, but is "
                    f"{now} now. After changing a model's variables, use a new Ema."
                )
        self.variables = variables


def _selected_paths(variables: Variables, mask: PyTree) -> list[str]:
    """The paths that the mask selects. Variables that share a path share the mask's answer."""
    weights = {variable.path: variable.value for variable in variables.values()}
    if isinstance(mask, Mapping):  # Nested, so that one key can stand for a whole layer.
        masked = apply_mask(_nest_by_slashes(mask), _nest_by_slashes(weights))
    else:
        masked = apply_mask(mask, weights)
    selected = {name_of(path) for path in by_path(masked)}
    return [path for path, variable in variables.items() if variable.path in selected]


def _nest_by_slashes(tree: PyTree) -> PyTree:
    """The same leaves in nested dicts, with a level for each `/` in a key."""
    return unflatten_dict({name_of(path): leaf for path, leaf in by_path(tree).items()}, sep="/")


def _describe(variable: Any) -> str:
    if variable is None:
        return "absent"
    return f"{variable.dtype} of shape {tuple(variable.shape)}"


@functools.partial(jax.jit, static_argnames="schedule", donate_argnames="average")
def _updated(
    average: Values,
    raw: Values,
    step: jax.Array,
    last_optimizer_step: jax.Array,
    optimizer_step: jax.Array,
    schedule: Schedule,
) -> tuple[Values, jax.Array, jax.Array]:
    """The new average, its step, and a copy of the optimizer's step, which Keras will donate.

    Under `steps_per_execution` a callback sees only every n-th step. The weights are then blended
    in once, with the product of those steps' decays.
    """
    new_steps = jnp.maximum(optimizer_step - last_optimizer_step, 0).astype(jnp.int32)
    next_step = step + new_steps

    def add_step(t: jax.Array, rate_so_far: jax.Array) -> jax.Array:
        return rate_so_far + (1 - rate_so_far) * schedule.rate(t)

    rate = jax.lax.fori_loop(step, next_step, add_step, 0.0)
    average, _, _ = step_tree(average, None, raw, rate, step, may_skip=True)
    return average, next_step, jnp.copy(optimizer_step)


@jax.jit
def _copies(values: Values) -> Values:
    return jax.tree.map(jnp.copy, values)
