"""Testing a fit on a sample of the weights themselves.

A fit's own error takes training for a random walk. Real weights also jitter about their path. An
average hides that, and a raw checkpoint does not, so from raw weights the true error is larger.
The test is to fit again from every second step, and to see how far the result moves.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ema_jax._files.mix.leaves import Leaf
from ema_jax._files.mix.mix import Source
from ema_jax._paths import Path
from ema_jax.posthoc._fit import Fit, walk_distance
from ema_jax.posthoc._ordinary import RAW
from ema_jax.posthoc._runs import Run
from ema_jax.schedules import Schedule

_EXACT = 1e-3  # Such a fit has every step that its target weighs, so jitter cannot matter.
_SAMPLED_LEAVES = 16
_VALUES_PER_LEAF = 4096
_LARGE = 1 << 22  # Elements. Part of a larger leaf may cost as much to read as all of it.


class Probe:
    """Holds a sample of each snapshot's weights."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._steps = [step for _, step in run.snapshots]
        sources = run.sources(range(len(self._steps)))
        paths = _sampled_paths(sources)
        rows = [[_sample(source.leaves[path]) for path in paths] for source in sources]
        samples = np.array([np.hstack([np.zeros((2, 0)), *row]) for row in rows])
        values, spacings = samples[..., np.isfinite(samples).all((0, 1))].swapaxes(0, 1)
        self._offsets = values - values[-1]  # From the last snapshot: a run's last raw weights.
        # A weight that never changes, such as a frozen one, is the same in the true average.
        self._roundings = (spacings[:, self._offsets.any(0)] ** 2).sum(1) / 12  # Squared norms.

    def rounding_error(self, fit: Fit, target: Schedule) -> float:
        """What the snapshots' own rounding adds to a fit's error."""
        squared = fit.coefficients**2 @ self._roundings
        run = self._run
        lag = walk_distance((target, run.step), (RAW, run.step))
        if not squared or not lag:
            return 0.0
        if run.is_ordinary:
            distance = np.linalg.norm(fit.coefficients @ self._offsets)
        else:  # A Tracker saves no raw weights, so its last two snapshots show a step's length.
            apart = walk_distance(*run.snapshots[-2:])
            distance = np.linalg.norm(self._offsets[-2]) * lag / apart if apart else 0
        return math.sqrt(squared) / float(distance) if distance else 0.0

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
        if fit.error < _EXACT or not result.any():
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
    """Two rows: the leaf's first values and, if it has 16 bits, the spacing of numbers there.

    They are scaled so that their norms stand for the whole leaf's.
    """
    values = leaf.sample(_VALUES_PER_LEAF)
    spacings = np.zeros_like(values)
    if leaf.dtype.itemsize < 4:
        with np.errstate(all="ignore"):
            spacings = 2 ** np.floor(np.log2(abs(values))) * float(jnp.finfo(leaf.dtype.numpy).eps)
    return np.stack([values, spacings]) * math.sqrt(math.prod(leaf.shape) / max(values.size, 1))
