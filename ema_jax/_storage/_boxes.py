"""Boxes: parts of an array, and how to cut one into smaller ones."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[range, ...]  # A range on each axis.


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def index_of(box: Box, within: Box | None = None) -> tuple[Any, ...]:
    """What picks `box` from the array, or from the part of it that is `within`."""
    starts = [axis.start for axis in within] if within else [0] * len(box)
    return *(slice(x.start - n, x.stop - n) for x, n in zip(box, starts, strict=True)), ...


def fitted(shape: Shape, size: int, unit: Shape | None = None) -> Shape:
    """A tile of `unit`s, with up to `size` elements if one unit fits. Last axes fill first."""
    tile = list(unit or [1] * len(shape))
    for axis in reversed(range(len(shape))):
        tile[axis] = max(min(tile[axis] * max(size // math.prod(tile), 1), shape[axis]), 1)
    return tuple(tile)


def tiles(box: Box, tile: Shape, *, aligned: bool = False) -> Iterator[Box]:
    """Cuts `box` from its own corner or, if `aligned`, along the grid of the whole array."""

    def cuts(axis: range, step: int) -> list[range]:
        starts = range(axis.start - (axis.start % step if aligned else 0), axis.stop, step)
        return [range(max(start, axis.start), min(start + step, axis.stop)) for start in starts]

    return itertools.product(*map(cuts, box, tile))


def runs(box: Box, shape: Shape) -> tuple[list[int], int]:
    """Where `box` lies in the flattened array: the start of each unbroken run, and their length."""
    partial = [axis for axis, size in enumerate(shape) if len(box[axis]) != size]
    last = partial[-1] if partial else 0
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    corners = itertools.product(*box[:last], *(axis[:1] for axis in box[last:]))
    starts = [sum(map(operator.mul, corner, strides)) for corner in corners]
    return starts, math.prod(shape_of(box)[last:])
