"""The kernel, `average += rate * (weights - average)`, on one leaf."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ema_jax._base import is_averaged, is_narrow, storage_dtype
from ema_jax._core._rounding import round_stochastically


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
        new = round_stochastically(new, average.dtype, seed, within or new.shape)
    return new, residual


def _as_the_model_holds(weights: jax.Array) -> jax.Array:
    """Under jit XLA drops a rounding to 16 bits that a widening follows. This keeps it."""
    if not is_narrow(weights.dtype):
        return weights
    # Float32's own exponent width, since a smaller one would flush float16's subnormals.
    return lax.reduce_precision(weights.astype(jnp.float32), 8, jnp.finfo(weights.dtype).nmant)
