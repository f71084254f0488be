"""Updating a compensated average in place, though each new value needs both old ones."""

from typing import Any

import jax
from jax import lax

from ema_jax._devices.branching import run_in_turn
from ema_jax._devices.leaf import Blend, Leaf, Pace, Stored
from ema_jax._devices.placement import is_on_host

_LARGE = 2**15  # The elements from which a leaf is worth a loop of its own on a CPU.


def blend_compensated(blend: Blend, leaves: list[Leaf], pace: Pace) -> dict[int, Stored]:
    """`blend` for each large leaf that has a residual on the device, by the leaf's index."""
    large = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if leaf.residual is not None
        and leaf.average.size >= _LARGE
        and not is_on_host(leaf.average)
    }
    if not large:
        return {}
    stored = [leaf.stored for leaf in large.values()]
    weights = [leaf.weights for leaf in large.values()]

    def blend_leaf(leaf: Stored, inputs: Any) -> Stored:
        return blend(*leaf, *inputs, None)

    def blend_all(targets: list[jax.Array]) -> list[Stored]:
        pairs = zip(stored, targets, strict=True)
        return [blend_leaf(leaf, (target, pace)) for leaf, target in pairs]

    def on_cpu() -> list[Stored]:
        # XLA makes a loop for each result, with a scratch buffer between the two. Taking the
        # leaves in turn lets them share one buffer, which can stay in the cache.
        return run_in_turn(
            pace.rate != 0, blend_leaf, stored, [(target, pace) for target in weights]
        )

    def on_tpu() -> list[Stored]:
        # XLA would fuse this into the optimizer's kernel, which has room for one more result, not
        # two. The barrier keeps both out of it.
        return blend_all([lax.optimization_barrier(target) for target in weights])

    results = lax.platform_dependent(cpu=on_cpu, tpu=on_tpu, default=lambda: blend_all(weights))
    return dict(zip(large, results, strict=True))
