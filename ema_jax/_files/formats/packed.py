"""Arrays that lie in a file as raw bytes: reading slices of them, and writing such a file."""

import functools
import itertools
import math
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from ema_jax._files.dtypes import DType
from ema_jax._files.formats.base import Result
from ema_jax._files.mix.leaves import Indexed, Leaf
from ema_jax._files.mix.slices import Shape, Slice, shape_of, stretches
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.drafts import Draft
from ema_jax._files.storage.files import File, Span
from ema_jax._paths import Path

# Two ranges share a read if the bytes between them cost less than a second read would.
_LOCAL_GAP = 1 << 12
_BUCKET_GAP = 1 << 18
_LONGEST_SHARED_READ = 1 << 21
_PIECES_BETWEEN_FLUSHES = 32


class _Range(NamedTuple):
    """Bytes to read, and where they go."""

    file: File
    offset: int
    target: memoryview

    @property
    def end(self) -> int:
        return self.offset + self.target.nbytes


@functools.lru_cache(1 << 12)
def _shared(shape: Shape) -> Shape:
    """One tuple for all the leaves of a shape, which saves memory over many inputs."""
    return shape


class Packed(Leaf):
    """An array in C order and in this machine's byte order."""

    __slots__ = ("file", "offset")

    def __init__(self, span: Span, shape: Shape, dtype: DType) -> None:
        if min(shape, default=0) < 0 or span.size != math.prod(shape) * dtype.itemsize:
            raise ValueError("an array's size does not match its shape")
        super().__init__(_shared(shape), dtype)
        self.file = span.file
        self.offset = span.offset

    @classmethod
    def read_many(cls, requests: Sequence[tuple[Any, Slice]]) -> list[np.ndarray]:
        arrays = []
        ranges = []
        for leaf, part in requests:
            array = np.empty(shape_of(part), leaf.dtype.carrier)
            arrays.append(array)
            if array.size:
                starts, length = stretches(part, leaf.shape)
                rows = array.reshape(len(starts), length).view(np.uint8)
                for start, row in zip(starts, rows, strict=True):
                    ranges += leaf.ranges(start * leaf.dtype.itemsize, row.data)
        overlap = any(leaf.file.is_remote for leaf, _ in requests)
        each_of(_read_neighbours, _neighbours(ranges), overlap=overlap)
        return arrays

    def ranges(self, skip: int, target: memoryview) -> list[_Range]:
        """Where the array's bytes lie, from `skip` on."""
        return [_Range(self.file, self.offset + skip, target)]


class Joined(Packed):
    """An array that is stored as several flat ones."""

    __slots__ = ("segments",)

    def __init__(self, segments: Sequence[Packed], shape: Shape) -> None:
        first = segments[0]
        size = sum(each.nbytes for each in segments)
        super().__init__(Span(first.file, first.offset, size), shape, first.dtype)
        self.segments = segments

    def ranges(self, skip: int, target: memoryview) -> list[_Range]:
        found = []
        for segment in self.segments:
            within = target[: max(segment.nbytes - skip, 0)]
            if within.nbytes:
                found += segment.ranges(skip, within)
            target = target[within.nbytes :]
            skip = max(skip - segment.nbytes, 0)
        return found


def packed_leaf(
    span: Span, shape: Shape, dtype: DType, *, is_fortran: bool = False, is_swapped: bool = False
) -> Leaf:
    """An array that may be in Fortran order, or in the other byte order."""
    packed = Packed(span, shape[::-1] if is_fortran else shape, dtype)

    def rearranged(part: Slice) -> np.ndarray:
        values = packed.read(part[::-1] if is_fortran else part)
        if is_swapped:
            values = values.byteswap()
        return values.T.copy() if is_fortran else values

    return Indexed(shape, dtype, rearranged) if is_fortran or is_swapped else packed


def _neighbours(ranges: list[_Range]) -> list[list[_Range]]:
    """Groups the ranges that can share a read."""
    groups: list[list[_Range]] = []
    for each in sorted(ranges, key=lambda each: (id(each.file), each.offset)):
        gap = _BUCKET_GAP if each.file.is_remote else _LOCAL_GAP
        if (
            groups
            and each.file is groups[-1][0].file
            and each.offset - groups[-1][-1].end <= gap
            and each.end - groups[-1][0].offset <= _LONGEST_SHARED_READ
        ):
            groups[-1].append(each)
        else:
            groups.append([each])
    return groups


def _read_neighbours(group: list[_Range]) -> None:
    file, start, target = group[0]
    if len(group) == 1:
        return file.read_into(start, target)
    everything = memoryview(bytearray(max(each.end for each in group) - start))
    file.read_into(start, everything)
    for each in group:
        each.target[:] = everything[each.offset - start : each.end - start]


class Values(NamedTuple):
    """The place in a file for some of a leaf's values, counted in the flattened array."""

    path: Path
    start: int
    stop: int


Segment: TypeAlias = bytes | Span | Values


def all_values(path: Path, result: Result) -> Values:
    return Values(path, 0, result.types[path].size)


def bytes_of(segment: Segment, result: Result) -> int:
    if isinstance(segment, Values):
        return (segment.stop - segment.start) * result.types[segment.path].dtype.itemsize
    return segment.size if isinstance(segment, Span) else len(segment)


def write_packed(draft: Draft, segments: Sequence[Segment], result: Result) -> None:
    """Writes a file of these segments, in one of the processes."""
    if draft.share.takes(sum(bytes_of(segment, result) for segment in segments)):
        with draft.open() as output:
            write_segments(output, segments, result)


def write_segments(output: BinaryIO, segments: Iterable[Segment], result: Result) -> None:
    """Writes the headers in order, and then the values, as their sums are ready."""
    places: dict[Path, list[tuple[Values, int]]] = {}
    for segment in segments:
        if isinstance(segment, Values):
            places.setdefault(segment.path, []).append((segment, output.tell()))
            output.seek(bytes_of(segment, result), os.SEEK_CUR)
        elif isinstance(segment, Span):
            output.writelines(segment.blocks())
        else:
            output.write(segment)

    lock = threading.Lock()
    pieces = itertools.count(1)

    def write(path: Path, part: Slice, array: np.ndarray) -> None:
        starts, length = stretches(part, result.types[path].shape)
        rows = np.ascontiguousarray(array).reshape(len(starts), length)
        for start, row in zip(starts, rows, strict=True):
            for place, offset in places[path]:
                values = row[max(place.start - start, 0) : max(place.stop - start, 0)]
                with lock:
                    output.seek(offset + max(start - place.start, 0) * array.itemsize)
                    output.write(values.view(np.uint8).data)
        if array.nbytes > _LOCAL_GAP and next(pieces) % _PIECES_BETWEEN_FLUSHES == 0:
            _start_writing_to_disk(output)

    result.send(places, write)


def _start_writing_to_disk(output: BinaryIO) -> None:
    """So that the disk works during the sums. An `fsync` would upload a mounted bucket's file."""
    if hasattr(os, "posix_fadvise"):  # Linux starts to write the pages that it is told to drop.
        os.posix_fadvise(output.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
