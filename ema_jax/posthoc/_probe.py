"""Testing a fit on a sample of the weights themselves.

A fit's own error takes training for a random walk. Real weights also jitter about their path. An
average hides that, and a raw checkpoint does not, so from raw weights the true error is larger.
The test is to fit again from every second step, and to see how far the result moves.
"""

import math
from collections.abc import Callable

import numpy as np

from ema_jax._files.mix.leaves import Leaf
from ema_jax._files.mix.mix import Source
from ema_jax._paths import Path
from ema_jax.posthoc._fit import Fit
from ema_jax.posthoc._runs import Run

_SAMPLED_LEAVES = 16
_VALUES_PER_LEAF = 4096
_LARGE = 1 << 22  # Elements. Part of a larger leaf may cost as much to read as all of it.


class Probe:
    """Holds a sample of each snapshot's weights."""

    def __init__(self, run: Run) -> None:
        self._steps = [step for _, step in run.snapshots]
        sources = run.sources(range(len(self._steps)))
        paths = _sampled_paths(sources)
        rows = [[_sample(source.leaves[path]) for path in paths] for source in sources]
        values = np.array([np.concatenate([np.zeros(0), *row]) for row in rows])
        values = values[:, np.isfinite(values).all(0)]
        self._offsets = values - values[-1]  # From the last raw weights.

    def distance(self, fit: Fit, other: Fit) -> float:
        """How far one fit's result is from another's, in the units of a fit's error."""
        result = other.coefficients @ self._offsets
        if not result.any():
            return 0.0
        return float(
            np.linalg.norm(fit.coefficients @ self._offsets - result) / np.linalg.norm(result)
        )

    def error(self, fit: Fit, indexes: list[int], solve: Callable[[list[int]], Fit]) -> float:
        """The fit's own error, with the jitter that the sample shows."""
        result = fit.coefficients @ self._offsets
        if not fit.error or not result.any():
            return fit.error
        steps = sorted(set(self._steps))
        every_second = {steps[0], *steps[::-2]}
        halved = solve([index for index in indexes if self._steps[index] in every_second])
        change = halved.coefficients @ self._offsets - result
        moved = np.linalg.norm(change) / np.linalg.norm(result)
        # A random walk explains this much of the squared move, and the rest is jitter. Half the
        # snapshots double the jitter's square, so the rest equals the full fit's squared jitter.
        explained = halved.error**2 - fit.error**2
        return math.sqrt(fit.error**2 + max(moved**2 - explained, 0))


def _sampled_paths(sources: list[Source]) -> list[Path]:
    """Weights that every snapshot has, spread over the model."""
    sizes = {
        path: math.prod(leaf.shape)
        for path, leaf in sources[-1].leaves.items()
        if leaf.dtype.kind == "f"
        and all(path in each.leaves for each in sources)
        and path[:1] != ("batch_stats",)
    }
    paths = [path for path, size in sizes.items() if 0 < size <= _LARGE]
    paths = paths or sorted(sizes, key=sizes.__getitem__)[-1:]
    return paths[:: math.ceil(len(paths) / _SAMPLED_LEAVES) or 1]


def _sample(leaf: Leaf) -> np.ndarray:
    """The leaf's first values, scaled so that their norm stands for the whole leaf's."""
    values = leaf.sample(_VALUES_PER_LEAF)
    return values * math.sqrt(math.prod(leaf.shape) / max(values.size, 1))
