"""Flax's msgpack files, as trees of unread leaves. Flax's own reader loads a whole file."""

import contextlib
import math
from typing import Any

import jax.numpy as jnp
import msgpack
import numpy as np

from ema_jax._base import PyTree
from ema_jax._storage._boxes import Box, Shape
from ema_jax._storage._location import Location
from ema_jax._storage._packed import Packed, open_file
from ema_jax._storage._source import Leaf

_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}  # The bytes that hold the length.
_FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}  # The length.
_ARRAY_CODES = b"\1", b"\3"  # Flax's, for an array and for a NumPy scalar.


class _Number(Leaf):
    def __init__(self, value: bool | int | float) -> None:
        self.value = np.asarray(value)

    @property
    def shape(self) -> Shape:
        return ()

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    def read(self, box: Box | None = None) -> np.ndarray:
        return self.value.copy()


def is_msgpack(path: Location) -> bool:
    """Whether the file starts with a map that has a text key. A pickle starts as an empty one."""
    with open_file(path)[0] as file:
        head = file.read(256)
    if head[4:9] == b"\0\0\0\0{":  # The length of a safetensors header can look like anything.
        return False
    with contextlib.suppress(ValueError, msgpack.UnpackException):
        reader = msgpack.Unpacker()
        reader.feed(head)
        return reader.read_map_header() > 0 and isinstance(reader.unpack(), str)
    return False


def msgpack_tree(path: Location) -> PyTree:
    """The saved dicts, with a `Leaf` in each array's place."""
    file, size = open_file(path)

    def parsed(method: str) -> Any:
        start, reader = file.tell(), msgpack.Unpacker(file, read_size=256)
        value = getattr(reader, method)()
        file.seek(start + reader.tell())
        return value

    def node() -> Any:
        start, (code,) = file.tell(), file.read(1)
        if code in _EXTENSIONS or code in _FIXED_EXTENSIONS:
            return array(
                _FIXED_EXTENSIONS.get(code) or int.from_bytes(file.read(_EXTENSIONS[code]))
            )
        file.seek(start)
        if code in _LISTS:
            return [node() for _ in range(parsed("read_array_header"))]
        if code in _MAPS:
            entries = {str(parsed("unpack")): node() for _ in range(parsed("read_map_header"))}
            return joined(entries) if "__msgpack_chunked_array__" in entries else entries
        value = parsed("unpack")
        return _Number(value) if isinstance(value, bool | int | float) else None

    def array(length: int) -> Leaf:
        end = file.tell() + 1 + length
        if file.read(1) not in _ARRAY_CODES or parsed("read_array_header") != 3:
            raise ValueError("it holds an object that is not an array")
        shape, dtype = tuple(parsed("unpack")), jnp.dtype(parsed("unpack"))
        length = math.prod(shape) * dtype.itemsize
        if not file.tell() < end - length <= file.tell() + 5 or dtype.hasobject:
            raise ValueError("an array's size does not match its shape")
        file.seek(end)
        return Packed(path, [(end - length, length)], shape, dtype)

    def joined(entries: dict[str, Any]) -> Leaf:
        """Flax cuts an array of over 1 GiB into flat ones."""
        shape, parts = tuple(int(n.read()) for n in entries["shape"].values()), entries["chunks"]
        return Packed(path, [part.spans[0] for part in parts.values()], shape, parts["0"].dtype)

    try:
        with file:
            tree = node()
            if file.tell() != size:
                raise ValueError(f"it has {size:,} bytes, and should have {file.tell():,}")
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        msgpack.UnpackException,
    ) as error:
        raise ValueError(
            f"{path} is not a whole msgpack file of Flax's ({error}). Restore it from a copy."
        ) from None
    return tree
