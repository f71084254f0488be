"""Fresh BatchNorm statistics for averaged weights.

A layer reports `momentum * old + (1 - momentum) * batch's`. From an enormous `old` that is its
momentum, and from an `old` of zero its batch's statistic, so no layer needs reconfiguring.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from ema_jax._base import (
    Path,
    PyTree,
    by_path,
    fresh_copy,
    map_leaves,
    name_of,
    placed_like,
    storage_dtype,
    to_numpy,
)

_ENORMOUS = 2.0**100


def recompute_batch_stats(
    apply: Callable[[PyTree, Any], PyTree], variables: PyTree, batches: Iterable[Any]
) -> PyTree:
    """`variables` with fresh BatchNorm statistics, from one pass, whatever each layer's momentum.

    Batches count by their size, and the spread between them is kept, so a first layer gets the
    mean and variance of all rows. A layer that `apply` does not update keeps its statistics.

    Args:
        apply: `apply(variables, batch)` runs in training mode and returns the mutated
            collections. Jit it for speed. The first batch is run two more times, as a probe.
        variables: All that `apply` needs, such as `state.ema_variables`.
        batches: The data, read once. Each is a tree of arrays that share a leading axis.
    """
    batches = (batch for batch in batches if _size(batch))
    first = next(batches, None)
    if first is None:
        raise ValueError("`batches` is empty. Pass at least one; an iterator may be used up.")
    old = by_path(variables)
    layers = [path[:-1] for path in old if path[-1:] == ("var",) and (*path[:-1], "mean") in old]

    def run(start: PyTree, batch: Any) -> dict[Path, np.ndarray]:
        new = by_path(apply(start, batch))
        return {
            layer: np.array([to_numpy(new[*layer, key]) for key in ("mean", "var")], np.float64)
            for layer in layers
            if (*layer, "mean") in new and (*layer, "var") in new
        }

    # A frozen layer would normalise with the probe, so find those first and probe without them.
    probe = run(_filled(variables, layers, _ENORMOUS), first)
    layers = [layer for layer, statistics in probe.items() if (statistics != _ENORMOUS).any()]
    if not layers:
        raise ValueError(
            "`apply` updated no BatchNorm statistics. It must run in training mode: in NNX, call "
            "model.train() first. In linen it returns the mutated collections alone: "
            "model.apply(v, x, train=True, mutable=['batch_stats'])[1]."
        )
    probe = run(_filled(variables, layers, _ENORMOUS), first)
    # The shortest decimal is the momentum as it was written, before float32 rounded it.
    gain = {layer: 1 - float(str(np.float32(probe[layer].flat[0] / _ENORMOUS))) for layer in layers}

    zeros, seen = _filled(variables, layers, 0.0), 0
    totals: dict[Path, Any] = dict.fromkeys(layers, (0.0, 0.0))
    for index, batch in enumerate(itertools.chain([first], batches)):
        size = _size(batch)
        seen += size
        for layer, statistics in run(zeros, batch).items():
            if not np.isfinite(statistics / gain[layer]).all():
                raise ValueError(
                    f"Batch {index} gives the layer {name_of(layer)!r} non-finite statistics. "
                    "Check the data and the weights."
                )
            totals[layer] = _pooled(totals[layer], statistics / gain[layer], size / seen)

    def fresh(path: Path, leaf: Any) -> Any:
        if not _is_statistic(path, totals):
            return leaf
        return placed_like(totals[path[:-1]][path[-1] == "var"], leaf)

    return map_leaves(fresh, variables)


def _pooled(old: Any, new: Any, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of two groups together, of which `new` is `share`."""
    gap = new[0] - old[0]
    return old[0] + share * gap, old[1] + share * (new[1] - old[1] + (1 - share) * gap**2)


def _is_statistic(path: Path, layers: Iterable[Path]) -> bool:
    return path[-1:] in (("mean",), ("var",)) and path[:-1] in layers


def _filled(variables: PyTree, layers: list[Path], value: float) -> PyTree:
    def fill(path: Path, leaf: Any) -> Any:
        if not _is_statistic(path, layers):
            return leaf
        wide = fresh_copy(leaf, storage_dtype(jax.dtypes.result_type(leaf)))
        return placed_like(np.full(wide.shape, value), wide)

    return map_leaves(fill, variables)


def _size(batch: Any) -> int:
    """The elements of the largest array, so that larger images and longer sequences count more."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf)]
    if len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            f"A batch must be arrays that share a leading axis, but has the shapes {shapes}. "
            "Let `apply` close over anything else."
        )
    return max(int(np.prod(shape)) for shape in shapes)
