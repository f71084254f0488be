"""Choosing steps from a run, by their places or by what the trainer recorded with them."""

import dataclasses
import math

from ema_jax._files.metrics import (
    check_histories,
    recorded_criterion,
    recorded_metrics,
)
from ema_jax._files.runs import list_run, no_steps
from ema_jax._files.step_names import StepNumber
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.locations import Location, is_remote
from ema_jax._text import warn


@dataclasses.dataclass(frozen=True)
class Selection:
    """The flags that choose from a run. Each applies to what those before it left."""

    match: str | None = None
    start: float | None = None
    until: float | None = None
    every: int | None = None
    last: int | None = None
    best: int | None = None
    metric: str | None = None
    mode: str | None = None


def choose_steps(path: Location, selection: Selection) -> dict[StepNumber, Location]:
    run = list_run(path, selection.match)
    finished = run.finished
    if not finished:
        raise no_steps(path, selection.match)
    start = -math.inf if selection.start is None else selection.start
    until = math.inf if selection.until is None else selection.until
    steps = [step for step in finished if start <= step <= until]
    if not steps:
        bounds = {"--from": selection.start, "--until": selection.until}
        given = " ".join(f"{flag} {x:.15g}" for flag, x in bounds.items() if x is not None)
        raise ValueError(
            f"{given} leaves no finished checkpoint of {path}, whose steps go from "
            f"{min(finished)} to {max(finished)}. Give a step in that range."
        )
    check_histories([finished[step] for step in steps])  # An older run's steps may be the last.
    if selection.every is not None:
        which = "to choose from. It counts checkpoints, not steps"
        _check_count("--every", selection.every, path, len(steps), which)
        steps = steps[:: -selection.every][::-1]
    if selection.last is not None:
        _check_count("--last", selection.last, path, len(steps), "with a step in their names")
        steps = steps[-selection.last :]
        start = steps[0]
    run.warn_of_gaps(start, until)
    chosen = {step: finished[step] for step in steps}
    if selection.best is None:
        return chosen
    best = _best(list(chosen.values()), path, selection, last=finished[max(finished)])
    return {step: each for step, each in chosen.items() if each in best}


def _best(
    paths: list[Location], run: Location, selection: Selection, last: Location
) -> list[Location]:
    """Among equals, the later checkpoint wins."""
    assert selection.best is not None
    records = each_of(recorded_metrics, paths, overlap=is_remote(run))
    recorded = f"Those recorded are {sorted({name for each in records for name in each})}"
    metric, mode = _criterion(selection, last, recorded)
    scores = {path: each.get(metric, math.nan) for path, each in zip(paths, records, strict=True)}
    scored = [path for path in reversed(paths) if not math.isnan(scores[path])]
    which = f"with the metric {metric!r}. {recorded}"
    _check_count("--best", selection.best, run, len(scored), which)

    lacking = [path.name for path, each in zip(paths, records, strict=True) if metric not in each]
    if lacking:
        passed_over = ", ".join(lacking)
        warn(f"--best passes over {passed_over}, where no {metric!r} was recorded as a number.")
    best = sorted(scored, key=scores.__getitem__, reverse=mode == "max")[: selection.best]
    return [path for path in paths if path in best]


def _criterion(selection: Selection, last: Location, recorded: str) -> tuple[str, str]:
    metric = selection.metric
    mode = selection.mode
    own = None if metric and mode else recorded_criterion(last)
    if own is not None and metric in (None, own.metric):
        metric = own.metric
        mode = mode or own.mode
    if metric is None or mode is None:
        missing = f"which way {metric!r} is better" if metric else "which metric it ranks by"
        fix = "--mode min or --mode max" if metric else "--metric"
        raise ValueError(
            f"The run did not record {missing}, so --best, --metric and --mode go together here. "
            f"Add {fix}. {recorded}."
        )
    return metric, mode


def _check_count(flag: str, count: int, run: Location, found: int, which: str) -> None:
    if not 1 <= count <= found:
        raise ValueError(f"{flag} is {count}, but {run} holds {found} checkpoints {which}.")
