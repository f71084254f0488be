"""A source: a stored model, whose leaves are listed at once and read on demand."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from ema_jax._base import Path, PyTree, name_of
from ema_jax._storage._boxes import Box, Shape
from ema_jax._storage._location import Location


class Leaf:
    """A stored array."""

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    @property
    def chunk(self) -> Shape | None:
        """The shape of the blocks that can only be read whole, if it has such."""
        return None

    def read(self, box: Box | None = None) -> np.ndarray:
        """A new array, of one part or of all."""
        raise NotImplementedError

    def cached(self) -> "Leaf":
        """The same leaf, keeping each chunk that it reads for as long as it lives."""
        return self


@dataclasses.dataclass(frozen=True)
class Source:
    path: Location
    leaves: Mapping[Path, Leaf]
    holes: Collection[Path] = ()  # What a mask left out.
    is_trained_part: bool = False  # Whether it holds only what an optimizer saw.
    tree: PyTree = None  # The leaves as a checkpoint nests them, with its lists and boxes.
    shards: Mapping[Location, list[Path]] = dataclasses.field(default_factory=dict)
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)


def nested(leaves: Mapping[Path, Any]) -> PyTree:
    """Dicts within dicts."""
    if leaves.keys() in ({()}, {("",)}):
        return next(iter(leaves.values()))
    for path in leaves:
        if any(path[:n] in leaves for n in range(len(path))):
            raise ValueError(
                f"The key {name_of(path)!r} lies under another key that is an array, so they "
                "cannot be nested. Load them with `like=`."
            )
    return traverse_util.unflatten_dict(dict(leaves))
