"""The optax transforms: `ema`, and `switch_ema`, which also sets the weights to the average."""

import contextvars
import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.core import Tracer
from jax.dtypes import result_type
from jax.typing import DTypeLike

from _ema_jax.paths import Path, PyTree, name_of
from _ema_jax.text import warn
from ema_jax._base._arguments import INJECTED, integer, requested_dtype
from ema_jax._base._arrays import (
    is_averaged,
    is_narrow,
    is_on_host,
    placed_like,
    scalar_beside,
    storage_dtype,
    to_host,
    zero_floats,
)
from ema_jax._base._mask import apply_mask
from ema_jax._base._paths import by_path, is_placeholder, map_leaves, pair_up
from ema_jax._base._shard_over import ShardOver
from ema_jax._core._functions import ema_init
from ema_jax._core._tree_step import any_in_batch, step_tree
from ema_jax._state import ParamsEmaState, SwitchEmaState
from ema_jax.schedules import Decay, Schedule, resolve

_Layout: TypeAlias = frozenset[tuple[Path, str]]  # An average's leaves, with their dtypes.

# Set by `init_with_schedules`, and filled by the `init` of each `ema`.
_schedules_made = contextvars.ContextVar[list[tuple[jax.Array, Schedule]]]("schedules_made")


class Averaging(optax.GradientTransformationExtraArgs):
    """An optax transform that also shows its `schedule`."""

    schedule: Schedule


def make_averaging(init: Any, update: Any, schedule: Schedule) -> Averaging:
    """An `Averaging`, whose constructor is that of optax's named tuple and takes no schedule."""
    transform = Averaging(init, update)
    transform.schedule = schedule
    return transform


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

    Args:
        decay: A number, a schedule, or any `step -> decay` function.
        dynamic: Whether a number warms up, as `min(decay, (1 + t) / (10 + t))`, or is used flat.
            A schedule is used as it is.
        start_step: Copy the weights before this step, then begin the schedule.
        every: Update on each `every`-th step only, keeping the horizon.
        mask: Which leaves to average: `select(...)`, or what `optax.masked` takes.
        dtype: What to store the average in. The default is float32 or wider. A 16-bit average
            is rounded stochastically.
        compensated: Keep what rounding loses in a second tree. For decays of 0.99999 and above.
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
    _check_options(decay, mask, dtype, compensated, sharding)
    # The layouts that `init` made. `update` checks any other against `mask` and `dtype`. It could
    # not check these, since only in `init` does a mask see the types of NNX's variables.
    known_layouts: set[_Layout] = set()

    def to_storage(tree: PyTree) -> PyTree:
        """Moves a tree to the memory that the average is kept in."""
        if not offload:
            return tree
        return jax.tree.map(lambda leaf: to_host(leaf) if _is_offloaded(leaf) else leaf, tree)

    def init(params: PyTree) -> ParamsEmaState:
        average = ema_init(params, dtype=dtype, mask=mask)
        if sharding is not None:
            average = sharding.split(average)
        known_layouts.add(_layout(average))
        beside = (average, params)
        state = ParamsEmaState(
            ema_step=scalar_beside(beside, 0, jnp.int32),
            ema_rate=scalar_beside(beside, 0, jnp.float32),
            ema_params=to_storage(average),
            ema_residual=to_storage(jax.tree.map(zero_floats, average)) if compensated else None,
            ema_skipped=scalar_beside(beside, 0, jnp.int32) if skip_nonfinite else None,
        )
        _schedules_made.get([]).append((state.ema_rate, schedule))
        return state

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
        _check_state(state, compensated, skip_nonfinite)
        if params is not None and _layout(state.ema_params) not in known_layouts:
            _check_layout(state.ema_params, params, mask, dtype)
        if offload:
            _warn_if_on_device(state)
        return updates, step(state, _weights_after(updates, state, params))

    return make_averaging(init, update, schedule)


