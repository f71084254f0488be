"""The types of stored arrays.

NumPy gets bfloat16 and fp8 from `ml_dtypes`, which takes most of a second to import. So a type is
known here by its name, and bfloat16 values travel as their bits, in uint16.
"""

import dataclasses
import functools
import importlib
import re
from typing import Any

import numpy as np

_KINDS = {"bfloat": "f", "float": "f", "complex": "c", "int": "i", "uint": "u", "bool": "b"}
_ONE_BYTE = re.compile(r"float[468]_\w+|u?int[124]")


@dataclasses.dataclass(frozen=True)
class DType:
    name: str
    itemsize: int
    kind: str  # NumPy's letter, but "f" for every real float. "V" is bytes that we cannot decode.

    def __str__(self) -> str:
        return self.name

    @property
    def is_floating(self) -> bool:
        """Whether it is real or complex. Only such leaves can be averaged."""
        return self.kind in "fc"

    @property
    def is_numpys_own(self) -> bool:
        return not (self.name == "bfloat16" or self.kind == "V" or _ONE_BYTE.fullmatch(self.name))

    @functools.cached_property
    def numpy(self) -> np.dtype:
        if self.kind == "V":
            return np.dtype(np.uint8)
        if not self.is_numpys_own:
            importlib.import_module("ml_dtypes")  # It registers its names with NumPy.
        return np.dtype(self.name)

    @functools.cached_property
    def carrier(self) -> np.dtype:
        """The type of the arrays in which such values are read, summed and written."""
        return np.dtype(np.uint16) if self.name == "bfloat16" else self.numpy


@functools.cache
def dtype_named(name: str) -> DType:
    """Raises TypeError for a name that is no type's."""
    if name == "bfloat16":
        itemsize = 2
    elif _ONE_BYTE.fullmatch(name):
        itemsize = 1
    else:
        itemsize = np.dtype(name).itemsize
    kind = next((kind for start, kind in _KINDS.items() if name.startswith(start)), None)
    if kind is None:
        raise TypeError(f"{name} is no type of numbers")
    return DType(name, itemsize, kind)


def dtype_of(dtype: Any) -> DType:
    """The type that stands for one of NumPy's."""
    return dtype_named(np.dtype(dtype).name)


BFLOAT16 = dtype_named("bfloat16")
FLOAT32 = dtype_named("float32")


def at_least_float32(dtype: DType) -> DType:
    """The type that a running average of such values is kept in."""
    return FLOAT32 if dtype.kind == "f" and dtype.itemsize < 4 else dtype


def decoded(values: np.ndarray) -> np.ndarray:
    """Floating values in their carrier, as numbers that NumPy can compute with."""
    if values.dtype == np.uint16:  # A bfloat16 is the top half of a float32.
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values


def encoded(values: np.ndarray, dtype: DType) -> np.ndarray:
    """Rounds numbers to a floating type, in its carrier."""
    return values.astype(dtype.numpy, copy=False).view(dtype.carrier)
