"""The one weighted sum of stored models. It alone has the rules for odd values and dtypes."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ema_jax._base import Path, is_averaged, name_of
from ema_jax._storage._source import Box, Source

_VARIANCE = re.compile(r"(^|[/_.])var(iance)?($|[/_.])")
_BLOCK = 1 << 15  # Elements at a time, so that the temporaries stay in the cache.


class Mix:
    """`sum(row[i] * sources[i])` for each row of coefficients, from one reading of the sources.

    Each row sums to 1. Leaves that are not averaged come from the last source, and any other
    source whose coefficients are all 0 stays unread. `dtype` maps a stored dtype to the result's.
    """

    def __init__(
        self, sources: Sequence[Source], rows: Any = ((1,),), dtype: Callable[[Any], Any] = np.dtype
    ) -> None:
        self.last, self.rows, self._dtype = sources[-1], np.array(rows, np.float64), dtype
        self._used = [
            each
            for each, used in zip(sources, np.atleast_1d(self.rows.any(0)), strict=True)
            if used
        ]

    def read(self, path: Path, box: Box = ()) -> list[np.ndarray]:
        """Each row's result, for part of one leaf."""
        leaf = self.last.leaves[path]
        dtype = self._dtype(leaf.dtype)
        if not is_averaged(dtype) or (self._used == [self.last] and dtype == leaf.dtype):
            return [leaf.read(box)] * len(self.rows)
        with np.errstate(invalid="ignore", over="ignore"):
            return self._summed(path, box, dtype)

    def _summed(self, path: Path, box: Box, dtype: np.dtype) -> list[np.ndarray]:
        first = self._used[0].leaves[path].read(box)
        shape, first = first.shape, first.reshape(-1)
        totals = np.zeros((len(self.rows), first.size), complex if dtype.kind == "c" else float)
        shared = np.ones(first.size, bool)
        # Negative coefficients can push a variance below zero. The lowest one seen then stands in.
        lowest = (
            first.astype(float) if _VARIANCE.search(name_of(path)) and dtype.kind != "c" else None
        )
        columns = self.rows.T[self.rows.any(0)]
        for index, (source, column) in enumerate(zip(self._used, columns, strict=True)):
            values = source.leaves[path].read(box).reshape(-1) if index else first
            shared &= _same_bits(values, first)
            lowest = None if lowest is None else np.minimum(lowest, values.astype(float))
            for start in range(0, first.size, _BLOCK):
                block = values[start : start + _BLOCK].astype(totals.dtype)
                for row in np.flatnonzero(column):
                    totals[row, start : start + _BLOCK] += column[row] * block
        if lowest is not None:
            totals = np.where((totals < 0) & (lowest >= 0), lowest, totals)
        results = [total.astype(dtype) for total in totals]
        for result in results:
            np.copyto(result, first.astype(dtype), where=shared)
            if (odd := ~np.isfinite(result) & ~shared).any():
                self._refuse(path, box, odd)
        return [result.reshape(shape) for result in results]

    def _refuse(self, path: Path, box: Box, odd: np.ndarray) -> None:
        """Names the source that made the `odd` elements of a result NaN or infinite."""
        parts = (each.leaves[path].read(box).reshape(-1)[odd] for each in self._used)
        worst = self._used[np.argmin([np.isfinite(part).sum() for part in parts])]
        raise ValueError(
            f"{name_of(path)!r} has NaN or infinite values in {worst.path} that another input "
            "lacks, as after a diverged run. Leave that one out."
        )


def _same_bits(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    if values.itemsize > 8:
        return values == others
    return values.view(f"u{values.itemsize}") == others.view(f"u{values.itemsize}")
