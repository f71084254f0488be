"""Reading and restarting the average, once `_find` has found it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.typing import ArrayLike

from _ema_jax.chains import check_places, is_average, several, with_name
from _ema_jax.paths import Path, PyTree
from ema_jax._base import fresh_copy, join, map_leaves, pair_up, placed_like, step_count, zeroed
from ema_jax._optax._find import averages_in, find
from ema_jax._optax._stale import RATE_WHEN_SET, warn_if_stale
from ema_jax._state import ParamsEmaState


def read_state(opt_state: PyTree, name: str | None, check_order: bool) -> ParamsEmaState:
    """The average's state, with its parts joined and its counters as bare arrays. No residual."""
    found = find(opt_state, name, check_order)
    parts = [part.state for part in found]
    average = parts[0].ema_params
    for part in parts[1:]:
        average = join(average, part.ema_params, clash=several(found))
    skipped = jax.tree.leaves([part.ema_skipped for part in parts])
    return ParamsEmaState(
        ema_step=jax.tree.leaves(parts[0].ema_step)[0],
        ema_rate=jax.tree.leaves(parts[0].ema_rate)[0],
        ema_params=average,
        ema_skipped=functools.reduce(jnp.maximum, skipped) if skipped else None,
    )


def drop_in(average: PyTree, params: PyTree) -> PyTree:
    """The average in the structure, dtypes and placement of `params`, which fill what it lacks."""
    pairs = pair_up(average, params)

    def choose(path: Path, leaf: Any) -> Any:
        if path in pairs:
            averaged, _ = pairs[path]
            leaf = placed_like(averaged, leaf)
        return jax.lax.stop_gradient(leaf) if isinstance(leaf, Tracer) else leaf

    return map_leaves(choose, params)


def restarted(average: PyTree, params: PyTree, noun: str = "average") -> PyTree:
    """A copy of `params` in the structure, dtypes and placement of `average`."""
    pairs = pair_up(average, params, noun).values()
    copies = [placed_like(fresh_copy(new), old) for old, new in pairs]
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
    averaged = drop_in(state.ema_params, params)
    if check_order:
        warn_if_stale(opt_state, state, params)
    return averaged


def has_ema(opt_state: PyTree, *, name: str | None = None, check_order: bool = True) -> bool:
    """Whether the state holds an average (of that name). A misplaced one is an error."""
    found = with_name(list(averages_in(opt_state)), name)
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
    chosen = {part.path: part.state for part in find(opt_state, name, False)}
    step = step_count(step)

    def filled(counter: PyTree, value: Any) -> PyTree:
        return jax.tree.map(lambda x: placed_like(fresh_copy(jnp.full(x.shape, value)), x), counter)

    def restart(path: Path, node: Any) -> Any:
        if (old := chosen.get(path)) is None:
            return node
        new = old._replace(
            ema_step=filled(old.ema_step, step),
            ema_rate=filled(old.ema_rate, RATE_WHEN_SET),
            ema_params=restarted(old.ema_params, params),
            ema_residual=jax.tree.map(zeroed, old.ema_residual),
            ema_skipped=filled(old.ema_skipped, 0),
        )
        return type(node)(**new._asdict())

    return map_leaves(restart, opt_state, is_leaf=is_average)
