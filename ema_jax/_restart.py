"""Restarting an average from given weights."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ema_jax._arguments import step_count
from ema_jax._chains import (
    is_average,
)
from ema_jax._devices.placement import copy_like, placed_like, zero_floats
from ema_jax._lookup import find_average, read_state
from ema_jax._mask import apply_mask
from ema_jax._paths import Path, PyTree, prefixes
from ema_jax._start import is_unstarted, unless_unstarted
from ema_jax._state import RATE_WHEN_SET
from ema_jax._trees import by_path, map_leaves, pair_up


def set_ema(
    opt_state: PyTree,
    params: PyTree,
    *,
    step: ArrayLike | None = None,
    mask: PyTree = None,
    name: str | None = None,
    check_order: bool = True,
) -> PyTree:
    """Restarts the average from `params`, keeping its own mask, dtype and placement.

    Call it after replacing weights in mid-run, or the average would still hold the old ones.

    Args:
        opt_state: The optimizer state.
        params: The weights to restart from. They are copied.
        step: Where the schedule goes on from: 0 warms up anew. With a `mask`, the default is to
            go on counting.
        mask: Which leaves to restart, as for `ema`, such as a new head. Those may have new shapes.
            An average that has had no update yet restarts every leaf.
        name: As for `ema_params`.
        check_order: As for `ema_params`.

    Returns:
        The new optimizer state.

    Examples:
        >>> import ema_jax
        >>> tx, params = ema_jax.ema(0.5, dynamic=False), {"body": 0.0, "head": 0.0}
        >>> _, state = tx.update({"body": 2.0, "head": 2.0}, tx.init(params), params)
        >>> state = set_ema(state, {"body": 2.0, "head": 7.0}, mask=ema_jax.select("head"))
        >>> print(state.ema_step, *state.ema_params.values())
        1 1.0 7.0
    """
    if step is None and mask is None:
        raise TypeError(
            "set_ema needs `step`: 0 to warm the average up anew, or the run's own step to go on "
            "with its schedule. To restart only some leaves, pass `mask`."
        )
    unstarted = is_unstarted(read_state(opt_state, name, check_order))
    parts = {part.path: part.state for part in find_average(opt_state, name, check_order=False)}
    chosen = None if mask is None else by_path(apply_mask(mask, params)).keys()

    def set_counter(counter: PyTree, value: Any) -> PyTree:
        return jax.tree.map(lambda x: copy_like(jnp.full(x.shape, value), x), counter)

    def restart(path: Path, node: Any) -> Any:
        if path not in parts:
            return node
        old = parts[path]
        average = restart_from(old.ema_params, params, chosen=chosen, unstarted=unstarted)
        new = old._replace(
            ema_rate=set_counter(old.ema_rate, RATE_WHEN_SET),
            ema_params=average,
            ema_residual=_cleared(old.ema_residual, average, chosen),
        )
        if step is not None:
            new = new._replace(
                ema_step=set_counter(old.ema_step, step_count(step)),
                ema_skipped=set_counter(old.ema_skipped, 0),
            )
        return type(node)(**new._asdict())  # A state that was restored as a dict stays a dict.

    return map_leaves(restart, opt_state, is_leaf=is_average)


def restart_from(
    average: PyTree,
    params: PyTree,
    noun: str = "average",
    *,
    chosen: Collection[Path] | None = None,
    unstarted: Any = False,
) -> PyTree:
    """A copy of `params` in the structure, dtypes and placement of `average`.

    With `chosen`, the other leaves keep their values, unless the average is `unstarted`.
    """
    leaves = []
    for path, (old, new) in pair_up(average, params, noun, any_shape=chosen or ()).items():
        if chosen is None or path in chosen:
            leaves.append(copy_like(new, old))
        elif unstarted is False:
            leaves.append(old)
        else:
            leaves.append(placed_like(unless_unstarted(unstarted, old, copy_like(new, old)), old))
    return jax.tree.structure(average).unflatten(leaves)


def _cleared(residual: PyTree, average: PyTree, chosen: Collection[Path] | None) -> PyTree:
    """The residual, with zeros for the leaves that were restarted."""
    restarted = by_path(average)

    def clear(path: Path, leaf: Any) -> Any:
        is_restarted = path in restarted and (chosen is None or path in chosen)
        return zero_floats(restarted[path]) if is_restarted else leaf

    return None if residual is None else map_leaves(clear, residual)


def statistics_under(mask: PyTree, params: PyTree, statistics: PyTree) -> set[Path] | None:
    """The statistics to restart with the masked weights: those of the layers that restart whole."""
    if mask is None:
        return None
    chosen = by_path(apply_mask(mask, params)).keys()
    layers = {prefix for path in by_path(params) for prefix in prefixes(path)}
    kept = {prefix for path in by_path(params).keys() - chosen for prefix in prefixes(path)}
    return {
        path
        for path in by_path(statistics)
        # A norm may have no weights, and then goes with the nearest layer around it that has.
        if max(layers.intersection(prefixes(path)), key=len, default=()) not in kept
    }
