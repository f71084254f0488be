"""The average as two pure functions."""

import logging
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from _ema_jax.paths import Path, PyTree, name_of
from ema_jax._base._arguments import array_leaf, fraction, integer, requested_dtype, step_count
from ema_jax._base._arrays import fresh_copy, is_averaged, storage_dtype
from ema_jax._base._mask import apply_mask
from ema_jax._base._paths import is_placeholder, map_leaves
from ema_jax._core._tree_step import step_tree
from ema_jax.schedules import Decay, dynamic_from_rate, flat_from_rate, resolve

_logger = logging.getLogger("ema_jax")


def ema_init(params: PyTree, *, dtype: DTypeLike | None = None, mask: PyTree = None) -> PyTree:
    """A first average: a true copy of `params`, float32 or wider.

    Each path is logged at DEBUG level, to the logger `ema_jax`.

    Args:
        params: Any pytree of arrays.
        dtype: What to store floating leaves in, if not float32 or wider.
        mask: Which leaves to keep, as for `ema`. The rest become `optax.MaskedNode()`.

    Examples:
        >>> import jax.numpy as jnp
        >>> ema_init({"w": jnp.ones(2, jnp.bfloat16)})
        {'w': Array([1., 1.], dtype=float32)}
    """
    requested = requested_dtype(dtype)

    def start(path: Path, leaf: Any) -> Any:
        if is_placeholder(leaf):
            return leaf
        stored = storage_dtype(jax.dtypes.result_type(array_leaf(path, leaf)), requested)
        action = "Averaging" if is_averaged(stored) else "Copying"
        _logger.debug("%s %r as %s", action, name_of(path), stored)
        return fresh_copy(leaf, stored)

    return map_leaves(start, apply_mask(mask, params))


def ema_update(
    params: PyTree,
    ema: PyTree,
    step: ArrayLike,
    decay: Decay = 0.999,
    *,
    dynamic: bool = True,
    start_step: int = 0,
    every: int = 1,
) -> PyTree:
    """The next average, in `ema`'s structure and dtypes.

    Floating and complex leaves are averaged, and the rest copied. A 16-bit `ema` is rounded
    stochastically, so it never freezes. No gradient flows into `params`. Outside jit this is one
    compiled call, which donates nothing.

    Args:
        params: The weights after the optimizer's step.
        ema: The average so far, from `ema_init` or from this function.
        step: The steps finished before this one: 0 on the first update. May be traced.
        decay: A number, which may be traced, or a schedule, as for `ema`.
        dynamic: Whether a number warms up, as `min(decay, (1 + step) / (10 + step))`.
        start_step: Copy the weights before this step, then begin the schedule.
        every: Update on each `every`-th step only, keeping the horizon.

    Examples:
        >>> import jax.numpy as jnp
        >>> ema = ema_init(jnp.zeros(2))
        >>> ema_update(jnp.ones(2), ema, 0, 0.75, dynamic=False)
        Array([0.25, 0.25], dtype=float32)
    """
    if ema is None or params is None:
        raise ValueError(
            "ema_update needs `params` and an initialised average, but got None. "
            "Start with `ema = ema_init(params)`."
        )
    timing: dict[str, Any] = dict(
        dynamic=bool(dynamic),
        start_step=integer("start_step", start_step, 0),
        every=integer("every", every, 1),
    )
    step = step_count(step)
    if not callable(decay):
        # As data, a new number needs no new compilation. As a rate, it keeps its digits.
        return _compiled(params, ema, step, rate=1 - fraction("decay", decay), **timing)
    try:
        hash(decay)
    except TypeError:  # It holds a tracer, so it cannot be a static argument.
        return _update(params, ema, step, schedule=decay, **timing)
    return _compiled(params, ema, step, schedule=decay, **timing)


def _update(
    params: PyTree,
    ema: PyTree,
    step: Any,
    *,
    dynamic: bool,
    start_step: int,
    every: int,
    rate: Any = None,
    schedule: Any = None,
) -> PyTree:
    """Takes either the `rate` of a plain number, or a `schedule`."""
    if schedule is None:
        schedule = dynamic_from_rate(rate) if dynamic else flat_from_rate(rate)
    schedule = resolve(schedule, start_step=start_step, stride=every)
    average, _, _ = step_tree(
        ema, None, params, schedule.rate(step), step, may_skip=schedule._skips
    )
    return average


_compiled = jax.jit(_update, static_argnames=("schedule", "dynamic", "start_step", "every"))
