"""Which averages `ema-jax search` tries, and in what order. It does no I/O.

Each search calls `loss_of` up to `budget` times. That gives NaN for a candidate that failed.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ema_jax._files.line_search import LineSearch
from ema_jax._files.soups import greedy_soup
from ema_jax._text import some_of

_SPACING = 1.12  # Between neighbouring windows.
_POWERS = 0.5, 0.7, 1, 1.4, 2, 2.8, 4, 5.6, 8, 11, 16, 22, 32, 45, 64, 90, 128, 180, 256, 360, 512
_LEAST_WEIGHT = 1e-3  # Of the last one's. An input with less is not worth reading.
_PARTS_OF_A_LINE = 32


class Candidate(NamedTuple):
    """An average of the inputs at these indexes. The last of them gives all that is copied."""

    name: str
    family: Literal[
        "single", "stored average", "window", "power", "around the best", "line", "soup"
    ]
    indexes: Sequence[int]
    weights: tuple[float, ...] | None = None  # None is a plain mean.

    def mean_lag(self, steps: Sequence[float]) -> float:
        return steps[-1] - float(np.average(np.take(steps, self.indexes), weights=self.weights))


LossOf: TypeAlias = Callable[[Candidate], float]

BASELINE = Candidate("last checkpoint", "single", (-1,))
STORED_AVERAGE = Candidate("stored average", "stored average", (-1,))


def windows(count: int) -> list[Candidate]:
    """Means of the last K, from the narrowest to the widest."""
    return [Candidate(f"mean of the last {k}", "window", range(-k, 0)) for k in _sizes(count)]


def windows_around(best: int, steps: Sequence[float]) -> list[Candidate]:
    """Those that end before the run does. They grow on both sides, the earlier one first."""
    spans = {
        range(max(best - k // 2, 0), best + (k + 1) // 2): None for k in _sizes(2 * len(steps))
    }
    return [
        Candidate(f"mean of steps {steps[x[0]]} to {steps[x[-1]]}", "around the best", x)
        for x in spans
        if len(x) > 1 and x.stop < len(steps)
    ]


def _sizes(largest: int) -> list[int]:
    sizes = np.geomspace(2, largest, math.ceil(math.log(largest / 2, _SPACING)) + 1).round()
    return np.unique(sizes).astype(int).tolist()


def power(steps: Sequence[float], exponent: float) -> Candidate:
    """Weights in proportion to `step ** exponent`, rounded so that a command can repeat them."""
    weights = (np.maximum(steps, 0) / steps[-1]) ** exponent
    kept = tuple(float(f"{weight:.4g}") for weight in weights if weight >= _LEAST_WEIGHT)
    return Candidate(f"power {exponent:g}", "power", range(-len(kept), 0), kept)


def powers(steps: Sequence[float]) -> list[Candidate]:
    """Those that differ from both the last checkpoint and the plain mean, the narrowest first."""
    found = []
    # A run that goes on from a late step needs far larger powers than one that began at 0.
    for exponent in sorted({x * 1000**n for x in _POWERS for n in range(3)}, reverse=True):
        candidate = power(steps, exponent) if steps[-1] > 0 else BASELINE
        weights = candidate.weights or (1,)
        is_nearly_plain = len(candidate.indexes) == len(steps) and weights[0] > 0.8
        if sum(weights) > 1.4 and not is_nearly_plain:
            found.append(candidate)
    return found


def explore(
    steps: Sequence[float],
    loss_of: LossOf,
    budget: int,
    has_average: bool,
    recorded_best: Sequence[int] = (),
) -> None:
    """Searches the steps of one run, of which those at `recorded_best` may be its best."""
    singles = [
        Candidate(f"recorded best, step {steps[index]}", "single", (index,))
        for index in recorded_best
        if index < len(steps) - 1
    ]
    firsts = [BASELINE, *singles, *[STORED_AVERAGE] * has_average]
    _check_budget(budget, firsts)
    losses = {candidate: np.nan_to_num(loss_of(candidate), nan=math.inf) for candidate in firsts}
    families = [windows(len(steps)), powers(steps)]
    if singles:
        best = min(singles, key=losses.__getitem__)
        around = windows_around(best.indexes[0], steps)
        families.insert(0 if losses[best] < losses[BASELINE] else 2, around)
    _search_lines([each for each in families if each], loss_of, budget - len(firsts))


def explore_models(names: Sequence[str], loss_of: LossOf, budget: int) -> None:
    """Searches the line between two models that are not one run, or a soup of more."""
    singles = [Candidate(name, "single", (index,)) for index, name in enumerate(names)]
    _check_budget(budget, singles)
    losses = list(map(loss_of, singles))
    left = budget - len(singles)

    def loss_of_soup(members: list[int]) -> float:
        nonlocal left
        left -= 1
        name = " + ".join(names[index] for index in members)
        return loss_of(Candidate(name, "soup", tuple(members[::-1]))) if left >= 0 else math.nan

    if all(map(math.isnan, losses)):
        return
    if len(names) > 2:
        greedy_soup(losses, loss_of_soup)
        return
    line = [
        Candidate(f"{1 - x:g} {names[0]} + {x:g} {names[1]}", "line", (0, 1), (1 - x, x))
        for x in np.linspace(0, 1, _PARTS_OF_A_LINE + 1).tolist()
    ]
    line[0], line[-1] = singles
    _search_lines([line], loss_of, left, {0: losses[0], _PARTS_OF_A_LINE: losses[1]})


def _check_budget(budget: int, needed: Sequence[Candidate]) -> None:
    if budget < len(needed):
        raise ValueError(
            f"--budget is {budget}, but the result may be worse than an input unless these are "
            f"scored: {some_of(each.name for each in needed)}. Give --budget {len(needed)} or more."
        )


def _search_lines(
    families: list[list[Candidate]],
    loss_of: LossOf,
    left: int,
    known: dict[int, float] | None = None,
) -> None:
    """Looks at each family coarsely, and then near the best. `known` is of the first one."""
    lines = [(LineSearch(len(each)), each) for each in families]
    lines[0][0].losses |= known or {}

    def score(line: LineSearch, candidates: list[Candidate], indexes: Iterable[int]) -> None:
        nonlocal left
        for index in indexes:
            if left > 0 and index not in line.losses:
                line.losses[index] = loss_of(candidates[index])
                left -= 1

    # The ends are seldom best, and halving the gaps reaches them if they are.
    coarse = max(min(left // max(2 * len(lines), 4) + 1, 5), 1)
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
