"""Where an average starts: from the weights that its first update is given.

`init` may have seen other weights, as when a fine-tune loads its own afterwards, or a checkpoint
with no average is restored. So its copy only holds the place, unless `set_ema` has replaced it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ema_jax._devices.branching import any_in_batch
from ema_jax._devices.first_step import run_once
from ema_jax._devices.leaf import Leaf, Pace, Stored
from ema_jax._devices.offload import blend_offloaded
from ema_jax._devices.placement import (
    is_on_host,
    is_readable,
    sharded_like,
    to_device,
)
from ema_jax._devices.shard_over import ShardOver
from ema_jax._dtypes import is_averaged
from ema_jax._kernel import weights_for
from ema_jax._paths import PyTree
from ema_jax._rounding import widen_keeping_rounding
from ema_jax._state import ParamsEmaState


def is_unstarted(state: ParamsEmaState) -> Any:
    """Whether the average has had no update, and was not set on purpose.

    Where the counters can be read and all say no, this is a plain False, which costs nothing more.
    """
    counters = state.ema_step, state.ema_rate
    if not all(map(is_readable, counters)):
        return (state.ema_step == 0) & ~jnp.signbit(state.ema_rate)  # See RATE_WHEN_SET.
    step, rate = map(np.asarray, counters)
    flags = (step == 0) & ~np.signbit(rate)
    return flags if flags.any() else False


def unless_unstarted(unstarted: Any, average: Any, live: Any) -> Any:
    """One leaf of an average or, before its first update, the live leaf that it will start from."""
    if unstarted is False:
        return average
    # Under vmap and pmap, there is a flag for each index of the leading axes.
    flags = unstarted.reshape(unstarted.shape + (1,) * (jnp.ndim(live) - unstarted.ndim))
    return jnp.where(flags, to_device(live), to_device(average))


def start_tree(
    average: PyTree,
    params: PyTree,
    unstarted: jax.Array,
    *,
    skip_nonfinite: bool,
    sharding: ShardOver | None,
    in_one_pass: bool,
) -> tuple[PyTree, jax.Array]:
    """The average, which becomes a copy of `params` if it is `unstarted`, and a flag for `held`.

    Args:
        average: As it is stored.
        params: The weights before the optimizer's step.
        unstarted: A scalar flag.
        skip_nonfinite: Whether to keep the copy from `init` for a weight that is not finite.
        sharding: As for `ema`.
        in_one_pass: Whether the average's update can share the optimizer's kernel.
    """
    weights = weights_for(average, params, sharding)
    averages, structure = jax.tree.flatten(average)

    copy = _copy_finite if skip_nonfinite else _copy

    def start(averages: list[jax.Array], inputs: Any) -> list[jax.Array]:
        weights, pace = inputs
        if sharding is not None:  # Or XLA would slice the weights before the branch, on every step.
            averages, weights = lax.optimization_barrier((averages, weights))
            weights = list(map(sharding.keep_replicated, weights))
        leaves = [
            Leaf(x, None, sharded_like(w, x), None) for x, w in zip(averages, weights, strict=True)
        ]
        done = blend_offloaded(copy, leaves, pace)
        return [
            (done.get(index) or copy(leaf.average, None, leaf.weights, pace))[0]
            for index, leaf in enumerate(leaves)
        ]

    def in_a_branch() -> tuple[list[jax.Array], jax.Array]:
        if any(map(is_on_host, averages)):  # Under vmap, all members then take the branch.
            return run_once(any_in_batch(unstarted), start, averages, (weights, Pace(unstarted)))
        return run_once(unstarted, start, averages, (weights, None))  # Plain copies compile fast.

    def in_every_step() -> tuple[list[jax.Array], jax.Array]:
        # The optimizer's kernel has the weights at hand, and a branch would wait for the host.
        return start(averages, (weights, Pace(unstarted))), unstarted | True

    on_gpu = in_every_step if in_one_pass else in_a_branch
    averages, has_ended = lax.platform_dependent(cuda=on_gpu, rocm=on_gpu, default=in_a_branch)
    return structure.unflatten(averages), has_ended


def _copy(
    average: jax.Array, residual: None, weights: jax.Array, pace: Pace | None, *_: Any, **__: Any
) -> Stored:
    """In place of `_kernel.blend`: rounds to nearest, as `init` does, unless the rate is false."""
    if is_averaged(average.dtype):
        weights = widen_keeping_rounding(weights).astype(average.dtype)
    return weights if pace is None else lax.select(pace.rate, weights, average), residual


def _copy_finite(
    average: jax.Array, residual: None, weights: jax.Array, pace: Pace | None, *_: Any, **__: Any
) -> Stored:
    copied = _copy(average, residual, weights, pace)[0]
    if is_averaged(average.dtype):
        copied = lax.select(jnp.isfinite(copied), copied, average)
    return copied, residual
