"""Scoring many rebuilt averages."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from ema_jax._base import PyTree, choice, one_number, positive, require
from ema_jax._storage import PathLike, read_trees
from ema_jax.posthoc._fit import REACH
from ema_jax.posthoc._ordinary import Tracked
from ema_jax.posthoc._rebuild import mix_of, plans
from ema_jax.posthoc._runs import open_run
from ema_jax.schedules import Decay, horizon, resolve


class _Ranking(NamedTuple):
    targets: list[Decay]
    scores: np.ndarray
    errors: np.ndarray
    best: Decay
    step: int


class Sweep(_Ranking):
    """What `sweep` returns. It unpacks as the first five of these.

    Attributes:
        targets: The targets, as they were given.
        scores: Each one's score, by the metric that ranks.
        errors: Each one's error, as for `Fit`.
        best: The target with the best score. NaN is never best.
        step: The step at which they were rebuilt.
        metrics: `{name: one value for each target}`, for all that `evaluate` returned. The one
            that ranks is first. A lone number is named `"score"`.
    """

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        return vars(self).get("metrics") or {"score": self.scores}

    def plot(self, ax: Any = None) -> Any:
        """Draws each metric against the targets' mean lags, in a panel of its own.

        Args:
            ax: Matplotlib axes for the metric that ranks, or a list with axes for each metric.

        Returns:
            The axes of the metric that ranks. Its `figure` holds the others.
        """
        if ax is None:
            pyplot, count = require("matplotlib.pyplot", "plot"), len(self.metrics)
            size = 6.4, 2.4 * (count + 1)
            ax = pyplot.subplots(count, sharex=True, layout="constrained", figsize=size)[1]
        axes = np.ravel(ax)
        lags = np.array([horizon(target, self.step).mean_lag for target in self.targets])
        order, far, best = lags.argsort(), self.errors > REACH, self.targets.index(self.best)
        for ax, (name, values) in zip(axes, self.metrics.items(), strict=False):
            (line,) = ax.plot(lags[order], values[order], "o-", label="rebuilt")
            if far.any():
                style = dict(color=line.get_color(), markerfacecolor="white", label="out of reach")
                ax.plot(lags[far], values[far], "o", **style)
            ax.plot(lags[best], values[best], "*", markersize=14, label=f"best: {self.best}")
            ax.set_xscale("log" if lags.min() > 0 else "symlog")
            ax.set_ylabel(name, parse_math=False)
        axes[-1].set_xlabel(f"mean lag at step {self.step:,} (steps)")
        axes[0].legend()
        return axes[0]


def sweep(
    directory: PathLike,
    targets: Iterable[Decay],
    evaluate: Callable[[PyTree], Any],
    step: int | None = None,
    like: PyTree = None,
    *,
    mode: Literal["min", "max"] = "min",
    max_bytes: float = 4e9,
    metric: str | None = None,
    item: str | None = None,
    tracked: Tracked = None,
) -> Sweep:
    """Rebuilds each target, and scores it with `evaluate(params)`.

    Args:
        directory: As for `rebuild`.
        targets: Schedules, or numbers as `ema` takes them.
        evaluate: Returns one number for a tree of weights, or a dict of numbers.
        step: As for `rebuild`.
        like: As for `rebuild`.
        mode: Whether the lowest score is best, or the highest.
        max_bytes: Host memory for the targets that share one reading of the snapshots. Each
            takes up to 8 bytes a weight.
        metric: Which entry of that dict ranks the targets, if it has several.
        item: As for `rebuild`.
        tracked: As for `rebuild`.
    """
    sign, targets = 1 if choice("mode", mode, "min", "max") == "min" else -1, list(targets)
    if not targets:
        raise ValueError("`targets` is empty. Give at least one schedule.")
    run = open_run(directory, step, like, item, tracked)
    together = max(int(positive("max_bytes", max_bytes) // max(8 * run.weights, 1)), 1)
    planned, rows = plans(run, map(resolve, targets)), []
    with tqdm(None, "Evaluating", len(targets), unit="target") as bar:
        for start in range(0, len(planned), together):
            trees = read_trees(mix_of(run, planned[start : start + together]), like)
            for result in map(evaluate, trees):
                rows.append(_metrics(result, metric))
                bar.update()
    names = dict.fromkeys(name for row in rows for name in row)
    metrics = {name: np.array([row.get(name, np.nan) for row in rows]) for name in names}
    scores = next(iter(metrics.values()))
    if np.isnan(scores).all():
        raise ValueError("`evaluate` gave NaN for every target. Check it, and the last snapshot.")
    errors = np.array([plan.error for plan in planned])
    result = Sweep(targets, scores, errors, targets[np.nanargmin(sign * scores)], run.step)
    vars(result)["metrics"] = metrics
    return result


def _metrics(result: Any, metric: str | None) -> dict[str, float]:
    """What `evaluate` returned, with the metric that ranks first."""
    if not isinstance(result, Mapping):
        return {metric or "score": one_number(result)}
    if metric not in result and (metric is not None or len(result) != 1):
        raise ValueError(
            f"`evaluate` returned {list(result)}, and `metric` is {metric!r}. "
            "Name the one that ranks with `metric=`."
        )
    names = sorted(result, key=lambda name: name != metric)
    return {name: one_number(result[name]) for name in names}
