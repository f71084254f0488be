"""Arrays that lie in a file as raw bytes, as in safetensors and msgpack."""

import math
import os
from typing import Any

import numpy as np

from ema_jax._storage._boxes import Box, Shape, runs, shape_of, whole
from ema_jax._storage._location import Location, is_remote
from ema_jax._storage._source import Leaf


class Packed(Leaf):
    """`spans` are the `(offset, length)` of its bytes: one, unless msgpack had to cut it."""

    def __init__(
        self, file: Location, spans: list[tuple[int, int]], shape: Shape, dtype: np.dtype
    ) -> None:
        if (
            min(shape, default=0) < 0
            or sum(n for _, n in spans) != math.prod(shape) * dtype.itemsize
        ):
            raise ValueError("an array's size does not match its shape")
        self.file, self.spans, self._shape, self._dtype = file, spans, shape, dtype
        self._is_remote = is_remote(file)

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    def read(self, box: Box | None = None) -> np.ndarray:
        # No memory map: its pages would count as the process's own, and a bucket has none.
        box = whole(self.shape) if box is None else box
        array, (starts, length) = np.empty(shape_of(box), self.dtype), runs(box, self.shape)
        rows = array.reshape(len(starts), length).view(np.uint8)
        # Unbuffered, since each further system call makes the threads queue for the GIL.
        with self.file.open("rb") if self._is_remote else open(self.file, "rb", 0) as file:
            for start, row in zip(starts, rows, strict=True):
                self._fill(file, start * self.dtype.itemsize, row)
        return array

    def _fill(self, file: Any, skip: int, row: np.ndarray) -> None:
        for offset, length in self.spans:
            part = rest = row[: max(length - skip, 0)]
            file.seek(offset + min(skip, length))
            while rest.size:
                if not (count := file.readinto(rest.data)):
                    raise ValueError(f"{self.file} was cut short while it was read. Try again.")
                rest = rest[count:]
            row, skip = row[part.size :], max(skip - length, 0)


def open_file(path: Location) -> tuple[Any, int]:
    """A file open for reading, and its size."""
    try:
        file: Any = path.open("rb")
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no file {path}.") from None
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return file, size
