"""Giving a run other averages, or its first, while its optimizer goes on untouched."""

import itertools
from typing import Any

import jax
import optax
from jax.core import Tracer, eval_jaxpr
from jax.dtypes import result_type
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import ArrayLike

from ema_jax._arguments import step_count
from ema_jax._chains import fields, has_fields, is_average, is_trail, with_name
from ema_jax._devices.placement import copy_like, is_committed, placed_like, scalar_beside, to_numpy
from ema_jax._devices.shard_over import tracing_weights
from ema_jax._lookup import find_average, has_ema, list_averages
from ema_jax._migrate.carry import carry_optimizer_arrays, is_averages_only
from ema_jax._migrate.takeover import (
    Average,
    continue_old_average,
    find_old_averages,
    group_averages,
    match_averages,
    start_from_given_average,
    start_from_values,
)
from ema_jax._paths import Path, PyTree, name_of
from ema_jax._state import TrailState
from ema_jax._trees import by_path, map_leaves


def migrate(
    opt_state: PyTree,
    tx: optax.GradientTransformation,
    params: PyTree,
    *,
    step: ArrayLike | None = None,
    average: PyTree = None,
) -> PyTree:
    """A state for `tx`, from one made by the same optimizer with other averages, or with none.

    The optimizer's arrays are carried over, not copied. Call this outside jit.

    Averages are matched by name, and a lone unnamed one matches the first on the other side. A
    matched average keeps its values and its count, and takes the new mask, dtype and placement.
    Kauldron's `ema_params` stage counts as an old average, unless `tx` has that stage too.

    A new average starts from `average`, or else from `params`. A new `Tracker` always starts from
    `params` and counts from 0, since it has seen no history.

    Args:
        opt_state: The old state: typed, or as Orbax restores it without a target.
        tx: The new chain.
        params: The weights as they are now, on the mesh that the run goes on with.
        step: Where a new average's schedule starts: 0 warms up anew, and the run's own step makes
            `start_step` count from the run's start. Required if there is a new average.
        average: An average that other code kept, shaped like `params`. It is copied. A leaf or
            subtree that is `None` starts from the weights. `step` must then be above 0, since
            a warm-up would erase it.

    Examples:
        >>> import jax.numpy as jnp
        >>> import ema_jax
        >>> adam, params = optax.adam(0.1), jnp.ones(2)
        >>> tx = optax.chain(adam, ema_jax.ema(0.999))
        >>> ema_jax.ema_params(migrate(adam.init(params), tx, params, step=0))
        Array([1., 1.], dtype=float32)
        >>> state = migrate(adam.init(params), tx, params, step=9000, average=params / 2)
        >>> ema_jax.ema_params(state)
        Array([0.5, 0.5], dtype=float32)
    """
    new_state, _ = migrate_with_names(opt_state, tx, params, step, average)
    return new_state


def migrate_with_names(
    old_state: PyTree,
    tx: optax.GradientTransformation,
    params: PyTree,
    step: ArrayLike | None,
    average: PyTree = None,
) -> tuple[PyTree, dict[Path, Path]]:
    """`migrate`, and the new names of each of our averages that was kept, by its old names."""
    if not hasattr(tx, "init"):
        raise TypeError(f"`tx` must be an optax transform, but is a {type(tx).__name__}.")
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((old_state, params, average))):
        raise ValueError("migrate places arrays, so it cannot be traced. Call it outside jit.")
    params = map_leaves(lambda _, leaf: leaf, params)  # The values, if any leaf is mutable.
    with tracing_weights(params):
        init, layout = jax.make_jaxpr(lambda x: tx.init(x), return_shape=True)(params)
    old_state, olds = find_old_averages(old_state, layout)
    state = _fill_layout(old_state, layout, init, params)

    news = group_averages(state)
    kept = match_averages(olds, news)
    started = [new for new in news if new not in kept]
    needing_values = [new for new in started if not new.has_tracker]
    _check_arguments(needing_values, step, average)
    dropped = [old for old in olds if old not in kept.values()]
    _refuse_renaming(dropped, started, average)

    replacements = _continued_states(kept, params)
    if step is not None:
        replacements |= _started_states(needing_values, params, step, average)
    state = map_leaves(
        lambda path, node: replacements.get(path, node),
        state,
        is_leaf=lambda node: is_average(node) or is_trail(node),
    )
    state = jax.tree.map(_sync_injected_counters, state, is_leaf=_is_injected_average)
    new_names = {old.names: new.names for new, old in kept.items() if not old.is_from_kauldron}
    return state, new_names


