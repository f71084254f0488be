"""Searching an ordered list for its lowest loss: coarsely, and then by halving the gaps."""

import math

import numpy as np


class LineSearch:
    """Proposes indexes. The caller puts each one's loss into `losses`, where NaN is never best."""

    def __init__(self, length: int) -> None:
        self._length = length
        self.losses: dict[int, float] = {}

    def spread(self, count: int) -> list[int]:
        """Up to `count` evenly spaced indexes, with the first and the last."""
        indexes = np.linspace(0, self._length - 1, count).round().astype(int)
        return np.unique(indexes).tolist() if self._length else []

    def best(self) -> int | None:
        scored = [index for index in sorted(self.losses) if not math.isnan(self.losses[index])]
        return min(scored, key=self.losses.__getitem__, default=None)

    def beside_best(self) -> list[int]:
        """The untried indexes half-way from the best to the nearest scored one, or to an end."""
        best = self.best()
        if best is None:
            return []
        below = max((index for index in self.losses if index < best), default=-1)
        above = min((index for index in self.losses if index > best), default=self._length)
        midpoints = (below + best) // 2, (best + above) // 2
        return [index for index in midpoints if index >= 0 and index not in self.losses]
