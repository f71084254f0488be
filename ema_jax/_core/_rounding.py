"""Stochastic rounding, for an average of 16 bits or fewer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def leaf_seed(step: jax.Array, index: int) -> jax.Array:
    """A seed for one leaf at one step. Nothing else enters, so replicas and resumes agree."""
    # Each leaf has two constants, and the step's parity picks one. The pick is the point: XLA
    # would write a lone constant into the kernel, and so compile a kernel for each leaf.
    constants = np.array([(2 * index + n) * 0x632BE5AB % 2**32 for n in (0, 1)], np.uint32)
    step = step.astype(jnp.uint32)
    of_leaf = lax.dynamic_index_in_dim(constants, step & 1, keepdims=False)
    return scramble(scramble(step)) + of_leaf


def scramble(bits: jax.Array) -> jax.Array:
    """A cheap hash with good top bits. `jax.random` would triple the update's time."""
    bits = bits * np.uint32(0x9E3779B1)
    return (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)


def round_stochastically(
    value: jax.Array, dtype: Any, seed: jax.Array, within: tuple[int, ...]
) -> jax.Array:
    """Rounds float32 up or down, without bias: rounded to nearest, small steps would vanish."""
    info = jnp.finfo(dtype)
    dropped = 23 - info.nmant
    # Global indices from iotas: the same on any mesh, with no data moved.
    index, stride = seed, 1
    for axis in reversed(range(value.ndim)):
        index += lax.broadcasted_iota(jnp.uint32, value.shape, axis) * np.uint32(stride % 2**32)
        stride *= within[axis]

    def rounded_bits(value: jax.Array) -> jax.Array:
        noise = scramble(index) >> (32 - dropped)
        bits = lax.bitcast_convert_type(value, jnp.uint32) + noise
        # A carry could undo a NaN.
        return lax.select(jnp.isnan(value), jnp.full_like(bits, 0x7FC00000), bits) >> dropped

    if dtype == jnp.bfloat16:  # It is float32's top half. `astype` would round again, slowly.
        return lax.bitcast_convert_type(rounded_bits(value).astype(jnp.uint16), dtype)
    # Subnormals have the spacing of the lowest binade, so they are rounded there.
    tiny = float(info.smallest_normal)
    lift = jnp.copysign(tiny, value) * (abs(value) < tiny).astype(value.dtype)
    rounded = lax.bitcast_convert_type(rounded_bits(value + lift) << dropped, jnp.float32)
    return (rounded - lift).astype(dtype)
