"""A checksum of the run's path at each recent step, carried in the optimizer state.

A snapshot records the checksum of its step. A later state descends from that snapshot only if
its trail holds the same, so a rollback shows even when no snapshot was saved at the fork.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ema_jax._base import PyTree, scalar_beside
from ema_jax._core import scramble
from ema_jax._state import TrailState

LENGTH = 1 << 15
_SAMPLED_LEAVES = 16


def trail(schedules: int) -> optax.GradientTransformation:
    """Keeps the trail, and leaves updates untouched."""

    def init(params: PyTree) -> Any:
        marks = jnp.zeros(LENGTH, jnp.uint32).at[0].set(_checksum(params))
        return TrailState(
            scalar_beside(params, marks, jnp.uint32),
            scalar_beside(params, 0, jnp.int32),
            scalar_beside(params, np.uint32(schedules), jnp.uint32),
        )

    @jax.jit
    def step(state: TrailState, updates: PyTree) -> TrailState:
        count = jnp.asarray(optax.safe_increment(state.ema_trail_step))
        mark = scramble(state.ema_trail[state.ema_trail_step % LENGTH] + _checksum(updates))
        marks = lax.dynamic_update_index_in_dim(state.ema_trail, mark, count % LENGTH, 0)
        return state._replace(ema_trail=marks, ema_trail_step=count)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> Any:
        return updates, step(state, _floating(updates))

    return optax.GradientTransformation(init, update)


def _floating(tree: PyTree) -> list[Any]:
    leaves = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def _checksum(tree: PyTree) -> jax.Array:
    """Hashes a few small leaves from across the tree, so it costs next to nothing."""
    leaves, total = _floating(tree), jnp.uint32(1)
    for group in np.array_split(np.arange(len(leaves)), _SAMPLED_LEAVES):
        if group.size:
            leaf = min((leaves[index] for index in group), key=lambda leaf: leaf.size)
            bits = lax.bitcast_convert_type(jnp.real(leaf).astype(jnp.float32), jnp.uint32)
            total += scramble(bits).sum(dtype=jnp.uint32)
    return total
