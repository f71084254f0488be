"""Testing a fit on a sample of the weights themselves.

A fit's own error takes training for a random walk. Real weights also rattle about their path. An
average hides that, and a raw checkpoint does not, so from raw weights the true error is larger.
The test is to fit again from every second step, and to see how far the result moves.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ema_jax._storage import Leaf, fitted, whole
from ema_jax.posthoc._fit import Fit
from ema_jax.posthoc._runs import Run

_LEAVES, _PER_LEAF, _LARGE = 16, 4096, 1 << 22


class Probe:
    def __init__(self, run: Run) -> None:
        self._steps = [step for _, step in run.snapshots]
        sources = run.sources(range(len(self._steps)))
        sizes = {
            path: math.prod(leaf.shape)
            for path, leaf in sources[-1].leaves.items()
            if jnp.issubdtype(leaf.dtype, jnp.floating)
            and all(path in each.leaves for each in sources)
            and path[:1] != ("batch_stats",)
        }
        # Part of a leaf may cost as much to read as all of it.
        paths = [path for path, size in sizes.items() if 0 < size <= _LARGE]
        paths = paths or sorted(sizes, key=sizes.__getitem__)[-1:]
        paths = paths[:: math.ceil(len(paths) / _LEAVES) or 1]

        def sample(leaf: Leaf) -> np.ndarray:
            part = leaf.read(whole(fitted(leaf.shape, _PER_LEAF))).astype(float).ravel()
            return part * math.sqrt(math.prod(leaf.shape) / max(part.size, 1))

        rows = [[sample(source.leaves[path]) for path in paths] for source in sources]
        values = np.array([np.concatenate([np.zeros(0), *row]) for row in rows])
        values = values[:, np.isfinite(values).all(0)]
        self._offsets = values - values[-1]  # From the last raw weights.

    def error(self, fit: Fit, indexes: list[int], solve: Callable[[list[int]], Fit]) -> float:
        """The fit's own error, with the rattle that the sample shows."""
        result = fit.coefficients @ self._offsets
        if not fit.error or not result.any():
            return fit.error
        steps = sorted(set(self._steps))
        kept = {steps[0], *steps[::-2]}
        halved = solve([index for index in indexes if self._steps[index] in kept])
        moved = np.linalg.norm(halved.coefficients @ self._offsets - result) / np.linalg.norm(
            result
        )
        # A random walk explains this much of the move. The rest is rattle, whose square halving
        # doubles, so that it moves the result by its own size.
        explained = halved.error**2 - fit.error**2
        return math.sqrt(fit.error**2 + max(moved**2 - explained, 0))
