"""The trail: a checksum of the run's history at each recent step, kept in the optimizer state.

Each step's checksum hashes the one before it together with that step's updates. So two runs that
once differed have different checksums ever after. The trail is a ring buffer, with the checksum of
step `t` at index `t % LENGTH`.

A snapshot records the checksum of its own step. A later state descends from that snapshot only if
its trail holds the same checksum for that step. So a rollback shows even when no snapshot was saved
where the two histories parted.

Step 0's checksum is of all the weights, and the first update takes it anew. If weights were loaded
after `init`, a snapshot from before that update is therefore of another history.

Stored states name this module and the trail's fields, so neither can be renamed.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ema_jax._devices.first_step import held, run_once
from ema_jax._devices.placement import scalar_beside, to_device
from ema_jax._dtypes import is_averaged
from ema_jax._paths import PyTree
from ema_jax._rounding import scramble
from ema_jax._state import TrailState
from ema_jax._trees import by_path

LENGTH = 1 << 15
_SAMPLED_LEAVES = 16


def trail(schedules: int) -> optax.GradientTransformation:
    """A transform that keeps the trail, and passes the updates on unchanged.

    Args:
        schedules: A checksum of the tracked schedules, which is stored beside the trail.
    """

    def init(params: PyTree) -> Any:
        checksums = jnp.zeros(LENGTH, jnp.uint32).at[0].set(_checksum(_floating_leaves(params)))
        return TrailState(
            ema_trail=scalar_beside(params, checksums, jnp.uint32),
            ema_trail_step=scalar_beside(params, 0, jnp.int32),
            ema_trail_schedules=scalar_beside(params, np.uint32(schedules), jnp.uint32),
        )

    @jax.jit
    def step(state: TrailState, updates: PyTree) -> TrailState:
        count = jnp.asarray(optax.safe_increment(state.ema_trail_step))
        previous = state.ema_trail[state.ema_trail_step % LENGTH]
        checksum = scramble(previous + _checksum(_sampled_leaves(updates)))
        checksums = lax.dynamic_update_index_in_dim(state.ema_trail, checksum, count % LENGTH, 0)
        return state._replace(ema_trail=checksums, ema_trail_step=count)

    @jax.jit
    def start(state: TrailState, weights: list[jax.Array]) -> tuple[TrailState, jax.Array]:
        def stamp(checksums: jax.Array, weights: list[jax.Array]) -> jax.Array:
            return checksums.at[0].set(_checksum(weights))

        checksums, has_ended = run_once(state.ema_trail_step == 0, stamp, state.ema_trail, weights)
        return state._replace(ema_trail=checksums), has_ended

    def update(updates: PyTree, state: Any, params: PyTree = None) -> Any:
        state, has_ended = start(state, _floating_leaves(params))
        return held(updates, has_ended), step(state, _floating_leaves(updates))

    return optax.GradientTransformation(init, update)


def _floating_leaves(tree: PyTree) -> list[Any]:
    arrays = [leaf for leaf in by_path(tree).values() if hasattr(leaf, "dtype")]
    return [array for array in arrays if is_averaged(array.dtype)]


def _sampled_leaves(tree: PyTree) -> list[Any]:
    """The smallest leaf of each of a few consecutive groups, which cost next to nothing to hash."""
    leaves = _floating_leaves(tree)
    sample = []
    for indexes in np.array_split(np.arange(len(leaves)), _SAMPLED_LEAVES):
        group = [leaves[index] for index in indexes]
        if group:
            sample.append(min(group, key=lambda leaf: leaf.size))
    return sample


@jax.jit
def _checksum(leaves: list[jax.Array]) -> jax.Array:
    total = jnp.uint32(1)
    for leaf in leaves:
        values = jnp.real(to_device(leaf)).astype(jnp.float32)
        bits = lax.bitcast_convert_type(values, jnp.uint32)
        total += scramble(bits).sum(dtype=jnp.uint32)
    return total
