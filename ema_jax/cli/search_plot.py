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
    for each, y in shown.items():
        name = printable(each.name if len(each.name) < _LONGEST_NAME else f"…{each.name[-30:]}")
        name += "" if y == scored[each] else f" ({scored[each]:.3g})"
        style = {"textcoords": "offset points", "fontsize": 6, "rotation": 25, "parse_math": False}
        ax.annotate(name, (place(each), y), (3, 3), in_layout=False, **style)
    ax.plot(place(best), shown[best], "*", markersize=14, label="best")
    models = "share of the second model" if is_a_line else "models in the soup"
    ax.set(xlabel="mean lag (steps)" if steps else models, ylabel="score")
    if not steps and not is_a_line:
        ax.set_xticks(sorted(set(map(place, shown))))
    ax.margins(0.15)
    ax.legend(fontsize=8)
    plot.save()