def init_with_schedules(
    tx: optax.GradientTransformation, params: PyTree
) -> tuple[PyTree, list[tuple[jax.Array, Schedule]]]:
    """Runs `tx.init`, and also returns `(ema_rate, schedule)` for each `ema` in the chain.

    An optax chain hides its stages, and a state holds no schedule. The `ema_rate` array tells whose
    schedule it is, since wrappers and presets pass that array on as it is.
    """
    schedules: list[tuple[jax.Array, Schedule]] = []
    token = _schedules_made.set(schedules)
    try:
        return tx.init(params), schedules
    finally:
        _schedules_made.reset(token)


def _check_options(decay: Any, mask: Any, dtype: Any, compensated: bool, sharding: Any) -> None:
    if compensated and dtype is not None and is_narrow(dtype):
        raise ValueError(
            f"A compensated {dtype} average takes the memory of a float32 one and is less "
            "accurate. Drop `dtype` or `compensated`."
        )
    if not isinstance(sharding, ShardOver | None):
        raise TypeError(f"`sharding` must come from shard_over(mesh, axis), but is {sharding!r}.")
    if isinstance(decay, jax.Array) and isinstance(mask, bool | jax.Array):
        raise ValueError(f"`mask` is one flag, as if it had been called with a step. {INJECTED}")


def _check_state(state: ParamsEmaState, compensated: bool, skip_nonfinite: bool) -> None:
    if not isinstance(state, ParamsEmaState):
        raise TypeError(
            f"Expected an initialised ParamsEmaState, but got a {type(state).__name__}. "
            "Make the state with `opt_state = tx.init(params)`, and restore checkpoints into it."
        )
    was_compensated = state.ema_residual is not None
    was_skipping = state.ema_skipped is not None
    if was_compensated != compensated or was_skipping != skip_nonfinite:
        raise ValueError(
            f"This state was made with compensated={was_compensated}, "
            f"skip_nonfinite={was_skipping}. Use the same options, or change them with "
            "ema_jax.migrate."
        )


def _is_offloaded(leaf: Any) -> bool:
    """Whether `offload` keeps this leaf on the host. A scalar is not worth a transfer."""
    return is_averaged(leaf.dtype) and leaf.ndim > 0


def _warn_if_on_device(state: ParamsEmaState) -> None:
    """`jax.eval_shape` drops the kind of memory, so shardings derived from it undo `offload`."""
    trees = {"ema_params": state.ema_params, "ema_residual": state.ema_residual}
    for path, leaf in by_path(trees).items():
        if not isinstance(leaf, jax.Array) or not _is_offloaded(leaf):
            continue
        # Under jit, a leaf on no mesh may be a restored NumPy array. That is harmless: its first
        # step returns it to the host.
        may_be_numpy = isinstance(leaf, Tracer) and jax.typeof(leaf).sharding.mesh.empty
        if not is_on_host(leaf) and not may_be_numpy:
            warn(
                f"This average has offload=True, but its leaf {name_of(path)!r} arrived in device "
                "memory. If the step's `out_shardings` come from jax.eval_shape, it stays there: "
                "give the average's shardings `.with_memory_kind('pinned_host')`, as the manual's "
                "page 'Memory, sharding and precision' shows. If the state was just restored, "
                "place it with `opt_state = ema_jax.migrate(opt_state, tx, params)`."
            )
            return


def _layout(average: PyTree) -> _Layout:
    return frozenset((path, str(result_type(leaf))) for path, leaf in by_path(average).items())


