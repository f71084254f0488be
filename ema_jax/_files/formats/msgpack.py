"""Flax's msgpack files. Flax's own reader and writer hold a whole file in memory.

An array is an extension, which holds `[shape, dtype, bytes]`. See
https://github.com/google/flax/blob/main/flax/serialization.py and
https://github.com/msgpack/msgpack/blob/master/spec.md
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgpack

from ema_jax._files.dtypes import dtype_named
from ema_jax._files.formats.base import Format, Result, Stored
from ema_jax._files.formats.packed import (
    Joined,
    Packed,
    Segment,
    Values,
    all_values,
    bytes_of,
    write_packed,
)
from ema_jax._files.formats.safetensors import has_header
from ema_jax._files.mix.leaves import Leaf, leaf_of
from ema_jax._files.mix.slices import Shape
from ema_jax._files.storage.drafts import Draft
from ema_jax._files.storage.files import MAX_DEPTH, File, Span, parsing, too_deep
from ema_jax._files.storage.listing import Entry
from ema_jax._paths import Path, nested

_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_LISTS = {*range(0x90, 0xA0), 0xDC, 0xDD}
_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}  # The bytes that hold the length.
_FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}  # The length.
_LONG_EXTENSION = b"\xc9"
_LONG_BYTES = b"\xc6"
_ARRAY = b"\1"
_COMPLEX = b"\2"
_NUMPY_SCALAR = b"\3"
_PYTHON_NUMBER = b""
LARGEST_ARRAY = 1 << 30  # Bytes. Flax cuts a larger one into flat arrays.
_CHUNKED = "__msgpack_chunked_array__"
_PLACEHOLDER = "PLACEHOLDER://"  # Stands for an array that Orbax stored beside the file.


class _Place(NamedTuple):
    """Where a leaf lies in the file, with its headers."""

    start: int
    end: int
    kind: bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Opened(Stored):
    places: Mapping[Path, _Place]


class Msgpack(Format):
    name = "msgpack"
    suffixes = (".msgpack",)

    def recognises(self, entry: Entry) -> bool:
        """Whether it starts with a map that has a text key. A pickle starts as an empty map."""
        if not isinstance(entry, File) or has_header(entry):
            return False
        with contextlib.suppress(ValueError, msgpack.UnpackException):
            reader = msgpack.Unpacker()
            reader.feed(entry.head)
            return reader.read_map_header() > 0 and isinstance(reader.unpack(), str)
        return False

    def has_record(self, entry: File) -> bool:
        return False  # It has no place for one.

    def open(self, entry: File, *, is_part_of_orbax: bool = False) -> Stored:
        parser = _Parser(entry)
        problem = "not a whole msgpack file of Flax's"
        with parsing(entry.path, problem, msgpack.UnpackException, AttributeError):
            tree = parser.node(())
            if (end := parser.stream.tell()) != entry.size:
                raise ValueError(f"it has {entry.size:,} bytes, and should have {end:,}")
        if parser.has_placeholders and not is_part_of_orbax:
            raise ValueError(
                f"{entry.path} is part of an Orbax checkpoint. Name its folder or, if that has no "
                "_METADATA file, restore it with Orbax and save it again."
            )
        return _Opened(
            path=entry.path,
            format=self,
            leaves=parser.leaves,
            nesting=tree,
            files=[entry],
            places=parser.places,
        )

    def write(self, draft: Draft, result: Result, template: Any) -> None:
        if template is not None:
            return write_packed(draft, list(_edited(template, result)), result)
        tree = nested({path: path for path in result.types})
        if not isinstance(tree, dict):
            raise ValueError("A msgpack output holds a tree, not one array. Choose a larger item.")
        write_packed(draft, list(_node(tree, result)), result)


class _Parser:
    """Walks the file's headers, and skips over the arrays' bytes."""

    def __init__(self, file: File) -> None:
        self._file = file
        self.stream = file.whole.stream()
        self.leaves: dict[Path, Leaf] = {}
        self.places: dict[Path, _Place] = {}
        self.has_placeholders = False

    def node(self, path: Path) -> Any:
        if len(path) > MAX_DEPTH:
            raise too_deep(self._file.path)
        start = self.stream.tell()
        code = self.stream.read(1)
        if not code:
            raise ValueError("it ends too soon")
        if code[0] in _EXTENSIONS or code[0] in _FIXED_EXTENSIONS:
            length = _FIXED_EXTENSIONS.get(code[0])
            length = length or int.from_bytes(self.stream.read(_EXTENSIONS[code[0]]))
            kind = self.stream.read(1)
            return self._keep(path, self._array(kind, length), start, kind)
        self.stream.seek(start)
        if code[0] in _LISTS:
            return [self.node((*path, str(n))) for n in range(self._next("read_array_header"))]
        if code[0] in _MAPS:
            return self._map(path, start)
        value = self._next("unpack")
        if isinstance(value, bool | int | float):
            return self._keep(path, leaf_of(value), start, _PYTHON_NUMBER)
        self.has_placeholders |= isinstance(value, str) and value.startswith(_PLACEHOLDER)
        return None

    def _map(self, path: Path, start: int) -> Any:
        known = len(self.leaves)
        entries = {}
        for _ in range(self._next("read_map_header")):
            key = str(self._next("unpack"))
            entries[key] = self.node((*path, key))
        if _CHUNKED not in entries:
            return entries
        while len(self.leaves) > known:  # The pieces are no leaves of their own.
            del self.places[self.leaves.popitem()[0]]
        shape = tuple(int(size.read()) for size in entries["shape"].values())
        return self._keep(path, Joined(list(entries["chunks"].values()), shape), start, _ARRAY)

    def _array(self, kind: bytes, length: int) -> Leaf:
        end = self.stream.tell() + length
        if kind == _COMPLEX:
            return leaf_of(complex(*self._next("unpack")))
        if kind not in (_ARRAY, _NUMPY_SCALAR) or self._next("read_array_header") != 3:
            raise ValueError("it holds an object that is not an array")
        shape = self._next("unpack")
        dtype = dtype_named(self._next("unpack"))
        size = math.prod(shape) * dtype.itemsize
        header = end - size - self.stream.tell()  # That of the bytes.
        if not 0 < header <= 5:
            raise ValueError("an array's size does not match its shape")
        self.stream.seek(end)
        return Packed(Span(self._file, end - size, size), tuple(shape), dtype)

    def _keep(self, path: Path, leaf: Leaf, start: int, kind: bytes) -> Leaf:
        self.leaves[path] = leaf
        self.places[path] = _Place(start, self.stream.tell(), kind)
        return leaf

    def _next(self, method: str) -> Any:
        """The next header or small value. An Unpacker reads ahead, so each gets a new one."""
        start = self.stream.tell()
        reader = msgpack.Unpacker(self.stream, read_size=256)
        value = getattr(reader, method)()
        self.stream.seek(start + reader.tell())
        return value


def _edited(template: _Opened, result: Result) -> Iterator[Segment]:
    """The template's bytes, with each leaf replaced."""
    (file,) = template.files
    copied = 0
    for path, place in template.places.items():
        yield Span(file, copied, place.start - copied)
        yield from _leaf(path, place.kind, result)
        copied = place.end
    yield Span(file, copied, file.size - copied)


