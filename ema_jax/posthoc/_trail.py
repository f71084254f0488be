"""The trail: a checksum of the run's history at each recent step, kept in the optimizer state.

Each step's checksum hashes the one before it together with that step's updates. So two runs that
once differed have different checksums ever after. The trail is a ring buffer, with the checksum of
step `t` at index `t % LENGTH`.

A snapshot records the checksum of its own step. A later state descends from that snapshot only if
its trail holds the same checksum for that step. So a rollback shows even when no snapshot was saved
where the two histories parted.

Stored states name this module and the trail's fields, so neither can be renamed.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ema_jax._devices.placement import scalar_beside
from ema_jax._dtypes import is_averaged
from ema_jax._paths import PyTree
from ema_jax._rounding import scramble
from ema_jax._state import TrailState

LENGTH = 1 << 15
_SAMPLED_LEAVES = 16


def trail(schedules: int) -> optax.GradientTransformation:
    """A transform that keeps the trail, and passes the updates on unchanged.

    Args:
        schedules: A checksum of the tracked schedules, which is stored beside the trail.
    """

    def init(params: PyTree) -> Any:
        checksums = jnp.zeros(LENGTH, jnp.uint32).at[0].set(_checksum(params))
        return TrailState(
            ema_trail=scalar_beside(params, checksums, jnp.uint32),
            ema_trail_step=scalar_beside(params, 0, jnp.int32),
            ema_trail_schedules=scalar_beside(params, np.uint32(schedules), jnp.uint32),
        )

    @jax.jit
    def step(state: TrailState, updates: PyTree) -> TrailState:
        count = jnp.asarray(optax.safe_increment(state.ema_trail_step))
        previous = state.ema_trail[state.ema_trail_step % LENGTH]
        checksum = scramble(previous + _checksum(updates))
        checksums = lax.dynamic_update_index_in_dim(state.ema_trail, checksum, count % LENGTH, 0)
        return state._replace(ema_trail=checksums, ema_trail_step=count)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> Any:
        return updates, step(state, _floating_leaves(updates))

    return optax.GradientTransformation(init, update)


def _floating_leaves(tree: PyTree) -> list[Any]:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]
    return [array for array in arrays if is_averaged(array.dtype)]


def _sampled_leaves(tree: PyTree) -> list[Any]:
    """Cuts the leaves into consecutive groups, and takes the smallest leaf of each."""
    leaves = _floating_leaves(tree)
    sample = []
    for indexes in np.array_split(np.arange(len(leaves)), _SAMPLED_LEAVES):
        group = [leaves[index] for index in indexes]
        if group:
            sample.append(min(group, key=lambda leaf: leaf.size))
    return sample


def _checksum(tree: PyTree) -> jax.Array:
    """Hashes a few small leaves from across the tree, which costs next to nothing."""
    total = jnp.uint32(1)
    for leaf in _sampled_leaves(tree):
        values = jnp.real(leaf).astype(jnp.float32)
        bits = lax.bitcast_convert_type(values, jnp.uint32)
        total += scramble(bits).sum(dtype=jnp.uint32)
    return total
