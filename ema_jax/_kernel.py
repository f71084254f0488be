"""The kernel: `average += rate * (weights - average)`, first on one leaf and then on a tree."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ema_jax._arguments import scalar_step
from ema_jax._devices.branching import any_in_batch, run_if
from ema_jax._devices.compensated import blend_compensated
from ema_jax._devices.finite import all_finite
from ema_jax._devices.leaf import Leaf, Pace, Stored
from ema_jax._devices.offload import blend_offloaded
from ema_jax._devices.placement import is_on_host, sharded_like, to_device
from ema_jax._devices.shard_over import ShardOver
from ema_jax._dtypes import is_averaged, is_narrow, storage_dtype
from ema_jax._paths import Path, PyTree, name_of
from ema_jax._rounding import (
    dither_for,
    dithered,
    leaf_seed,
    round_stochastically,
    widen_keeping_rounding,
)
from ema_jax._trees import pair_up


def _move_towards(old: jax.Array, target: jax.Array, rate: jax.Array, dither: Any) -> jax.Array:
    """The formula, with guards for the cases that it gets wrong.

    Each select has a scalar condition. A select by element, or of `old` itself, compiles to masked
    loads or stores, which are 1.4 times slower on AMD CPUs.
    """
    gap = _finite(old) - target  # Otherwise inf - inf would be NaN.
    gap = lax.select(rate != 0, gap, jnp.zeros_like(gap))  # Rate 0 must not let in a NaN.
    gap = dithered(gap, _finite(old), dither)  # A tiny rate's steps must not be rounded away.
    new = old - rate.astype(old.dtype) * gap  # Subtracting keeps a -0.0.
    return lax.select(rate == 1, target, new)  # Rate 1 must not miss `target` by a rounding.


def _finite(values: jax.Array) -> jax.Array:
    largest = jnp.finfo(values.dtype).max
    return lax.clamp(-largest, values, largest)


@functools.partial(jax.jit, static_argnames="leaf_shape")  # Traced for each shape, not each leaf.
def blend(
    average: jax.Array,
    residual: jax.Array | None,
    weights: jax.Array,
    pace: Pace,
    seed: jax.Array | None,
    leaf_shape: tuple[int, ...] | None = None,
) -> Stored:
    """One leaf's next average and residual.

    Args:
        average: The average so far, or a slice of it.
        residual: What rounding has lost from `average`, or None if that is not kept.
        weights: The weights after the optimizer's step.
        pace: The rate, which is `1 - decay`, and its dither.
        seed: For the rounding of a 16-bit average. None for any other.
        leaf_shape: The whole leaf's shape, if `average` is a slice.
    """
    if not is_averaged(average.dtype):
        return lax.select(pace.rate != 0, weights, average), residual
    if jnp.iscomplexobj(average):
        arrays = (average, residual, weights)
        real = blend(*jax.tree.map(jnp.real, arrays), pace, None)
        imaginary = blend(*jax.tree.map(jnp.imag, arrays), pace, None)
        return jax.tree.map(lax.complex, real, imaginary)

    wide = storage_dtype(average.dtype)
    old = average.astype(wide)
    target = widen_keeping_rounding(weights).astype(wide)
    if residual is None:
        # A 16-bit average gets its own noise below.
        new = _move_towards(old, target, pace.rate, pace.dither if seed is None else None)
    else:
        new, residual = _move_compensated(old, residual, target, pace.rate)
    if seed is not None:
        new = round_stochastically(new, average.dtype, seed, leaf_shape or new.shape)
    return new, residual


def step_tree(
    average: PyTree,
    residual: PyTree,
    params: PyTree,
    rate: jax.Array,
    step: jax.Array,
    *,
    may_skip: bool = False,
    may_be_tiny: bool = True,
    skip_nonfinite: bool = False,
    sharding: ShardOver | None = None,
) -> tuple[PyTree, PyTree, jax.Array]:
    """`blend` on every leaf. With `may_skip`, a step whose rate is 0 touches no leaf.

    Unless the rate `may_be_tiny`, it needs no dither, which costs a CPU a tenth of the update.

    Returns:
        The next average and residual, and the rate used: 0 if non-finite weights were skipped.
    """
    step = scalar_step(step)
    weights = weights_for(average, params, sharding)
    averages, structure = jax.tree.flatten(average)
    residuals = [None] * len(averages) if residual is None else structure.flatten_up_to(residual)
    stored = list(zip(averages, residuals, strict=True))

    def update(state: Any, inputs: Any) -> Any:
        stored, rate = state
        weights, step = inputs
        if skip_nonfinite:
            rate = jnp.where(all_finite(weights, step), rate, 0)
        pace = Pace(rate, dither_for(rate, step) if may_be_tiny else None)
        return _blend_leaves(stored, weights, pace, step), rate

    if may_skip:
        is_due = rate != 0
        if any(map(is_on_host, averages)):
            # Under vmap, a member that is not due has rate 0, and so stays as it is.
            is_due = any_in_batch(is_due)
        stored, rate = run_if(is_due, update, (stored, rate), (weights, step))
    else:
        stored, rate = update((stored, rate), (weights, step))

    average = structure.unflatten(new for new, _ in stored)
    if residual is not None:
        residual = structure.unflatten(lost for _, lost in stored)
    return average, residual, rate


def _blend_leaves(
    stored: list[Stored], weights: list[jax.Array], pace: Pace, step: jax.Array
) -> list[Stored]:
    leaves = []
    for index, ((average, residual), target) in enumerate(zip(stored, weights, strict=True)):
        seed = leaf_seed(step, index) if is_narrow(average.dtype) else None
        leaves.append(Leaf(average, residual, sharded_like(target, average), seed))
    # These two run the same `blend` on the leaves that need care, to save memory.
    done = blend_offloaded(blend, leaves, pace) | blend_compensated(blend, leaves, pace)
    return [
        done.get(index) or blend(leaf.average, leaf.residual, leaf.weights, pace, leaf.seed)
        for index, leaf in enumerate(leaves)
    ]


def weights_for(average: PyTree, params: PyTree, sharding: ShardOver | None) -> list[jax.Array]:
    """The weights of each of the average's leaves, in its order, on the device."""
    weights = []
    for path, (average_leaf, weights_leaf) in pair_up(average, params).items():
        _check_kind(path, average_leaf, weights_leaf)
        weights.append(lax.stop_gradient(to_device(weights_leaf)))
    return weights if sharding is None else list(map(sharding.keep_replicated, weights))


