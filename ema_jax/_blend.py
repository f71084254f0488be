"""The kernel, `average += rate * (weights - average)`, and its number formats."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


def is_averaged(dtype: Any) -> bool:
    """Floating and complex leaves are averaged. The rest are copied."""
    return jnp.issubdtype(dtype, jnp.inexact)


def is_narrow(dtype: Any) -> bool:
    """Whether this is a float of 16 bits or fewer."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def requested_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    """Checks a `dtype` option."""
    if dtype is None:
        return None
    dtype = jnp.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise ValueError(f"`dtype` must be bfloat16, float16, float32 or float64, not {dtype}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            "`dtype` is float64, but JAX's x64 mode is off. Turn it on with "
            "jax.config.update('jax_enable_x64', True), or use ema(compensated=True)."
        )
    return dtype


def storage_dtype(dtype: Any, requested: np.dtype | None = None) -> Any:
    """The dtype that a leaf's average is kept in. (`jnp.promote_types` raises on fp8 and keys.)"""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return dtype if requested is None else np.dtype(f"c{2 * max(requested.itemsize, 4)}")
    if requested is not None and is_averaged(dtype):
        return requested
    return np.dtype(np.float32) if is_narrow(dtype) else dtype


@functools.partial(jax.jit, static_argnames="within")  # Traced for each shape, not each leaf.
def blend(
    average: jax.Array,
    residual: jax.Array | None,
    weights: jax.Array,
    rate: jax.Array,
    seed: jax.Array | None,
    within: tuple[int, ...] | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    """One leaf's next average and residual.

    A narrow average needs a `seed` for its rounding, and a slice of one the shape it lies `within`.
    """
    if not is_averaged(average.dtype):
        return lax.select(rate != 0, weights, average), residual
    if jnp.iscomplexobj(average):
        leaves = average, residual, weights
        parts = (blend(*jax.tree.map(part, leaves), rate, None) for part in (jnp.real, jnp.imag))
        return jax.tree.map(lax.complex, *parts)

    wide = storage_dtype(average.dtype)
    old, target = average.astype(wide), _as_the_model_holds(weights).astype(wide)
    # The bare formula misses `target` by a rounding at rate 1, lets NaN in at rate 0, and turns a
    # constant infinity into NaN. Hence two selects and a clamp. A select by element, or of `old`
    # itself, compiles to masked loads or stores, which are 1.4 times slower on AMD CPUs.
    copies, moves, largest = rate == 1, rate != 0, jnp.finfo(wide).max
    rate, nothing = rate.astype(wide), jnp.zeros_like(old)
    gap = lax.clamp(-largest, old, largest) - target
    if residual is None:
        new = old - rate * lax.select(moves, gap, nothing)  # Subtracting keeps a -0.0.
    else:  # Kahan: the true average is `old + residual`.
        change = lax.select(moves, residual - rate * (gap + residual), nothing)
        lost = lax.select(moves, change, residual) - ((old + change) - old)
        residual = lax.select(jnp.isfinite(lost) & ~copies, lost, nothing)
        # The maximum is `change`. It makes the average wait for the residual, which reads the old
        # one, so that both are written in place.
        new = old + lax.max(change, residual - jnp.inf)
    new = lax.select(copies, target, new)
    if seed is not None:
        new = _round_stochastically(new, average.dtype, seed, within or new.shape)
    return new, residual


def _as_the_model_holds(weights: jax.Array) -> jax.Array:
    """Under jit XLA drops a rounding to 16 bits that a widening follows. This keeps it."""
    if not is_narrow(weights.dtype):
        return weights
    # Float32's own exponent width, since a smaller one would flush float16's subnormals.
    return lax.reduce_precision(weights.astype(jnp.float32), 8, jnp.finfo(weights.dtype).nmant)


def leaf_seed(step: jax.Array, index: int) -> jax.Array:
    """A seed for one leaf at one step. Nothing else enters, so replicas and resumes agree."""
    # XLA would write a scalar into the kernel, and compile one for each leaf. A table is data.
    table = np.array([(2 * index + n) * 0x632BE5AB % 2**32 for n in (0, 1)], np.uint32)
    step = step.astype(jnp.uint32)
    return scramble(scramble(step)) + lax.dynamic_index_in_dim(table, step & 1, keepdims=False)


def scramble(bits: jax.Array) -> jax.Array:
    """A cheap hash with good top bits. `jax.random` would triple the update's time."""
    bits = bits * np.uint32(0x9E3779B1)
    return (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)


def _round_stochastically(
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