def _node(node: Any, result: Result) -> Iterator[Segment]:
    """A tree of dicts, in which each leaf is its own path."""
    if not isinstance(node, dict):
        yield from _leaf(node, _ARRAY, result)
        return
    yield msgpack.Packer().pack_map_header(len(node))
    for key, child in node.items():
        yield _packed(key)
        yield from _node(child, result)


def _leaf(path: Path, kind: bytes, result: Result) -> Iterator[Segment]:
    array_type = result.types[path]
    if kind == _PYTHON_NUMBER:
        yield _packed(result.read(path).item())
    elif kind == _COMPLEX:
        number = result.read(path).item()
        yield _packed(msgpack.ExtType(kind[0], _packed((number.real, number.imag))))
    elif array_type.nbytes <= LARGEST_ARRAY:
        yield from _extension(all_values(path, result), array_type.shape, kind, result)
    else:
        yield from _chunked(path, result)


def _chunked(path: Path, result: Result) -> Iterator[Segment]:
    array_type = result.types[path]
    step = max(LARGEST_ARRAY // array_type.dtype.itemsize, 1)
    starts = range(0, array_type.size, step)
    shape = {str(axis): size for axis, size in enumerate(array_type.shape)}
    yield msgpack.Packer().pack_map_header(3)
    yield from map(_packed, (_CHUNKED, True, "shape", shape, "chunks"))
    yield msgpack.Packer().pack_map_header(len(starts))
    for number, start in enumerate(starts):
        stop = min(start + step, array_type.size)
        yield _packed(str(number))
        yield from _extension(Values(path, start, stop), (stop - start,), _ARRAY, result)


def _extension(values: Values, shape: Shape, kind: bytes, result: Result) -> Iterator[Segment]:
    size = bytes_of(values, result)
    dtype = result.types[values.path].dtype
    header = msgpack.Packer().pack_array_header(3) + _packed(shape) + _packed(dtype.name)
    header += _LONG_BYTES + size.to_bytes(4)
    yield _LONG_EXTENSION + (len(header) + size).to_bytes(4) + kind + header
    yield values


def _packed(value: Any) -> bytes:
    return msgpack.Packer().pack(value)
