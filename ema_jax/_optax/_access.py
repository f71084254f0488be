"""Finding, reading and restarting the average in a live optimizer state.

Also the averages of a model's other collections, such as BatchNorm's statistics. They are kept
outside that state, and follow the rate that it last used.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from _ema_jax.chains import (
    Found,
    check_places,
    has_fields,
    holds,
    is_average,
    one_average,
    several,
    states_in,
    with_name,
)
from _ema_jax.paths import Path, PyTree, name_of, unwrapped_path
from ema_jax._base._arguments import MAX_STEP, step_count
from ema_jax._base._arrays import copy_like, placed_like, without_gradient, zero_floats
from ema_jax._base._paths import by_path, is_placeholder, join_parts, map_leaves, pair_up
from ema_jax._core._tree_step import step_tree
from ema_jax._optax._stale import RATE_WHEN_SET, warn_if_stale
from ema_jax._state import ParamsEmaState, TrailState, restore_type


def list_averages(opt_state: PyTree) -> list[Found]:
    """Every average in a tree, with its state's own type even if it was restored as a dict."""
    averages = []
    for found in states_in(opt_state):
        if found.trail:
            found = found._replace(trail=restore_type(TrailState, found.trail))
        averages.append(found._replace(state=restore_type(ParamsEmaState, found.state)))
    return averages


def find_average(opt_state: PyTree, name: str | None, check_order: bool) -> list[Found]:
    """The parts of the one average that is meant. Raises if there is none, or it is misplaced."""
    everything = list_averages(opt_state)
    if everything:
        return one_average(everything, name, check_order)
    hint = ""
    if holds(opt_state, lambda node: has_fields(node, "count", "ema")):
        hint = " It holds the state of optax.ema, which averages the updates, not the weights."
    raise ValueError(
        f"The optimizer state holds no average of the weights.{hint} Use "
        "`tx = optax.chain(optimizer, ema_jax.ema(...))` and initialise it with `tx.init` "
        "or, in a run that has begun, with ema_jax.migrate."
    )


def read_state(opt_state: PyTree, name: str | None, check_order: bool) -> ParamsEmaState:
    """The average's state, with its parts joined and its counters as bare arrays. No residual."""
    found = find_average(opt_state, name, check_order)
    parts = [part.state for part in found]
    average = join_parts([part.ema_params for part in parts], clash=several(found))
    skipped = jax.tree.leaves([part.ema_skipped for part in parts])
    return ParamsEmaState(
        ema_step=jax.tree.leaves(parts[0].ema_step)[0],
        ema_rate=jax.tree.leaves(parts[0].ema_rate)[0],
        ema_params=average,
        ema_skipped=functools.reduce(jnp.maximum, skipped) if skipped else None,
    )


def substitute_average(average: PyTree, params: PyTree) -> PyTree:
    """The average in the structure, dtypes and placement of `params`, which fill what it lacks."""
    pairs = pair_up(average, params)

    def choose(path: Path, leaf: Any) -> Any:
        if path in pairs:
            averaged, _ = pairs[path]
            leaf = placed_like(averaged, leaf)
        return without_gradient(leaf)

    return map_leaves(choose, params)


def restart_from(average: PyTree, params: PyTree, noun: str = "average") -> PyTree:
    """A copy of `params` in the structure, dtypes and placement of `average`."""
    pairs = pair_up(average, params, noun).values()
    copies = [copy_like(new, old) for old, new in pairs]
    return jax.tree.structure(average).unflatten(copies)


