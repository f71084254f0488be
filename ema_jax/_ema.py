"""The average of the weights: as an optax transform, and as two pure functions.

Each step turns the decay into a rate, `1 - decay`, and gives that to `_kernel.step_tree`.
"""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.dtypes import result_type
from jax.typing import ArrayLike, DTypeLike

from ema_jax._arguments import array_leaf, requested_dtype, step_count
from ema_jax._devices.first_step import held
from ema_jax._devices.offload import check_is_on_host, offloaded
from ema_jax._devices.placement import (
    fresh_copy,
    scalar_beside,
    zero_floats,
)
from ema_jax._devices.shard_over import ShardOver
from ema_jax._dtypes import is_averaged, storage_dtype
from ema_jax._kernel import step_tree
from ema_jax._mask import apply_mask
from ema_jax._options import check_leaves, check_options, check_state
from ema_jax._paths import Path, PyTree, name_of
from ema_jax._rounding import may_need_dither
from ema_jax._start import is_unstarted, start_tree
from ema_jax._state import ParamsEmaState
from ema_jax._trees import by_path, is_placeholder, map_leaves, pair_up
from ema_jax.schedules import Schedule
from ema_jax.schedules._decays import resolve
from ema_jax.schedules._schedule import Decay

_logger = logging.getLogger("ema_jax")


class Averaging(optax.GradientTransformationExtraArgs):
    """An optax transform that also shows its `schedule`."""

    schedule: Schedule


def ema(
    decay: Decay = 0.999,
    *,
    dynamic: bool = True,
    start_step: int = 0,
    every: int = 1,
    mask: PyTree = None,
    dtype: DTypeLike | None = None,
    compensated: bool = False,
    skip_nonfinite: bool = False,
    sharding: ShardOver | None = None,
    offload: bool = False,
) -> Averaging:
    """Keeps an average of the weights. Goes last in the chain, and leaves updates untouched.

    The average starts from the weights that its first update is given, whatever `init` saw.

    Args:
        decay: A number, a schedule, or any `step -> decay` function.
        dynamic: Whether a number warms up, as `min(decay, (1 + t) / (10 + t))`, or is used flat.
            A schedule is used as it is.
        start_step: Copy the weights before this step, then begin the schedule.
        every: Update on each `every`-th step only, keeping the horizon.
        mask: Which leaves to average: `select(...)`, or what `optax.masked` takes.
        dtype: What to store the average in. The default is float32 or wider. A 16-bit average
            is rounded stochastically.
        compensated: Keep what rounding loses in a second tree, for the last digits.
        skip_nonfinite: Skip and count an update in which any averaged weight is NaN or infinite.
        sharding: `shard_over(mesh, axis)`, to split the average of replicated weights.
        offload: Keep the average in pinned host memory.

    Returns:
        An `optax.GradientTransformationExtraArgs`, whose `schedule` is the schedule in use.

    Examples:
        >>> import ema_jax
        >>> tx = optax.chain(optax.sgd(1.0), ema(0.5, dynamic=False))
        >>> params = jnp.zeros(1)
        >>> updates, opt_state = tx.update(-jnp.ones(1), tx.init(params), params)
        >>> ema_jax.ema_params(opt_state)
        Array([0.5], dtype=float32)
    """
    schedule = resolve(decay, dynamic, start_step, every)
    dtype = requested_dtype(dtype)
    check_options(decay, mask, dtype, compensated, sharding)
    to_storage = offloaded if offload else lambda tree: tree

    def init(params: PyTree) -> ParamsEmaState:
        average = ema_init(params, dtype=dtype, mask=mask)
        if sharding is not None:
            average = sharding.split(average)
        beside = (average, params)
        return ParamsEmaState(
            ema_step=scalar_beside(beside, 0, jnp.int32),
            ema_rate=scalar_beside(beside, 0, jnp.float32),
            ema_params=to_storage(average),
            ema_residual=to_storage(jax.tree.map(zero_floats, average)) if compensated else None,
            ema_skipped=scalar_beside(beside, 0, jnp.int32) if skip_nonfinite else None,
        )

    @jax.jit
    def start(state: ParamsEmaState, params: PyTree) -> tuple[ParamsEmaState, jax.Array]:
        average, flag = start_tree(
            to_storage(state.ema_params),
            params,
            is_unstarted(state),
            skip_nonfinite=skip_nonfinite,
            sharding=sharding,
            in_one_pass=not (schedule._skips or skip_nonfinite or offload or sharding),
        )
        return state._replace(ema_params=average), flag

    @jax.jit
    def step(state: ParamsEmaState, weights: PyTree) -> ParamsEmaState:
        scheduled_rate = schedule.rate(state.ema_step)
        average, residual, used_rate = step_tree(
            to_storage(state.ema_params),
            to_storage(state.ema_residual),
            weights,
            scheduled_rate,
            state.ema_step,
            may_skip=schedule._skips,
            may_be_tiny=may_need_dither(decay),
            skip_nonfinite=skip_nonfinite,
            sharding=sharding,
        )
        skipped = state.ema_skipped
        if skipped is not None:  # Only non-finite weights lower the rate. A stride does not count.
            skipped += (used_rate < scheduled_rate).astype(jnp.int32)
        count = jnp.asarray(optax.safe_increment(state.ema_step))
        return ParamsEmaState(count, used_rate.astype(jnp.float32), average, residual, skipped)

    def update(
        updates: PyTree, state: ParamsEmaState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ParamsEmaState]:
        check_state(state, params, compensated, skip_nonfinite)
        weights = _averaged_part(state.ema_params, params)
        check_leaves(state.ema_params, params, mask, dtype)
        if offload:
            check_is_on_host(state)
        if skip_nonfinite or not schedule._copies_first:
            state, has_ended = start(state, weights)
            updates = held(updates, has_ended)
        return updates, step(state, _after_step(weights, updates))

    return make_averaging(init, update, schedule)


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
    stochastically, so it never freezes. No gradient flows into `params`. Outside jit the leaves
    take one compiled call, which donates nothing.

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
    schedule = resolve(decay, dynamic, start_step, every)
    step = step_count(step)
    average, _, _ = _jitted_step(
        ema,
        None,
        params,
        schedule.rate(step),
        step,
        may_skip=schedule._skips,
        may_be_tiny=may_need_dither(decay),
    )
    return average


_jitted_step = jax.jit(step_tree, static_argnames=("may_skip", "may_be_tiny"))


def _averaged_part(average: PyTree, params: PyTree) -> PyTree:
    """The weights that the mask takes, in the average's structure."""
    weights = [leaf for _, leaf in pair_up(average, params).values()]
    return jax.tree.structure(average).unflatten(weights)


def _after_step(weights: PyTree, updates: PyTree) -> PyTree:
    changes = by_path(updates)

    def apply_update(path: Path, leaf: Any) -> Any:
        change = changes.get(path)
        # Equinox has no update for a frozen leaf, and an integer leaf's gradient is float0.
        if (
            is_placeholder(leaf)
            or change is None
            or not jnp.issubdtype(result_type(change), jnp.number)
        ):
            return leaf
        # The very expression that the caller runs next, so XLA computes it once.
        return optax.apply_updates(leaf, change)

    return map_leaves(apply_update, weights)


def make_averaging(init: Any, update: Any, schedule: Schedule) -> Averaging:
    """An `Averaging`, whose constructor is that of optax's named tuple and takes no schedule."""
    transform = Averaging(init, update)
    transform.schedule = schedule
    return transform
