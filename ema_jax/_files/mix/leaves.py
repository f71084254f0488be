"""Stored arrays, which are listed at once and read on demand."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ema_jax._files.dtypes import DType, decoded, dtype_of
from ema_jax._files.mix.slices import Shape, Slice, fitted, index_of, tiles, whole

_COMPARED_AT_ONCE = 1 << 22  # Elements.


@dataclasses.dataclass(slots=True, eq=False)  # A hundred inputs may have millions of leaves.
class ArrayType:
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Leaf(ArrayType):
    """A stored array. A subclass defines `read_many`."""

    __slots__ = ()

    chunk: Any = None  # The shape of the blocks that can only be decoded whole, if it has such.

    def read(self, part: Slice | None = None) -> np.ndarray:
        """A new array, of one slice or of all."""
        (values,) = self.read_many([(self, whole(self.shape) if part is None else part)])
        return values.view(self.dtype.numpy)

    def sample(self, count: int) -> np.ndarray:
        """Up to `count` of a floating leaf's first values, flat and in double precision."""
        corner = tuple(map(min, fitted(self.shape, count), self.shape))
        (values,) = self.read_many([(self, whole(corner))])
        return decoded(values.ravel()).astype(complex if self.dtype.kind == "c" else float)

    @classmethod
    def read_many(cls, requests: Sequence[tuple[Any, Slice]]) -> list[np.ndarray]:
        """Reads slices of leaves of this class, all at once, as arrays of their `carrier` types."""
        raise NotImplementedError


def read_together(requests: Sequence[tuple[Leaf, Slice]]) -> list[np.ndarray]:
    """`read_many`, for leaves of any classes."""
    by_class: dict[type[Leaf], list[int]] = {}
    for index, (leaf, _) in enumerate(requests):
        by_class.setdefault(type(leaf), []).append(index)
    arrays: dict[int, np.ndarray] = {}
    for kind, indexes in by_class.items():
        arrays.update(zip(indexes, kind.read_many([requests[i] for i in indexes]), strict=True))
    return [arrays[index] for index in range(len(requests))]


@dataclasses.dataclass(slots=True, eq=False)
class Indexed(Leaf):
    """An array whose slices gain nothing from being read together."""

    read_slice: Callable[[Slice], np.ndarray]  # Gives a new array, in this machine's byte order.
    chunk: Any = None

    @classmethod
    def read_many(cls, requests: Sequence[tuple[Any, Slice]]) -> list[np.ndarray]:
        return [leaf.read_slice(part).view(leaf.dtype.carrier) for leaf, part in requests]


def leaf_of(values: Any) -> Leaf:
    """An array or a number that is in memory."""
    array = np.asarray(values)
    dtype = dtype_of(array.dtype)
    return Indexed(array.shape, dtype, lambda part: array[index_of(part)].astype(dtype.numpy))


class Missing(Leaf):
    """An array that was deleted, as moments are to save room. It is an error only if it is used."""

    def __init__(self, error: Exception) -> None:
        super().__init__((), DType("missing", 0, "V"))
        self.error = error

    @classmethod
    def read_many(cls, requests: Sequence[tuple[Any, Slice]]) -> list[np.ndarray]:
        raise requests[0][0].error


class Bundle(Leaf):
    """Small leaves of one source, flattened and laid end to end. It is only read whole."""

    def __init__(self, leaves: list[Leaf]) -> None:
        super().__init__((sum(leaf.size for leaf in leaves),), leaves[0].dtype)
        self.leaves = leaves

    @classmethod
    def read_many(cls, requests: Sequence[tuple["Bundle", Slice]]) -> list[np.ndarray]:
        members = [(leaf, whole(leaf.shape)) for bundle, _ in requests for leaf in bundle.leaves]
        arrays = iter(read_together(members))
        return [
            np.concatenate([next(arrays).ravel() for _ in bundle.leaves]) for bundle, _ in requests
        ]


def are_equal(first: Leaf | None, second: Leaf) -> bool:
    """Whether two leaves hold the same bits."""
    if first is None or (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    for part in tiles(whole(first.shape), fitted(first.shape, _COMPARED_AT_ONCE, first.chunk)):
        one, other = read_together([(first, part), (second, part)])
        if one.tobytes() != other.tobytes():
            return False
    return True