def _check_layout(average: PyTree, params: PyTree, mask: PyTree, dtype: Any) -> None:
    """Refuses a state that `init` would not have made, with this mask and dtype."""
    held_dtypes = dict(_layout(average))
    live = by_path(params)
    if not held_dtypes.keys() <= live.keys():
        return  # These are other weights, which `pair_up` reports.
    try:
        wanted = by_path(apply_mask(mask, params))
    except jax.errors.JAXTypeError:  # The mask looks at values, which are traced here.
        return
    wanted_dtypes = {path: str(storage_dtype(result_type(live[path]), dtype)) for path in wanted}
    for path in live:
        has = held_dtypes.get(path, "left out")
        should = wanted_dtypes.get(path, "left out")
        if has != should:
            raise ValueError(
                f"The leaf {name_of(path)!r} is {has} in this state's average, but would be "
                f"{should} under this `mask` and `dtype`. Use the options that made the state, or "
                "change them with `opt_state = ema_jax.migrate(opt_state, tx, params)`."
            )


def _weights_after(updates: PyTree, state: ParamsEmaState, params: PyTree) -> PyTree:
    """The averaged weights after the step, in the average's structure."""
    if params is None:
        raise ValueError(
            "ema() averages the weights after the updates: call `tx.update(grads, opt_state, "
            "params)`. If you do, a wrapper such as galore does not pass `params` on to the "
            "average. Put it outside: optax.chain(wrapped_optimizer, ema_jax.ema(...)). "
            "To average weights that you already have, use ema_update."
        )
    steps = by_path(updates)

    def apply_update(path: Path, leaf: Any) -> Any:
        change = steps.get(path)
        # Equinox has no update for a frozen leaf, and an integer leaf's gradient is float0.
        if change is None or not jnp.issubdtype(result_type(change), jnp.number):
            return leaf
        # The very expression that the caller runs next, so XLA computes it once.
        return optax.apply_updates(leaf, change)

    pairs = pair_up(state.ema_params, params)
    weights = [apply_update(path, leaf) for path, (_, leaf) in pairs.items()]
    return jax.tree.structure(state.ema_params).unflatten(weights)


def switch_ema(period: int, decay: Decay = 0.999, **options: Any) -> Averaging:
    """`ema`, but every `period` steps the weights become the average. This changes training.

    The switch is made through the updates, so the weights land within one rounding of the average.

    Args:
        period: The steps between switches. A switch follows that step's update of the average.
        decay: As for `ema`.
        **options: The other arguments of `ema`.
    """
    period = integer("period", period, 1)
    inner: Any = ema(decay, **options)
    schedule = inner.schedule
    # An average beside its weights is best read on every step, in the optimizer's own kernel: a
    # branch would need the updates written out. One that must be fetched is worth the branch.
    must_be_fetched = options.get("offload") or options.get("sharding")
    if not must_be_fetched:
        options = options | {"start_step": 0, "every": 1}  # The schedule already has both.
        inner = ema(dataclasses.replace(schedule, _skips=False), **options)

    def init(params: PyTree) -> SwitchEmaState:
        return SwitchEmaState(inner.init(params))

    def update(
        updates: PyTree, state: SwitchEmaState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, SwitchEmaState]:
        _, new = inner.update(updates, getattr(state, "ema_switch", state), params)
        is_due = new.ema_step % period == 0

        def switched() -> PyTree:
            return _switch_updates(new.ema_params, params, is_due, updates)

        if must_be_fetched:
            new_updates = jax.lax.cond(any_in_batch(is_due), switched, lambda: updates)
        else:
            new_updates = switched()
        return new_updates, SwitchEmaState(new)

    return make_averaging(init, update, schedule)


def _switch_updates(average: PyTree, params: PyTree, is_due: jax.Array, updates: PyTree) -> PyTree:
    """The updates that take `params` to `average` if the switch is due, and else `updates`."""
    pairs = pair_up(average, params)

    def choose(path: Path, update: Any) -> Any:
        if is_placeholder(update) or path not in pairs or not is_averaged(update.dtype):
            return update
        averaged, weights = pairs[path]
        jump = placed_like(averaged, weights) - weights
        return jnp.where(is_due, placed_like(jump, update), update)

    return map_leaves(choose, updates)