def ema_params(
    opt_state: PyTree, params: PyTree = None, *, name: str | None = None, check_order: bool = True
) -> PyTree:
    """Finds the average in any optax state.

    Nothing is copied where nothing must change, so the result lasts until `opt_state` is donated.

    Args:
        opt_state: An optimizer state, or any tree that holds one.
        params: The live weights. With them the result is a drop-in: their structure and dtypes,
            masked leaves taken live, no gradient and, outside jit, their sharding and memory.
            Without them it is the average as stored.
        name: Which entry of an `optax.named_chain`, where there are several averages.
        check_order: Whether to refuse an average that is misplaced among optax's own
            transforms, and to warn of one that may be misplaced or stale.
    """
    state = read_state(opt_state, name, check_order)
    if params is None:
        return state.ema_params
    averaged = substitute_average(state.ema_params, params)
    if check_order:
        warn_if_stale(opt_state, state, params)
    return averaged


def has_ema(opt_state: PyTree, *, name: str | None = None, check_order: bool = True) -> bool:
    """Whether the state holds an average (of that name). A misplaced one is an error."""
    found = with_name(list_averages(opt_state), name)
    if check_order:
        check_places(found)
    return bool(found)


def set_ema(
    opt_state: PyTree,
    params: PyTree,
    *,
    step: ArrayLike,
    name: str | None = None,
    check_order: bool = True,
) -> PyTree:
    """Restarts the average from `params`, keeping its mask, dtype and placement.

    Call it after replacing the weights, or the average would still hold the old ones.

    Args:
        opt_state: The optimizer state.
        params: The weights to restart from. They are copied.
        step: Where the schedule goes on from: 0 warms up anew.
        name: As for `ema_params`.
        check_order: As for `ema_params`.

    Returns:
        The new optimizer state.
    """
    read_state(opt_state, name, check_order)  # Refuses averages that overlap.
    chosen = {part.path: part.state for part in find_average(opt_state, name, check_order=False)}
    step = step_count(step)

    def set_counter(counter: PyTree, value: Any) -> PyTree:
        return jax.tree.map(lambda x: copy_like(jnp.full(x.shape, value), x), counter)

    def restart(path: Path, node: Any) -> Any:
        if path not in chosen:
            return node
        old = chosen[path]
        new = old._replace(
            ema_step=set_counter(old.ema_step, step),
            ema_rate=set_counter(old.ema_rate, RATE_WHEN_SET),
            ema_params=restart_from(old.ema_params, params),
            ema_residual=jax.tree.map(zero_floats, old.ema_residual),
            ema_skipped=set_counter(old.ema_skipped, 0),
        )
        return type(node)(**new._asdict())  # A state that was restored as a dict stays a dict.

    return map_leaves(restart, opt_state, is_leaf=is_average)


@jax.jit
def follow(average: PyTree, live: PyTree, step_before: jax.Array, after: ParamsEmaState) -> PyTree:
    """Updates the average of some collections, at the rate that the weights' average just used.

    `step_before` and `after` are the count of the weights' average before its update, and its state
    afterwards. Only the counters of `after` are read, so callers leave its `ema_params` out.
    """
    # MultiSteps and apply_if_finite hold the whole state still, its last rate too.
    # A counter at its maximum also stays as it is, but its average goes on.
    was_held = (after.ema_step == step_before) & (step_before < MAX_STEP)
    average, _, _ = step_tree(
        average,
        None,
        live,
        jnp.where(was_held, 0, after.ema_rate),
        step_before,
        may_skip=True,
        skip_nonfinite=after.ema_skipped is not None,
    )
    return average


def copy_old_values(fresh: PyTree, old: PyTree) -> PyTree:
    """`fresh` averages, with a copy of the values of `old` wherever it has the leaf."""
    values = by_path(old)
    # Restored without a target, a leaf in one of Flax's wrappers has gained the key 'value'.
    values = {unwrapped_path(path): leaf for path, leaf in values.items()} | values

    def choose(path: Path, leaf: Any) -> Any:
        if is_placeholder(leaf) or path not in values:
            return leaf
        if jnp.shape(values[path]) != leaf.shape:
            raise ValueError(
                f"The leaf {name_of(path)!r} has shape {jnp.shape(values[path])} in the old "
                f"average and {leaf.shape} in the model. Pass an average of the same model."
            )
        return copy_like(values[path], leaf)

    return map_leaves(choose, fresh)
