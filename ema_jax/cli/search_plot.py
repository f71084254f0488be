"""The picture of a search's scores."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ema_jax._files.search import Candidate
from ema_jax._text import printable
from ema_jax.cli.plots import Plot

_LABELS = {"single": "one checkpoint", "window": "mean of the last K", "power": "power of the step"}
_LONGEST_NAME = 40


def draw_search(
    plot: Plot,
    scores: Mapping[Candidate, float],
    best: Candidate,
    steps: Sequence[float] | None,
    sign: int,
) -> None:
    """`steps` is None unless the inputs are one run. `sign` is 1 if a low score is good."""
    ax = plot.axes
    scored = {each: score for each, score in scores.items() if not math.isnan(score)}
    is_a_line = any(each.family == "line" for each in scores)

    def place(candidate: Candidate) -> float:
        if steps:
            return candidate.mean_lag(steps)
        if is_a_line:
            return float(np.average(candidate.indexes, weights=candidate.weights))
        return len(candidate.indexes)

    # A score that is far worse than most is drawn at the edge, so that it does not flatten them.
    losses = sorted(sign * score for score in scored.values())
    spread = losses[len(losses) * 2 // 3 - (len(losses) > 2)] - losses[0]
    edge = losses[0] + 20 * spread if spread else math.inf
    shown = {each: sign * min(sign * score, edge) for each, score in scored.items()}

    for family in dict.fromkeys(each.family for each in shown):
        points = sorted((place(each), y) for each, y in shown.items() if each.family == family)
        style = "s" if family in ("single", "stored average", "soup") else "o-"
        ax.plot(*zip(*points, strict=True), style, label=_LABELS.get(family, family))
    # The points near the best crowd together, so they get numbers, and the legend their names.
    for number, (each, y) in enumerate(shown.items(), 1):
        ax.annotate(str(number), (place(each), y), (4, 3), textcoords="offset points", fontsize=7)
        name = printable(each.name if len(each.name) < _LONGEST_NAME else f"…{each.name[-30:]}")
        label = f"{number}. {name}: {scored[each]:.4g}" + ", off the scale" * (y != scored[each])
        marker = "*" if each == best else "" if y == scored[each] else "x"
        ax.plot(place(each), y, marker=marker, linestyle="", color="k", markersize=11, label=label)
    models = "share of the second model" if is_a_line else "models in the soup"
    ax.set(xlabel="mean lag (steps)" if steps else models, ylabel="score")
    if not steps and not is_a_line:
        ax.set_xticks(sorted(set(map(place, shown))))
    ax.margins(0.15)
    for text in ax.legend(fontsize=7, loc="upper left", bbox_to_anchor=(1, 1)).get_texts():
        text.set_parse_math(False)
    plot.save()
