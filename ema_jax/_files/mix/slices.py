"""Slices: rectangular parts of an array, and how to cut one into smaller ones."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Slice: TypeAlias = tuple[range, ...]  # A range on each axis.


def whole(shape: Shape) -> Slice:
    return tuple(map(range, shape))


def shape_of(part: Slice) -> Shape:
    return tuple(map(len, part))


def size_of(part: Slice) -> int:
    return math.prod(map(len, part))


def index_of(part: Slice, within: Slice | None = None) -> tuple[Any, ...]:
    """The index that picks `part` from the array, or from the array's slice `within`."""
    origin = [axis.start for axis in within] if within else [0] * len(part)
    pairs = zip(part, origin, strict=True)
    return *(slice(axis.start - start, axis.stop - start) for axis, start in pairs), ...


def intersection(first: Slice, second: Slice) -> Slice:
    """What lies in both, which may be empty."""
    pairs = zip(first, second, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def enclosing(parts: Sequence[Slice]) -> Slice:
    """The smallest slice that holds them all."""
    return tuple(
        range(min(axis.start for axis in axes), max(axis.stop for axis in axes))
        for axes in zip(*parts, strict=True)
    )


def fitted(shape: Shape, size: int, unit: Shape | None = None) -> Shape:
    """A tile of `unit`s, with up to `size` elements if one unit fits. Last axes fill first."""
    tile = list(unit or [1] * len(shape))
    for axis in reversed(range(len(shape))):
        repeats = max(size // math.prod(tile), 1)
        tile[axis] = max(min(tile[axis] * repeats, shape[axis]), 1)
    return tuple(tile)


def tiles(part: Slice, tile: Shape) -> Iterator[Slice]:
    """Cuts `part` along the grid that `tile` lays over the whole array."""

    def cuts(axis: range, step: int) -> list[range]:
        starts = range(axis.start - axis.start % step, axis.stop, step)
        return [range(max(start, axis.start), min(start + step, axis.stop)) for start in starts]

    return itertools.product(*map(cuts, part, tile))


def stretches(part: Slice, shape: Shape) -> tuple[list[int], int]:
    """Where `part` lies in the flattened array: each unbroken stretch's start, and their length."""
    if shape_of(part) == shape:
        return [0], math.prod(shape)
    last_cut = max(axis for axis, size in enumerate(shape) if len(part[axis]) != size)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    corners = itertools.product(*part[:last_cut], *(axis[:1] for axis in part[last_cut:]))
    starts = [sum(map(operator.mul, corner, strides)) for corner in corners]
    return starts, size_of(part[last_cut:])
