"""Checks on arguments. Each returns the value in the form that the package works with."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike

from ema_jax._paths import Path, name_of
from ema_jax._text import choice

MAX_STEP = 2**31 - 1
ARRAY_TYPES = jax.Array, np.ndarray, np.generic, int, float, complex
# optax.inject_hyperparams turns each number among a factory's arguments into an array, and calls
# each function with the step, unless `static_args` names it:
# https://github.com/google-deepmind/optax/blob/main/optax/schedules/_inject.py
INJECTED = (
    "With optax.inject_hyperparams, pass static_args=('every', 'start_step', 'mask', 'dtype'). It "
    "also turns a schedule into a number, so give a schedule with dynamic=False."
)


def fraction(name: str, value: Any) -> Any:
    """A number in [0, 1]: a Python float, so that `1 - value` loses no digits, or a tracer."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if value.shape:
            raise ValueError(
                f"`{name}` must be a scalar, but has shape {value.shape}. "
                "To try several values at once, use jax.vmap."
            )
        if jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 4:
            raise ValueError(
                f"`{name}` is {value.dtype}, too coarse to tell 0.999 from its neighbours. Use "
                "float32: for optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
            )
        if isinstance(value, Tracer):
            return clipped(value)  # Under jit it cannot be refused.
    elif isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number in [0, 1], but is {value!r}.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"`{name}` must be in [0, 1], but is {value}.")
    return float(value)


def clipped(decay: Any) -> jax.Array:
    """A computed decay, within [0, 1]. A ramp passes 1 beyond its end, and then stays at 1."""
    return jnp.clip(jnp.asarray(decay, float), 0, 1)


def positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    """A finite Python float above zero or, with `or_zero`, at zero."""
    if isinstance(value, Tracer | str | bool) or not hasattr(value, "__float__"):
        raise TypeError(f"`{name}` must be a Python number, but is {value!r}.")
    if not (0 < float(value) < math.inf or (or_zero and value == 0)):
        raise ValueError(f"`{name}` must be finite and above 0, but is {value}.")
    return float(value)


def integer(name: str, value: Any, minimum: int) -> int:
    """A Python int that is at least `minimum` and fits int32."""
    if isinstance(value, jax.Array):
        raise TypeError(f"`{name}` must be a Python int, but is a JAX array. {INJECTED}")
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be an int, but is {value!r}.")
    if not minimum <= value <= MAX_STEP:
        raise ValueError(f"`{name}` must be at least {minimum} and below 2**31, but is {value}.")
    return int(value)


def sign_of_mode(mode: str) -> int:
    """1 for "min" and -1 for "max": a score times this is a loss, for which lower is better."""
    return 1 if choice("mode", mode, "min", "max") == "min" else -1


def step_count(step: Any) -> Any:
    """Counts of finished steps, as int32. Like optax's counters, they stop at int32's maximum."""
    if not isinstance(step, jax.Array):
        step = np.asarray(step)
    if not jnp.issubdtype(step.dtype, jnp.integer):
        raise TypeError(f"`step` must be an integer count of finished steps, but is {step.dtype}.")
    if isinstance(step, np.ndarray) and (step < 0).any():
        raise ValueError(f"`step` counts finished steps from 0, but is {step.min()}.")
    if np.iinfo(step.dtype).max > MAX_STEP:
        step = step.clip(max=MAX_STEP)
    if step.dtype != np.int32:
        step = step.astype(np.int32)
    return step


def refuse_replicated(counter: Any) -> None:
    """Refuses several states in one, which shows as an axis on their counters."""
    if np.ndim(counter):
        raise ValueError(
            f"This state is replicated or batched: its step has shape {np.shape(counter)}. After "
            "pmap, pass flax.jax_utils.unreplicate(state). After vmap, pass one member: "
            "jax.tree.map(lambda x: x[0], state)."
        )


def one_number(score: Any) -> float:
    """What a user's `evaluate` returned, as a Python float."""
    if np.ndim(score) or not hasattr(score, "__float__"):
        raise TypeError(f"`evaluate` must return one number, but returned {score!r}.")
    return float(score)


def array_leaf(path: Path, leaf: Any) -> Any:
    """A tree's leaf, if it is an array or a number."""
    if not isinstance(leaf, ARRAY_TYPES):
        raise TypeError(
            f"The leaf {name_of(path)!r} is a {type(leaf).__name__}, not an array. "
            "Leave it out: for Equinox, pass eqx.filter(model, eqx.is_array)."
        )
    return leaf


def floating_dtype(dtype: DTypeLike) -> np.dtype:
    """Refuses all but the floats of 16 bits or more."""
    dtype = jnp.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise ValueError(f"`dtype` must be bfloat16, float16, float32 or float64, not {dtype}.")
    return dtype


def requested_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    """Checks a `dtype` option."""
    if dtype is None:
        return None
    if isinstance(dtype, jax.Array):
        raise TypeError(f"`dtype` must be a dtype, but is a JAX array. {INJECTED}")
    dtype = floating_dtype(dtype)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            "`dtype` is float64, but JAX's x64 mode is off. Turn it on with "
            "jax.config.update('jax_enable_x64', True), or use ema(compensated=True)."
        )
    return dtype


def scalar_step(step: Any) -> Any:
    """Refuses the step of a state that is replicated for pmap."""
    if jnp.ndim(step):
        raise ValueError(
            f"The step must be a scalar, but has shape {jnp.shape(step)}. "
            "Use a batched state inside jax.vmap, and a replicated one inside pmap."
        )
    return step
