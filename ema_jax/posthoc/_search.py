"""The search behind `sweep(directory, "auto", evaluate)`.

It lists power averages of finely spaced widths, and keeps those that the snapshots can rebuild.
That needs no evaluation. Then it scores a few that span the list, and halves the gaps on both
sides of the best one, round after round.
"""

import logging
import math
from collections.abc import Callable

from ema_jax._files.line_search import LineSearch
from ema_jax._text import warn
from ema_jax.posthoc._fit import REACH
from ema_jax.posthoc._rebuild import Plan, check_some_within, plans, why_out_of_reach
from ema_jax.posthoc._runs import Run
from ema_jax.schedules import constant, horizon, power

MAX_EVALUATIONS = 12
_FINE_EVALUATIONS = 6  # Three rounds of two.

# The widths in one decade: round numbers about 12% apart, with a Tracker's defaults among them.
_DECADE = (
    *(100, 112, 125, 140, 160, 180, 200, 225, 250, 280),
    *(315, 355, 400, 450, 500, 560, 630, 710, 800, 900),
)
_WIDEST = 0.28  # The plain mean of the whole run has a width of 0.289.

_logger = logging.getLogger("ema_jax")


def search(
    run: Run, losses_of: Callable[[list[Plan]], list[float]], max_error: float
) -> list[Plan]:
    """Looks for the average with the lowest loss.

    Args:
        run: The snapshots.
        losses_of: Rebuilds and scores some candidates. It is called once a round, so that they
            share a reading of the snapshots.
        max_error: As for `rebuild`.

    Returns:
        The candidates that were scored, from the narrowest to the widest.
    """
    raw, averages = _candidates(run)
    check_some_within(run, averages, max_error)
    usable = _keep_within_reach(run, [each for each in averages if each.error <= max_error])
    budget = MAX_EVALUATIONS - len(raw)

    line = LineSearch(len(usable))
    losses = line.losses
    coarse = line.spread(budget - _FINE_EVALUATIONS)
    first_losses = losses_of(raw + [usable[index] for index in coarse])
    raw_losses = first_losses[: len(raw)]
    losses.update(zip(coarse, first_losses[len(raw) :], strict=True))

    while fine := line.beside_best()[: budget - len(losses)]:
        fine_losses = losses_of([usable[index] for index in fine])
        losses.update(zip(fine, fine_losses, strict=True))

    best = line.best()
    if best is not None and not any(loss <= losses[best] for loss in raw_losses):
        _log_if_at_the_edge(run, usable[best], usable, averages)
    return raw + [usable[index] for index in sorted(losses)]


def _candidates(run: Run) -> tuple[list[Plan], list[Plan]]:
    """The last raw weights, if they are stored, and the power averages from narrow to wide."""
    if run.step == 0 or len(run.snapshots) == 1:
        raise ValueError(
            f'"auto" has nothing to search: up to step {run.step:,}, the folder holds only one set '
            "of weights. Save snapshots at more steps, or pass a later `step`."
        )
    last_schedules = [schedule for schedule, step in run.snapshots if step == run.step]
    lags = [horizon(schedule, run.step).mean_lag for schedule in last_schedules]
    previous_step = max((step for _, step in run.snapshots if step < run.step), default=0)

    # The snapshots say nothing of a span far shorter than their last gap and all of their lags.
    shortest_span = min([run.step - previous_step, *(lag for lag in lags if lag > 0)])
    widths = _widths_from(max(shortest_span, 1) / 4 / run.step)

    raw_schedules = [constant(0)] if 0 in lags else []
    schedules = raw_schedules + [power(width) for width in widths]
    candidates = plans(run, schedules)
    return candidates[: len(raw_schedules)], candidates[len(raw_schedules) :]


def _widths_from(narrowest: float) -> list[float]:
    """The widths to search, in rising order."""
    widths = []
    for exponent in range(math.floor(math.log10(narrowest)) - 2, -2):
        for digits in _DECADE:
            width = digits / 10**-exponent  # Dividing two integers gives the round decimal.
            if narrowest <= width <= _WIDEST:
                widths.append(width)
    return widths


def _keep_within_reach(run: Run, averages: list[Plan]) -> list[Plan]:
    """The averages within reach. If none is, those nearest to it, with a warning."""
    within_reach = [average for average in averages if average.error <= REACH]
    if within_reach:
        return within_reach
    nearest = min(averages, key=lambda average: average.error)
    warn(
        'No power average is within reach, so "auto" searches the nearest ones. Each score is '
        "that of the rebuilt weights, which only roughly follow their schedule. "
        + why_out_of_reach(run, nearest)
    )
    return [average for average in averages if average.error <= 2 * nearest.error]


def _log_if_at_the_edge(run: Run, best: Plan, usable: list[Plan], averages: list[Plan]) -> None:
    """Says so if the next width, which might be better still, could not be rebuilt."""
    position = averages.index(best)
    for neighbour in averages[max(position - 1, 0) : position + 2]:
        if neighbour not in usable:
            _logger.warning(
                "The best average, %s, is at the edge of the search, so a better one may lie "
                "beyond it. %s",
                best.target,
                why_out_of_reach(run, neighbour),
            )
            return
