"""Scoring many rebuilt averages."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from ema_jax._base import PyTree, choice, positive, require
from ema_jax._storage import PathLike
from ema_jax.posthoc._fit import REACH
from ema_jax.posthoc._rebuild import open_run
from ema_jax.schedules import Decay, horizon, resolve


class Sweep(NamedTuple):
    """What `sweep` returns.

    Attributes:
        targets: The targets, as they were given.
        scores: What `evaluate` returned for each.
        errors: Each one's error, as for `Fit`.
        best: The target with the best score. NaN is never best.
        step: The step at which they were rebuilt.
    """

    targets: list[Decay]
    scores: np.ndarray
    errors: np.ndarray
    best: Decay
    step: int

    def plot(self, ax: Any = None) -> Any:
        """Draws the scores against each target's mean lag, and returns the matplotlib axes."""
        ax = ax or require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
        lags = np.array([horizon(target, self.step).mean_lag for target in self.targets])
        order, far, best = lags.argsort(), self.errors > REACH, self.targets.index(self.best)
        (line,) = ax.plot(lags[order], self.scores[order], "o-", label="rebuilt")
        if far.any():
            style = dict(color=line.get_color(), markerfacecolor="white", label="out of reach")
            ax.plot(lags[far], self.scores[far], "o", **style)
        ax.plot(lags[best], self.scores[best], "*", markersize=14, label=f"best: {self.best}")
        ax.set(xscale="log" if lags.min() > 0 else "symlog", ylabel="score")
        ax.set_xlabel(f"mean lag at step {self.step:,} (steps)")
        ax.legend()
        return ax


def sweep(
    directory: PathLike,
    targets: Iterable[Decay],
    evaluate: Callable[[PyTree], Any],
    step: int | None = None,
    like: PyTree = None,
    *,
    mode: Literal["min", "max"] = "min",
    max_bytes: float = 4e9,
) -> Sweep:
    """Rebuilds each target, and scores it with `evaluate(params)`.

    Args:
        directory: A `Tracker`'s folder.
        targets: Schedules, or numbers as `ema` takes them.
        evaluate: Returns one number for a tree of weights.
        step: As for `rebuild`.
        like: As for `rebuild`.
        mode: Whether the lowest score is best, or the highest.
        max_bytes: Host memory for the targets that share one reading of the snapshots. Each
            takes 8 bytes a weight.
    """
    sign, targets = 1 if choice("mode", mode, "min", "max") == "min" else -1, list(targets)
    if not targets:
        raise ValueError("`targets` is empty. Give at least one schedule.")
    run = open_run(directory, step)
    weights = sum(math.prod(shape) for shape, _ in run.manifest.leaves.values())
    together = max(int(positive("max_bytes", max_bytes) // max(8 * weights, 1)), 1)
    fits, scores = run.fits(map(resolve, targets)), []
    with tqdm(None, "Evaluating", len(targets), unit="target") as bar:
        for start in range(0, len(fits), together):
            for score in map(evaluate, run.trees(fits[start : start + together], like)):
                if np.ndim(score) or not hasattr(score, "__float__"):
                    raise TypeError(f"`evaluate` must return one number, but returned {score!r}.")
                scores.append(float(score))
                bar.update()
    if np.isnan(scores).all():
        raise ValueError("`evaluate` gave NaN for every target. Check it, and the last snapshot.")
    best = targets[np.nanargmin(sign * np.array(scores))]
    errors = np.array([fit.error for fit in fits])
    return Sweep(targets, np.array(scores), errors, best, run.steps[-1])
