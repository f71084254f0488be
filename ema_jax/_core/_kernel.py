"""The kernel, `average += rate * (weights - average)`, on one leaf, and its stochastic rounding."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ema_jax._base._arrays import is_averaged, is_narrow, storage_dtype

_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_NAN = 0x7FC00000


@functools.partial(jax.jit, static_argnames="leaf_shape")  # Traced for each shape, not each leaf.
def blend(
    average: jax.Array,
    residual: jax.Array | None,
    weights: jax.Array,
    rate: jax.Array,
    seed: jax.Array | None,
    leaf_shape: tuple[int, ...] | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    """One leaf's next average and residual.

    Args:
        average: The average so far, or a slice of it.
        residual: What rounding has lost from `average`, or None if that is not kept.
        weights: The weights after the optimizer's step.
        rate: `1 - decay`.
        seed: For the rounding of a 16-bit average. None for any other.
        leaf_shape: The whole leaf's shape, if `average` is a slice.
    """
    if not is_averaged(average.dtype):
        return lax.select(rate != 0, weights, average), residual
    if jnp.iscomplexobj(average):
        arrays = (average, residual, weights)
        real = blend(*jax.tree.map(jnp.real, arrays), rate, None)
        imaginary = blend(*jax.tree.map(jnp.imag, arrays), rate, None)
        return jax.tree.map(lax.complex, real, imaginary)

    wide = storage_dtype(average.dtype)
    old = average.astype(wide)
    target = _widen_keeping_rounding(weights).astype(wide)
    new, residual = _move_towards(old, residual, target, rate)
    if seed is not None:
        new = round_stochastically(new, average.dtype, seed, leaf_shape or new.shape)
    return new, residual


def _move_towards(
    old: jax.Array, residual: jax.Array | None, target: jax.Array, rate: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """The formula, in float32 or wider, with guards for the three cases that it gets wrong.

    Each select has a scalar condition. A select by element, or of `old` itself, compiles to masked
    loads or stores, which are 1.4 times slower on AMD CPUs.
    """
    copies = rate == 1  # The bare formula would miss `target` by a rounding.
    moves = rate != 0  # At rate 0 it would let in a NaN from `target`.
    largest = jnp.finfo(old.dtype).max
    rate = rate.astype(old.dtype)
    zeros = jnp.zeros_like(old)
    gap = lax.clamp(-largest, old, largest) - target  # Unclamped, inf - inf would be NaN.

    if residual is None:
        new = old - rate * lax.select(moves, gap, zeros)  # Subtracting keeps a -0.0.
    else:
        # Kahan summation: the true average is `old + residual`.
        change = lax.select(moves, residual - rate * (gap + residual), zeros)
        lost = lax.select(moves, change, residual) - ((old + change) - old)
        residual = lax.select(jnp.isfinite(lost) & ~copies, lost, zeros)
        # This maximum is always `change`. It makes the new average depend on the new residual,
        # which reads the old average, so that XLA can write both in place.
        new = old + lax.max(change, residual - jnp.inf)
    return lax.select(copies, target, new), residual


def _widen_keeping_rounding(weights: jax.Array) -> jax.Array:
    """16-bit weights as float32, with their rounding kept.

    XLA may drop a rounding to 16 bits if a widening follows it, but never a `reduce_precision`:
    https://github.com/jax-ml/jax/issues/6283.
    """
    if not is_narrow(weights.dtype):
        return weights
    exponent_bits = 8  # Those of float32. Fewer would flush float16's subnormals to zero.
    mantissa_bits = jnp.finfo(weights.dtype).nmant
    return lax.reduce_precision(weights.astype(jnp.float32), exponent_bits, mantissa_bits)


def leaf_seed(step: jax.Array, index: int) -> jax.Array:
    """A seed for one leaf at one step. Nothing else enters, so replicas and resumes agree."""
    # XLA writes a scalar constant into the kernel that uses it, and so would compile a kernel for
    # each leaf. Picking one of two constants by the step's parity makes the leaf's number data.
    constants = np.array([(2 * index + n) * 0x632BE5AB % 2**32 for n in (0, 1)], np.uint32)
    step = step.astype(jnp.uint32)
    leaf_constant = lax.dynamic_index_in_dim(constants, step & 1, keepdims=False)
    return scramble(scramble(step)) + leaf_constant


def scramble(bits: jax.Array) -> jax.Array:
    """A cheap hash, whose top bits are good noise."""
    # `jax.random` would triple the update's time.
    bits = bits * np.uint32(0x9E3779B1)
    return (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)


def round_stochastically(
    value: jax.Array, dtype: Any, seed: jax.Array, leaf_shape: tuple[int, ...]
) -> jax.Array:
    """Rounds float32 up or down, without bias: rounded to nearest, small steps would vanish."""
    info = jnp.finfo(dtype)
    dropped_bits = _FLOAT32_MANTISSA_BITS - info.nmant
    element_seeds = _element_seeds(seed, value.shape, leaf_shape)

    def kept_bits(value: jax.Array) -> jax.Array:
        """Adds noise to the bits that are dropped, which may carry into those that are kept."""
        noise = scramble(element_seeds) >> (32 - dropped_bits)
        bits = lax.bitcast_convert_type(value, jnp.uint32) + noise
        # A carry could turn a NaN into a number.
        bits = lax.select(jnp.isnan(value), jnp.full_like(bits, _FLOAT32_NAN), bits)
        return bits >> dropped_bits

    if dtype == jnp.bfloat16:  # It is float32's top half. `astype` would round again, slowly.
        return lax.bitcast_convert_type(kept_bits(value).astype(jnp.uint16), dtype)
    # Subnormals are spaced like the smallest normal numbers, so shift them there to round them.
    smallest = float(info.smallest_normal)
    shift = jnp.copysign(smallest, value) * (abs(value) < smallest).astype(value.dtype)
    rounded = lax.bitcast_convert_type(kept_bits(value + shift) << dropped_bits, jnp.float32)
    return (rounded - shift).astype(dtype)


def _element_seeds(
    seed: jax.Array, shape: tuple[int, ...], leaf_shape: tuple[int, ...]
) -> jax.Array:
    """`seed` plus each element's flat index in the leaf: the same on any mesh, and never moved."""
    seeds = seed
    stride = 1
    for axis in reversed(range(len(shape))):
        seeds += lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride % 2**32)
        stride *= leaf_shape[axis]
    return seeds