def _fill_layout(old_state: PyTree, layout: PyTree, init: Any, params: PyTree) -> PyTree:
    """`layout`, filled with the optimizer's old arrays and with the averages of `init`, a jaxpr."""
    carried = carry_optimizer_arrays(old_state, layout, params)
    filled = map_leaves(lambda path, x: carried.get(path, x), layout, is_leaf=is_averages_only)
    leaves, structure = jax.tree.flatten(filled)
    is_missing = [isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves]
    # The optimizer's fresh moments must take no memory. jit would drop them too, but XLA's time
    # and memory grow with the square of the leaves.
    needed, _ = dce_jaxpr(init.jaxpr, is_missing, instantiate=True)
    placed = next(filter(is_committed, jax.tree.leaves(params)), None)
    fresh = (
        x if is_committed(x) else scalar_beside(placed, x, result_type(x))
        for x in eval_jaxpr(needed, init.consts, *jax.tree.leaves(params))
    )
    return structure.unflatten(
        next(fresh) if missing else leaf for leaf, missing in zip(leaves, is_missing, strict=True)
    )


def _check_arguments(started: list[Average], step: ArrayLike | None, average: PyTree) -> None:
    if average is not None and not started:
        raise ValueError(
            "`average` is for a new average, but `tx` starts none: it has no ema_jax.ema, or the "
            "old state already holds that average. To replace an average's values, use "
            "ema_jax.set_ema(opt_state, average, step=...)."
        )
    if average is not None and step is not None and not to_numpy(step_count(step)).any():
        raise ValueError(
            "At step=0 a warm-up would at once erase 90% of the average that you passed. Pass the "
            "run's own count as `step`. To begin a new run from an average all the same, use "
            "ema_jax.set_ema(opt_state, average, step=0)."
        )
    if step is not None or not started:
        return
    if average is not None:
        raise ValueError(
            f"`tx` starts {started[0]}, so pass `step`: the run's own step, to go on from the "
            "average that you kept."
        )
    raise ValueError(
        f"`tx` starts {started[0]}, so pass `step`: 0 to warm it up anew, or the run's own step to "
        "join its schedule there."
    )


def _refuse_renaming(dropped: list[Average], started: list[Average], average: PyTree) -> None:
    """Refuses to drop one average and begin another, which a changed name may have caused."""
    for old, new in itertools.product(dropped, started):
        starts_from_weights = average is None or new.has_tracker
        if old.has_tracker == new.has_tracker and starts_from_weights:
            raise ValueError(
                f"This would drop {old} and start {new} from the weights. To keep an average, "
                "keep its name and, in a Tracker, its schedules and mask. To drop it, first "
                "migrate to a chain that has neither."
            )


def _continued_states(kept: dict[Average, Average], params: PyTree) -> dict[Path, Any]:
    """By path, the state of each average that goes on, and of a Tracker's trail beside it."""
    states: dict[Path, Any] = {}
    for new, old in kept.items():
        for part in new.parts:
            states[part.path] = continue_old_average(part.state, old, params)
            if new.trail is not None:
                trail = TrailState(*map(placed_like, jax.tree.leaves(old.trail), new.trail))
                states[(*part.path[:-1], "trail")] = trail
    return states


def _started_states(
    started: list[Average],
    params: PyTree,
    step: ArrayLike,
    average: PyTree,
) -> dict[Path, Any]:
    """By path, the state of each average that begins here."""
    parts = [part for new in started for part in new.parts]
    if average is None:
        weights = by_path(params)
        return {part.path: start_from_values(part.state, weights, step) for part in parts}
    states = {}
    for part in parts:
        states[part.path] = start_from_given_average(part.state, average, params, step)
    return states


def _is_injected_average(node: Any) -> bool:
    return has_fields(node, "hyperparams", "count") and is_averages_only(node)


def _sync_injected_counters(node: Any) -> Any:
    """Sets the counters of an `optax.inject_hyperparams` to the step of the average within it.

    That wrapper evaluates the average's schedule, and does so at a count of its own:
    https://github.com/google-deepmind/optax/blob/main/optax/schedules/_inject.py
    """
    if not _is_injected_average(node):
        return node
    step = list_averages(node)[0].state.ema_step
    counters = {key: x for key, x in fields(node).items() if key in ("count", "hyperparams_states")}
    return node._replace(**jax.tree.map(lambda x: copy_like(step, x), counters))


def choose_ema_name(
    state: PyTree, old_name: str | None, new_names: dict[Path, Path], old_state: PyTree
) -> tuple[str | None, bool]:
    """The `ema_name` for a migrated `state`, and whether it means the average that `old_name` did.

    `new_names` is from `migrate_with_names`. The name is None where the state needs none.
    """
    everything = list_averages(state)
    names = None
    if has_ema(old_state, name=old_name, check_order=False):
        names = new_names.get(find_average(old_state, old_name, check_order=False)[0].names)

    if names is None:  # There was no such average, or it was dropped. Follow the first.
        own = [part for part in everything if part.trail is None] or everything
        needs_a_name = len({part.names for part in own}) > 1
        return (name_of(own[0].names) if needs_a_name else None), False
    if old_name is not None and {part.names for part in with_name(everything, old_name)} == {names}:
        return old_name, True
    needs_a_name = len({part.names for part in everything}) > 1
    return (name_of(names) if needs_a_name else None), True
