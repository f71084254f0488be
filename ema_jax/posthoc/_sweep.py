"""Scoring many rebuilt averages."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from tqdm import tqdm

from ema_jax._arguments import one_number, positive, sign_of_mode
from ema_jax._files.plan import Request
from ema_jax._files.storage.locations import PathLike
from ema_jax._paths import PyTree
from ema_jax._text import require, table
from ema_jax.checkpoint._trees import read_trees
from ema_jax.posthoc._fit import REACH
from ema_jax.posthoc._ordinary import Tracked
from ema_jax.posthoc._rebuild import (
    MAX_ERROR,
    Plan,
    check_some_within,
    mix_of,
    plans,
    warn_if_out_of_reach,
    warn_of_unstored_leaves,
)
from ema_jax.posthoc._runs import open_run
from ema_jax.posthoc._search import MAX_EVALUATIONS, search
from ema_jax.schedules import horizon
from ema_jax.schedules._decays import resolve
from ema_jax.schedules._schedule import Decay

_Metrics: TypeAlias = dict[str, float]  # The metric that ranks is first.


class Sweep(NamedTuple):
    """What `sweep` returns. It prints as a table.

    Attributes:
        targets: The targets, as they were given. For `"auto"`, the schedules that were scored,
            from the narrowest to the widest. The raw weights are `constant(0)`.
        scores: Each one's score, by the metric that ranks.
        errors: Each one's error, as for `Fit`.
        best: The target with the best score. NaN is never best, nor an error above `max_error`.
        step: The step at which they were rebuilt.
        metrics: `{name: one value for each target}`, for all that `evaluate` returned. The one
            that ranks is first. A lone number is named `"score"`.
    """

    targets: list[Decay]
    scores: np.ndarray
    errors: np.ndarray
    best: Decay
    step: int
    metrics: dict[str, np.ndarray]

    def __repr__(self) -> str:
        best = self.targets.index(self.best)
        rows = []
        for index, target in enumerate(self.targets):
            values = [f"{column[index]:.6g}" for column in self.metrics.values()]
            notes = []
            if index == best:
                notes.append("best")
            if self.errors[index] > REACH:
                notes.append("out of reach")
            rows.append([str(target), *values, f"{self.errors[index]:.2g}", ", ".join(notes)])
        header = ["target", *map(str, self.metrics), "rebuild error", ""]
        return f"Sweep at step {self.step:,}\n{table(header, rows)}"

    def plot(self, ax: Any = None) -> Any:
        """Draws each metric against the targets' mean lags, in a panel of its own.

        A star marks the best target, and a hollow point one that is out of reach. If the raw
        weights are a target, a dashed line marks their value.

        Args:
            ax: Matplotlib axes for the metric that ranks, or a list with axes for each metric.

        Returns:
            The axes of the metric that ranks. Its `figure` holds the others.
        """
        if ax is None:
            pyplot = require("matplotlib.pyplot", "plot")
            panels = len(self.metrics)
            size = 6.4, 2.4 * (panels + 1)
            _, ax = pyplot.subplots(panels, sharex=True, layout="constrained", figsize=size)
        axes = np.ravel(ax)
        lags = np.array([horizon(target, self.step).mean_lag for target in self.targets])
        for panel, (name, values) in zip(axes, self.metrics.items(), strict=False):
            self._draw(panel, lags, values)
            _scale_lag_axis(panel, lags)
            panel.set_ylabel(name, parse_math=False)
        axes[-1].set_xlabel(f"mean lag at step {self.step:,} (steps)")
        axes[0].legend()
        return axes[0]

    def _draw(self, ax: Any, lags: np.ndarray, values: np.ndarray) -> None:
        order = lags.argsort()
        (line,) = ax.plot(lags[order], values[order], "o-", label="rebuilt")

        is_far = self.errors > REACH
        if is_far.any():
            hollow = dict(color=line.get_color(), markerfacecolor="white")
            ax.plot(lags[is_far], values[is_far], "o", label="out of reach", **hollow)

        best = self.targets.index(self.best)
        ax.plot(lags[best], values[best], "*", markersize=14, label=f"best: {self.best}")

        # A target of lag 0 is the last raw weights, unless they had to be guessed from averages.
        raw_values = values[(lags == 0) & ~is_far]
        if raw_values.size:
            ax.axhline(raw_values[0], color="gray", linestyle="--", label="raw weights")


def _scale_lag_axis(ax: Any, lags: np.ndarray) -> None:
    """Makes the axis logarithmic, with a short linear stretch if it must show a lag of 0."""
    if lags.min() > 0:
        ax.set_xscale("log")
        return
    shortest = min(lags[lags > 0], default=1)
    linear_up_to = 10 ** np.floor(np.log10(shortest))
    ax.set_xscale("symlog", linthresh=linear_up_to, linscale=0.3, subs=range(2, 10))


def sweep(
    directory: PathLike,
    targets: Iterable[Decay] | Literal["auto"],
    evaluate: Callable[[PyTree], Any],
    step: int | None = None,
    like: PyTree = None,
    *,
    mode: Literal["min", "max"] = "min",
    max_bytes: float = 4e9,
    metric: str | None = None,
    item: str | None = None,
    tracked: Tracked = None,
    max_error: float = MAX_ERROR,
) -> Sweep:
    """Rebuilds each target, and scores it with `evaluate(params)`. Equal targets share one call.

    Args:
        directory: As for `rebuild`.
        targets: Schedules, or numbers as `ema` takes them. Or `"auto"`, which searches the power
            averages within reach, coarsely and then near the best, in at most 12 calls of
            `evaluate`. One call goes to the last raw weights, if the folder holds them.
        evaluate: Returns one number for a tree of weights, or a dict of numbers.
        step: As for `rebuild`.
        like: As for `rebuild`.
        mode: Whether the lowest score is best, or the highest.
        max_bytes: Host memory for the targets that share one reading of the snapshots. Each
            takes up to 8 bytes a weight.
        metric: Which entry of that dict ranks the targets, if it has several.
        item: As for `rebuild`.
        tracked: As for `rebuild`.
        max_error: A target with a larger estimated error is never the best.
    """
    sign = sign_of_mode(mode)
    given = _given_targets(targets)
    run = open_run(directory, step, like, tracked, Request(item=item))
    warn_of_unstored_leaves(run, like)
    bytes_per_target = max(8 * run.weights, 1)
    per_reading = max(int(positive("max_bytes", max_bytes) // bytes_per_target), 1)
    total = MAX_EVALUATIONS if given is None else len(given)
    results: dict[bytes, _Metrics] = {}  # By `Plan.identity`.

    with tqdm(desc="Evaluating", total=total, unit="target") as bar:

        def losses_of(planned: list[Plan]) -> list[float]:
            new = list({x.identity: x for x in planned if x.identity not in results}.values())
            bar.update(len(planned) - len(new))
            for start in range(0, len(new), per_reading):
                batch = new[start : start + per_reading]
                # `map` drops each tree before the next one is put on the devices.
                returned = map(evaluate, read_trees(mix_of(run, batch), like))
                for plan, result in zip(batch, returned, strict=True):
                    results[plan.identity] = _as_metrics(result, metric)
                    bar.update()
            return [sign * next(iter(results[plan.identity].values())) for plan in planned]

        if given is None:
            scored = search(run, losses_of, max_error)
            bar.total = len(scored)  # The search may end early.
        else:
            scored = plans(run, map(resolve, given))
            check_some_within(run, scored, max_error)
            warn_if_out_of_reach(run, scored)
            losses_of(scored)
    trials = {plan: results[plan.identity] for plan in scored}
    return _rank(given or [plan.target for plan in scored], trials, sign, run.step, max_error)


def _given_targets(targets: Iterable[Decay] | str) -> list[Decay] | None:
    """The caller's targets, or None if they are to be searched for."""
    if isinstance(targets, str):
        if targets != "auto":
            raise ValueError(f'`targets` must be "auto" or a list of schedules, not {targets!r}.')
        return None
    given = list(targets)
    if not given:
        raise ValueError('`targets` is empty. Give at least one schedule, or "auto".')
    return given


