"""Early stopping, with a copy of the best epoch."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ema_jax._arguments import array_leaf, integer, sign_of_mode
from ema_jax._devices.placement import (
    copy_like,
    fresh_copy,
    placed_like,
    scalar_beside,
    sharded_like,
    to_device,
)
from ema_jax._paths import Path, PyTree, name_of
from ema_jax._state import KeepBestState  # Pickles from release 0.1 look for it in this module.
from ema_jax._text import choice
from ema_jax._trees import by_path, pair_up


class KeepBest(NamedTuple):
    """What `keep_best` returns."""

    init: Callable[[PyTree], KeepBestState]
    update: Callable[[KeepBestState, PyTree, ArrayLike], KeepBestState]
    restore: Callable[[KeepBestState], PyTree]


def keep_best(
    patience: int,
    *,
    baseline: float | None = None,
    mode: Literal["min", "max"] = "min",
    restore: Literal["best", "before_best"] = "best",
) -> KeepBest:
    """Keeps a copy of any pytree of arrays at its best epoch, and says when to stop.

    Ties and NaN are never better. If no epoch beats `baseline`, the tree from `init` comes back.

    Args:
        patience: The epochs in a row without a new best, after which `should_stop` is true.
            0 acts as 1.
        baseline: The value that an epoch must beat.
        mode: Whether lower or higher values are better.
        restore: `"before_best"` keeps the epoch before the best one (or epoch 0, if that is the
            best), which takes a second copy.

    Returns:
        Pure, jittable `init(tree)`, `update(state, tree, value)` and `restore(state)`. The state
        shows `should_stop`, `best_epoch` (counted from 0; -1 for none) and `best_value`.

    Examples:
        >>> best = keep_best(patience=1)
        >>> state = best.init(0)
        >>> for weights, loss in [(10, 0.9), (20, 0.5), (30, 0.7)]:
        ...     state = best.update(state, weights, loss)
        >>> print(state.should_stop, state.best_epoch, best.restore(state))
        True 1 20
    """
    patience = max(integer("patience", patience, 0), 1)
    sign = sign_of_mode(mode)
    keeps_previous = choice("restore", restore, "best", "before_best") == "before_best"
    to_beat = sign * math.inf if baseline is None else float(baseline)
    if math.isnan(to_beat):
        raise ValueError("`baseline` is NaN, which nothing beats. Pass a number, or None.")

    def init(tree: PyTree) -> KeepBestState:
        for path, leaf in by_path(tree).items():
            array_leaf(path, leaf)
        return KeepBestState(
            epoch=scalar_beside(tree, 0, jnp.int32),
            should_stop=scalar_beside(tree, False, bool),
            best_epoch=scalar_beside(tree, -1, jnp.int32),
            best_value=scalar_beside(tree, to_beat, float),
            kept=_copy(tree),
            previous=_copy(tree) if keeps_previous else None,
        )

    @jax.jit
    def update(state: KeepBestState, tree: PyTree, value: ArrayLike) -> KeepBestState:
        if jnp.ndim(value):
            raise ValueError(f"`value` must be a scalar, but has shape {jnp.shape(value)}.")
        value = jnp.asarray(value, state.best_value.dtype)
        better = sign * value < sign * state.best_value
        best_epoch = jnp.where(better, state.epoch, state.best_epoch)
        candidate = tree
        if keeps_previous:  # Epoch 0 has no epoch before it, and stands for itself.
            candidate = _select(state.epoch == 0, tree, state.previous)
        return KeepBestState(
            epoch=state.epoch + 1,
            should_stop=state.epoch - best_epoch >= patience,
            best_epoch=best_epoch,
            best_value=jnp.where(better, value, state.best_value),
            kept=_select(better, candidate, state.kept),
            previous=_copy(tree) if keeps_previous else None,
        )

    return KeepBest(init, update, lambda state: _copy(state.kept))


def _copy(tree: PyTree) -> PyTree:
    """A copy that shares no buffer with `tree`, so either can be donated."""
    return jax.tree.map(lambda leaf: copy_like(leaf, leaf), tree)


def _select(flag: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """`new if flag else old`, in the structure and placement of `old`."""

    def select(path: Path, old: jax.Array, new: Any) -> jax.Array:
        new = sharded_like(fresh_copy(new), old)
        if new.dtype != old.dtype:
            raise ValueError(
                f"The leaf {name_of(path)!r} was {old.dtype} at `init` and is now {new.dtype}. "
                "Give `init` a tree with the dtypes that training keeps."
            )
        return placed_like(jax.lax.select(flag, new, to_device(old)), old)

    chosen = (select(path, *pair) for path, pair in pair_up(old, new, "keep_best state").items())
    return jax.tree.structure(old).unflatten(chosen)
