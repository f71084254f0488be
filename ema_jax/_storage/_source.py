"""A source: a stored model, whose leaves are listed at once and read on demand."""

import dataclasses
import pathlib
from collections.abc import Collection, Mapping
from typing import Protocol, TypeAlias

import numpy as np

from ema_jax._base import Path

Box: TypeAlias = tuple[slice, ...]  # Part of a leaf: a range on each axis. () is all of it.


class Leaf(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def read(self, box: Box = ()) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Source:
    path: pathlib.Path
    leaves: Mapping[Path, Leaf]
    holes: Collection[Path] = ()  # What a mask left out.