def _check_kind(path: Path, average: jax.Array, weights: jax.Array) -> None:
    """Floats may differ from their average in width. What is copied must have the same dtype."""

    def kind(leaf: jax.Array) -> str:
        if not is_averaged(leaf.dtype):
            return str(leaf.dtype)
        return "complex" if jnp.iscomplexobj(leaf) else "real"

    if kind(average) != kind(weights):
        raise ValueError(
            f"The leaf {name_of(path)!r} is {weights.dtype}, but its average is {average.dtype}. "
            "Make the average from these weights, with ema_init or the optimizer's init."
        )


def _move_compensated(
    old: jax.Array, residual: jax.Array, target: jax.Array, rate: jax.Array
) -> Stored:
    """`_move_towards` with Kahan's summation: the true average is `old + residual`."""
    moves = rate != 0
    copies = rate == 1
    zeros = jnp.zeros_like(old)
    gap = _finite(old) - target
    change = lax.select(moves, residual - rate.astype(old.dtype) * (gap + residual), zeros)
    lost = lax.select(moves, change, residual) - ((old + change) - old)
    residual = lax.select(jnp.isfinite(lost) & ~copies, lost, zeros)
    # This maximum is always `change`. It makes the new average depend on the new residual, which
    # reads the old average, so that XLA can write both in place.
    new = old + lax.max(change, residual - jnp.inf)
    return lax.select(copies, target, new), residual
