"""Finding and reading the average in a live optimizer state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ema_jax._chains import (
    Found,
    check_places,
    has_fields,
    holds,
    one_average,
    several,
    states_in,
    with_name,
)
from ema_jax._devices.placement import placed_like, without_gradient
from ema_jax._paths import Path, PyTree
from ema_jax._start import is_unstarted, unless_unstarted
from ema_jax._state import ParamsEmaState, TrailState, restore_type
from ema_jax._trees import by_path, join_parts, map_leaves, pair_up, unwrapped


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
    skipped = list(by_path([part.ema_skipped for part in parts]).values())
    return ParamsEmaState(
        ema_step=unwrapped(parts[0].ema_step),
        ema_rate=unwrapped(parts[0].ema_rate),
        ema_params=average,
        ema_skipped=functools.reduce(jnp.maximum, skipped) if skipped else None,
    )


def substitute_average(average: PyTree, params: PyTree, unstarted: Any) -> PyTree:
    """The average in the structure, dtypes and placement of `params`, which fill what it lacks."""
    pairs = pair_up(average, params)

    def choose(path: Path, leaf: Any) -> Any:
        if path in pairs:
            averaged = placed_like(pairs[path][0], leaf)
            if not isinstance(leaf, jax.ShapeDtypeStruct):
                averaged = placed_like(unless_unstarted(unstarted, averaged, leaf), leaf)
            leaf = averaged
        return without_gradient(leaf)

    return map_leaves(choose, params)


def ema_params(
    opt_state: PyTree, params: PyTree = None, *, name: str | None = None, check_order: bool = True
) -> PyTree:
    """Finds the average in any optax state.

    Nothing is copied where nothing must change, so the result lasts until `opt_state` is donated.

    Args:
        opt_state: An optimizer state, or any tree that holds one.
        params: The live weights. With them the result is a drop-in: their structure and dtypes,
            masked leaves taken live, no gradient and, outside jit, their sharding and memory.
            Before the first update it equals them. Without them it is the average as stored.
        name: Which entry of an `optax.named_chain`, where there are several averages.
        check_order: Whether to refuse an average that is misplaced among optax's own
            transforms.
    """
    state = read_state(opt_state, name, check_order)
    if params is None:
        return state.ema_params
    return substitute_average(state.ema_params, params, is_unstarted(state))


def has_ema(opt_state: PyTree, *, name: str | None = None, check_order: bool = True) -> bool:
    """Whether the state holds an average (of that name). A misplaced one is an error."""
    found = with_name(list_averages(opt_state), name)
    if check_order:
        check_places(found)
    return bool(found)


def are_the_same_average(opt_state: PyTree, name: str | None, other_name: str | None) -> bool:
    first, second = (find_average(opt_state, x, check_order=False)[0] for x in (name, other_name))
    return first.path == second.path
