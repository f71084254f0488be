"""One step of a whole average: the kernel on every leaf, or on none."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ema_jax._blend import blend, is_averaged, is_narrow, leaf_seed
from ema_jax._paths import Path, PyTree, name_of, pair_up
from ema_jax._placement import ShardOver, is_on_host, sharded_like, to_device, to_host


def advance(
    average: PyTree,
    residual: PyTree,
    params: PyTree,
    rate: jax.Array,
    step: jax.Array,
    *,
    may_skip: bool = False,
    skip_nonfinite: bool = False,
    sharding: ShardOver | None = None,
) -> tuple[PyTree, PyTree, jax.Array]:
    """The next average and residual, and the rate used: 0 if non-finite weights were skipped."""
    if jnp.ndim(step):
        raise ValueError(
            f"The step must be a scalar, but has shape {jnp.shape(step)}. "
            "A replicated state must be updated inside pmap."
        )
    weights = [_checked(path, *pair) for path, pair in pair_up(average, params).items()]
    if sharding is not None:
        weights = [sharding.fence(leaf) for leaf in weights]
    averages, structure = jax.tree.flatten(average)
    residuals = [None] * len(averages) if residual is None else structure.flatten_up_to(residual)

    def update(leaves: list[Any]) -> tuple[list[Any], jax.Array]:
        used = jnp.where(_all_finite(weights), rate, 0) if skip_nonfinite else rate
        return _blend_leaves(leaves, weights, used, step), used

    leaves = list(zip(averages, residuals, strict=True))
    if may_skip:
        leaves, rate = lax.cond(rate != 0, update, lambda leaves: (leaves, rate), leaves)
    else:
        leaves, rate = update(leaves)
    if residual is not None:
        residual = structure.unflatten(lost for _, lost in leaves)
    return structure.unflatten(new for new, _ in leaves), residual, rate


def _checked(path: Path, average: jax.Array, weights: jax.Array) -> jax.Array:
    kinds = [
        jnp.iscomplexobj(leaf) if is_averaged(leaf.dtype) else str(leaf.dtype)
        for leaf in (average, weights)
    ]
    if kinds[0] != kinds[1]:
        raise ValueError(
            f"The leaf {name_of(path)!r} is {weights.dtype}, but its average is {average.dtype}. "
            "Make the average from these weights, with ema_init or the optimizer's init."
        )
    return lax.stop_gradient(to_device(weights))


def _all_finite(weights: list[jax.Array]) -> Any:
    flags = (jnp.isfinite(leaf).all() for leaf in weights if is_averaged(leaf.dtype))
    return functools.reduce(operator.and_, flags, True)


def _blend_leaves(
    leaves: list[Any], weights: list[jax.Array], rate: jax.Array, step: jax.Array
) -> list[Any]:
    results: list[Any] = []
    last_offloaded = None
    for index, (leaf, target) in enumerate(zip(leaves, weights, strict=True)):
        offloaded = is_on_host(leaf[0])
        if offloaded:
            # Fetch a leaf only once the last is back, so the device holds one at a time.
            if last_offloaded is not None:
                leaf, results[last_offloaded] = lax.optimization_barrier(
                    (leaf, results[last_offloaded])
                )
            leaf, last_offloaded = jax.tree.map(to_device, leaf), index
        average, residual = leaf
        seed = leaf_seed(step, index) if is_narrow(average.dtype) else None
        result = blend(average, residual, sharded_like(target, average), rate, seed)
        results.append(jax.tree.map(to_host, result) if offloaded else result)
    return results
