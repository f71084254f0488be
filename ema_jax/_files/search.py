"""Which averages of a run `ema-jax search` tries, and in what order. It does no I/O."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ema_jax._files.line_search import LineSearch

_SPACING = 1.12  # Between neighbouring windows.
_POWERS = 0.5, 0.7, 1, 1.4, 2, 2.8, 4, 5.6, 8, 11, 16, 22, 32, 45, 64, 90, 128, 180, 256, 360, 512
_LEAST_WEIGHT = 1e-3  # Of the last one's. An input with less is not worth reading.


class Candidate(NamedTuple):
    """An average of the last `length` inputs."""

    name: str
    family: Literal["last", "stored average", "window", "power"]
    length: int
    weights: tuple[float, ...] | None = None  # None is a plain mean.

    def mean_lag(self, steps: Sequence[float]) -> float:
        return steps[-1] - float(np.average(steps[-self.length :], weights=self.weights))


BASELINE = Candidate("last checkpoint", "last", 1)
STORED_AVERAGE = Candidate("stored average", "stored average", 1)


def windows(count: int) -> list[Candidate]:
    """Means of the last K, from the narrowest to the widest."""
    sizes = np.geomspace(2, count, math.ceil(math.log(count / 2, _SPACING)) + 1).round()
    return [
        Candidate(f"mean of the last {k}", "window", k)
        for k in np.unique(sizes).astype(int).tolist()
    ]


def power(steps: Sequence[float], exponent: float) -> Candidate:
    """Weights in proportion to `step ** exponent`, rounded so that a command can repeat them."""
    weights = (np.maximum(steps, 0) / steps[-1]) ** exponent
    kept = tuple(float(f"{weight:.4g}") for weight in weights if weight >= _LEAST_WEIGHT)
    return Candidate(f"power {exponent:g}", "power", len(kept), kept)


def powers(steps: Sequence[float]) -> list[Candidate]:
    """Those that differ from both the last checkpoint and the plain mean, the narrowest first."""
    found = []
    # A run that goes on from a late step needs far larger powers than one that began at 0.
    for exponent in sorted({x * 1000**n for x in _POWERS for n in range(3)}, reverse=True):
        candidate = power(steps, exponent) if steps[-1] > 0 else BASELINE
        weights = candidate.weights or (1,)
        is_nearly_plain = candidate.length == len(steps) and weights[0] > 0.8
        if sum(weights) > 1.4 and not is_nearly_plain:
            found.append(candidate)
    return found


def explore(
    steps: Sequence[float], loss_of: Callable[[Candidate], float], budget: int, has_average: bool
) -> None:
    """Calls `loss_of` up to `budget` times. It gives NaN for a candidate that failed."""
    firsts = [BASELINE, STORED_AVERAGE] if has_average else [BASELINE]
    for candidate in firsts[:budget]:
        loss_of(candidate)
    left = budget - len(firsts)
    lines = [(LineSearch(len(each)), each) for each in (windows(len(steps)), powers(steps)) if each]

    def score(line: LineSearch, candidates: list[Candidate], indexes: Iterable[int]) -> None:
        nonlocal left
        for index in indexes:
            if left > 0 and index not in line.losses:
                line.losses[index] = loss_of(candidates[index])
                left -= 1

    # The ends are seldom best, and halving the gaps reaches them if they are.
    coarse = max(min(left // 4 + 1, 5), 1)
    for line, candidates in lines:
        score(line, candidates, line.spread(coarse + 2)[1:-1] or [0])

    def best_loss(line: LineSearch) -> float:
        best = line.best()
        return math.inf if best is None else line.losses[best]

    while left > 0:
        open_lines = [pair for pair in lines if pair[0].beside_best()]
        if not open_lines:
            return
        line, candidates = min(open_lines, key=lambda pair: best_loss(pair[0]))
        score(line, candidates, line.beside_best())
