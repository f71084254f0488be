"""Restarting an average from given weights."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ema_jax._arguments import step_count
from ema_jax._chains import (
    is_average,
)
from ema_jax._devices.placement import copy_like, zero_floats
from ema_jax._lookup import find_average, read_state
from ema_jax._paths import Path, PyTree
from ema_jax._state import RATE_WHEN_SET
from ema_jax._trees import map_leaves, pair_up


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


def restart_from(average: PyTree, params: PyTree, noun: str = "average") -> PyTree:
    """A copy of `params` in the structure, dtypes and placement of `average`."""
    pairs = pair_up(average, params, noun).values()
    copies = [copy_like(new, old) for old, new in pairs]
    return jax.tree.structure(average).unflatten(copies)
