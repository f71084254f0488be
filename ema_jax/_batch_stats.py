"""Fresh BatchNorm statistics for averaged weights.

A layer reports `momentum * old + (1 - momentum) * batch's`. From an enormous `old` that is its
momentum, and from an `old` of zero its batch's statistic, so no layer needs reconfiguring.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from ema_jax._devices.placement import fresh_copy, placed_like, to_numpy
from ema_jax._dtypes import storage_dtype
from ema_jax._paths import Path, PyTree, name_of
from ema_jax._trees import by_path, map_leaves

_ENORMOUS = 2.0**100

_Apply: TypeAlias = Callable[[PyTree, Any], PyTree]


class _Statistics(NamedTuple):
    """One layer's statistics, in float64."""

    mean: np.ndarray
    var: np.ndarray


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
    batches = (batch for batch in batches if _batch_size(batch))
    first = next(batches, None)
    if first is None:
        raise ValueError("`batches` is empty. Pass at least one; an iterator may be used up.")
    layers = _updated_layers(apply, variables, first)
    momentum = _momentum_by_layer(apply, variables, layers, first)

    zeros = _fill_statistics(variables, layers, 0.0)
    totals = dict.fromkeys(layers, _Statistics(np.zeros(()), np.zeros(())))
    seen = 0
    for index, batch in enumerate(itertools.chain([first], batches)):
        size = _batch_size(batch)
        seen += size
        for layer, reported in _read_statistics(apply, zeros, batch, layers).items():
            statistics = _Statistics(*(each / (1 - momentum[layer]) for each in reported))
            if not np.isfinite(statistics).all():
                raise ValueError(
                    f"Batch {index} gives the layer {name_of(layer)!r} non-finite statistics. "
                    "Check the data and the weights."
                )
            totals[layer] = _pool(totals[layer], statistics, size / seen)

    def fresh(path: Path, leaf: Any) -> Any:
        if not _is_statistic(path, totals):
            return leaf
        layer, name = path[:-1], path[-1]
        return placed_like(getattr(totals[layer], name), leaf)

    return map_leaves(fresh, variables)


def _updated_layers(apply: _Apply, variables: PyTree, batch: Any) -> list[Path]:
    """The layers with a `mean` and a `var` that `apply` changes, and that so are not frozen."""
    paths = by_path(variables)
    layers = []
    for path in paths:
        if path[-1:] == ("var",) and (*path[:-1], "mean") in paths:
            layers.append(path[:-1])
    probe = _read_statistics(apply, _fill_statistics(variables, layers, _ENORMOUS), batch, layers)
    updated = [layer for layer in probe if np.not_equal(probe[layer], _ENORMOUS).any()]
    if not updated:
        raise ValueError(
            "`apply` updated no BatchNorm statistics. It must run in training mode: in NNX, call "
            "model.train() first. In linen it returns the mutated collections alone: "
            "model.apply(v, x, train=True, mutable=['batch_stats'])[1]."
        )
    return updated


def _momentum_by_layer(
    apply: _Apply, variables: PyTree, layers: list[Path], batch: Any
) -> dict[Path, float]:
    """The momentum of each layer that `apply` updates."""
    # Do not reuse the first probe: in it, frozen layers normalised with the enormous values.
    probe = _read_statistics(apply, _fill_statistics(variables, layers, _ENORMOUS), batch, layers)
    momentum = {}
    for layer in layers:
        rounded = np.float32(probe[layer].mean.flat[0] / _ENORMOUS)
        # The shortest decimal is the momentum as it was written, before float32 rounded it.
        momentum[layer] = float(str(rounded))
    return momentum


def _read_statistics(
    apply: _Apply, variables: PyTree, batch: Any, layers: list[Path]
) -> dict[Path, _Statistics]:
    """The statistics that `apply` returns for these layers."""
    mutated = by_path(apply(variables, batch))
    reported = {}
    for layer in layers:
        mean = mutated.get((*layer, "mean"))
        var = mutated.get((*layer, "var"))
        if mean is not None and var is not None:
            reported[layer] = _Statistics(to_numpy(mean).astype(float), to_numpy(var).astype(float))
    return reported


def _pool(old: _Statistics, new: _Statistics, share: float) -> _Statistics:
    """The mean and variance of two groups together, of which `new` is `share`."""
    gap = new.mean - old.mean
    mean = old.mean + share * gap
    var = old.var + share * (new.var - old.var + (1 - share) * gap**2)
    return _Statistics(mean, var)


def _is_statistic(path: Path, layers: Iterable[Path]) -> bool:
    return path[-1:] in (("mean",), ("var",)) and path[:-1] in layers


def _fill_statistics(variables: PyTree, layers: list[Path], value: float) -> PyTree:
    """`variables` with these layers' statistics set to `value`, in float32 or wider."""

    def fill(path: Path, leaf: Any) -> Any:
        if not _is_statistic(path, layers):
            return leaf
        wide = fresh_copy(leaf, storage_dtype(jax.dtypes.result_type(leaf)))
        return placed_like(np.full(wide.shape, value), wide)

    return map_leaves(fill, variables)


def _batch_size(batch: Any) -> int:
    """The elements of the largest array, so that larger images and longer sequences count more."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf)]
    if len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            f"A batch must be arrays that share a leading axis, but has the shapes {shapes}. "
            "Let `apply` close over anything else."
        )
    return max(int(np.prod(shape)) for shape in shapes)