def _rank(
    targets: list[Decay], trials: dict[Plan, _Metrics], sign: int, step: int, max_error: float
) -> Sweep:
    """The result of these trials. A metric that some trial lacks is NaN there."""
    names = dict.fromkeys(name for row in trials.values() for name in row)
    metrics = {}
    for name in names:
        metrics[name] = np.array([row.get(name, np.nan) for row in trials.values()])
    scores = next(iter(metrics.values()))
    errors = np.array([plan.error for plan in trials])
    losses = np.where(errors <= max_error, sign * scores, np.nan)
    if np.isnan(losses).all():
        raise ValueError(
            "`evaluate` gave NaN for every target within reach. Check `evaluate`, and whether "
            "the run had diverged by its last snapshot."
        )
    best = targets[np.nanargmin(losses)]
    return Sweep(targets, scores, errors, best, step, metrics)


def _as_metrics(result: Any, metric: str | None) -> _Metrics:
    """What `evaluate` returned, with the metric that ranks first."""
    if not isinstance(result, Mapping):
        return {metric or "score": one_number(result)}
    needs_no_name = metric is None and len(result) == 1
    if metric not in result and not needs_no_name:
        raise ValueError(
            f"`evaluate` returned {list(result)}, and `metric` is {metric!r}. "
            "Name the entry that ranks the targets with `metric=`."
        )
    names = sorted(result, key=lambda name: name != metric)
    return {name: one_number(result[name]) for name in names}
