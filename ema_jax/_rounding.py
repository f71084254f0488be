"""Rounding at random, so that an average still follows steps that are small beside its spacing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ema_jax._dtypes import is_narrow

_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_NAN = 0x7FC00000
_FLOAT32_EXPONENT = 0x7F800000
_GOLDEN_RATIO = 0x9E3779B9  # Its fractional part, in 32 bits.
# Decays up to 0.9999 keep the plain formula's bits. Below this range, 1 / rate may overflow.
_DITHERED_RATES = 1e-20, 0.99e-4


def may_need_dither(decay: Any) -> bool:
    """False for a plain number whose rate is never tiny."""
    return not (isinstance(decay, int | float) and 1 - decay >= _DITHERED_RATES[1])


def dither_for(rate: jax.Array, step: jax.Array) -> jax.Array:
    """This step's noise for `dithered`, which is 0 unless the rate is tiny.

    A float32 average stops moving once `rate * gap` is under half its spacing. Up to half a spacing
    of noise makes the rounding unbiased. One number serves all elements, and multiples of the
    golden ratio spread it so evenly over the steps that its errors cancel.
    """
    bits = step.astype(jnp.uint32) * np.uint32(_GOLDEN_RATIO)
    noise = (bits >> 8).astype(jnp.float32) * 2.0**-24 - 0.5
    rate = lax.stop_gradient(rate.astype(jnp.float32))
    lowest, highest = _DITHERED_RATES
    is_tiny = (lowest < rate) & (rate < highest)
    return jnp.where(is_tiny, noise * 2.0**-_FLOAT32_MANTISSA_BITS / rate, 0)


def dithered(gap: jax.Array, old: jax.Array, dither: jax.Array | None) -> jax.Array:
    """`gap`, such that `rate * gap` has the noise. A gap of 0 gets none: constants never drift."""
    if dither is None or old.dtype != jnp.float32:
        return gap
    exponent = lax.bitcast_convert_type(old, jnp.uint32) & np.uint32(_FLOAT32_EXPONENT)
    power_of_two = lax.bitcast_convert_type(exponent, jnp.float32)
    # Never away from the weights: the spacing is finer below a power of two, and would trap it.
    noise = lax.sign(gap) * lax.max(power_of_two * dither, -abs(gap))
    return gap + lax.stop_gradient(noise)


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


def widen_keeping_rounding(weights: jax.Array) -> jax.Array:
    """16-bit weights as float32, with their rounding kept.

    XLA may drop a rounding to 16 bits if a widening follows it, but never a `reduce_precision`:
    https://github.com/jax-ml/jax/issues/6283.
    """
    if not is_narrow(weights.dtype):
        return weights
    exponent_bits = 8  # Those of float32. Fewer would flush float16's subnormals to zero.
    mantissa_bits = jnp.finfo(weights.dtype).nmant
    return lax.reduce_precision(weights.astype(jnp.float32), exponent_bits, mantissa_bits)
