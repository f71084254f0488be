"""The value that every schedule factory returns."""

import dataclasses
import inspect
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ema_jax._arguments import clipped, fraction, step_count
from ema_jax._dtypes import is_narrow


@dataclasses.dataclass(frozen=True, repr=False)
class Schedule:
    """A decay for each step. Immutable, and hashable unless it holds a tracer.

    Calling it gives the decay, so it is also an optax schedule. Make one with this module's
    functions: the constructor and the fields are private.
    """

    _name: str
    _arguments: tuple[tuple[str, Any], ...]
    # (integer steps, numpy or jax.numpy) -> rates. One formula serves training and float64 maths.
    _formula: Callable[[Any, Any], Any] = dataclasses.field(compare=False)
    # Whether it has whole steps at rate 0, which are worth a branch around the update.
    _skips: bool = dataclasses.field(compare=False)
    # Whether its first rate is sure to be 1, so that it does not matter where an average starts.
    _copies_first: bool = dataclasses.field(compare=False)

    def __call__(self, step: ArrayLike) -> jax.Array:
        """The decay of the update that follows `step` finished steps."""
        return 1 - self.rate(step)

    def rate(self, step: ArrayLike) -> jax.Array:
        """`1 - decay`, computed directly, so it keeps its digits when the decay is near 1."""
        steps = jnp.asarray(step_count(step))
        return jnp.full_like(steps, self._formula(steps, jnp), dtype=float)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments)
        return f"{self._name}({arguments})"


ScheduleLike: TypeAlias = Schedule | Callable[[Any], Any]
Decay: TypeAlias = ArrayLike | ScheduleLike


def define(
    name: str,
    formula: Callable[[Any, Any], Any],
    *,
    skips: bool = False,
    copies_first: bool = False,
    **arguments: Any,
) -> Schedule:
    """A schedule, whose `name` and `arguments` are the call that makes it again."""
    return Schedule(name, tuple(arguments.items()), formula, skips, copies_first)


def as_schedule(schedule: ScheduleLike) -> Schedule:
    """Wraps any `step -> decay` function."""
    if isinstance(schedule, Schedule):
        return schedule
    if inspect.isfunction(schedule) and str(schedule.__module__).startswith("ema_jax.schedules"):
        raise TypeError(
            f"`{schedule.__name__}` makes a schedule. Call it: {schedule.__name__}(...)."
        )
    if not callable(schedule):
        raise TypeError(
            f"Expected a schedule or a `step -> decay` function, but got {schedule!r}. "
            "For a number, use schedules.constant(decay) or schedules.dynamic(decay)."
        )

    def rate(step: jax.Array) -> jax.Array:
        decay = schedule(step)
        if isinstance(decay, numbers.Real):  # As a Python float, `1 - decay` loses no digits.
            decay = min(max(decay, 0), 1)
        elif isinstance(decay, jax.Array) and not is_narrow(decay.dtype):
            decay = clipped(decay)
        return jnp.asarray(1 - fraction("decay", decay), float)

    return define(
        "function", lambda t, xp: xp.asarray(jnp.vectorize(rate)(t), float), function=schedule
    )


def float64_rates(schedule: Schedule, start: int, stop: int) -> np.ndarray:
    """The rates of steps `start` to `stop - 1`, on the host."""
    steps = np.arange(start, stop)
    with np.errstate(divide="ignore"):  # A copy has a log-decay of -inf.
        rates = np.broadcast_to(schedule._formula(steps, np), steps.shape)
    if np.isnan(rates).any():
        raise ValueError(f"{schedule} gives a decay of NaN. Check its formula.")
    return rates
