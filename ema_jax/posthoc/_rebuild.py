"""Mixing a run's snapshots into the weights of another average."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ema_jax._arguments import positive
from ema_jax._dtypes import is_averaged, is_narrow
from ema_jax._files.dtypes import at_least_float32
from ema_jax._files.mix.mix import Mix, Source
from ema_jax._files.plan import Request, variances_in
from ema_jax._files.storage.locations import PathLike
from ema_jax._paths import PyTree, prefixes, some_names
from ema_jax._text import warn
from ema_jax.checkpoint._like import leaves_from_like
from ema_jax.checkpoint._trees import read_trees
from ema_jax.posthoc import _fit
from ema_jax.posthoc._ordinary import RAW, Tracked
from ema_jax.posthoc._probe import Probe
from ema_jax.posthoc._runs import Run, open_run
from ema_jax.schedules import Schedule
from ema_jax.schedules._decays import resolve
from ema_jax.schedules._schedule import Decay

MAX_ERROR = 0.5
_NEGLIGIBLE = 1e-7


class Rebuilt(NamedTuple):
    """What `rebuild` returns.

    Attributes:
        params: The averaged weights.
        error: As for `Fit`. It includes the rounding of 16-bit snapshots. From ordinary
            checkpoints, it is raised to what a test on the weights themselves shows.
    """

    params: PyTree
    error: float


def rebuild(
    directory: PathLike,
    target: Decay,
    step: int | None = None,
    like: PyTree = None,
    *,
    item: str | None = None,
    tracked: Tracked = None,
    max_error: float = MAX_ERROR,
) -> Rebuilt:
    """The average that `target` would have held.

    Above an error of 0.1, a warning says what would lower it. Memory does not grow with
    the number of snapshots.

    Args:
        directory: A `Tracker`'s folder, or a run's ordinary checkpoints.
        target: A schedule, or a number as `ema` takes it.
        step: A snapshot's step. The default is the last.
        like: Weights whose structure, dtypes and sharding the result takes, and which give the
            masked leaves. Without them, the result is nested dicts of NumPy arrays.
        item: For ordinary checkpoints, as for `checkpoint.average`.
        tracked: The schedule of the average that ordinary checkpoints hold, or `{name: schedule}`.
            Those averages then count as snapshots too. A name may be the path of an average that
            other code kept, such as `"params_ema"`. Those need their whole schedule, or a preset.
        max_error: The largest estimated error to accept. The last raw weights have an error of 1.
    """
    run = open_run(directory, step, like, tracked, Request(item=item))
    planned = plan_within(run, resolve(target), max_error)
    warn_of_unstored_leaves(run, like)
    return Rebuilt(next(read_trees(mix_of(run, [planned]), like)), planned.error)


def warn_of_unstored_leaves(run: Run, like: PyTree) -> None:
    """A Tracker saves what the optimizer sees. A model's other variables are only in `like`."""
    if run.is_ordinary or like is None:
        return
    (last,) = run.sources([len(run.snapshots) - 1])
    lacking = [
        path
        for path, leaf in leaves_from_like(last, like).items()
        if is_averaged(leaf.dtype) and set(last.masked).isdisjoint(prefixes(path))
    ]
    if lacking:
        warn(
            f"The snapshots do not hold {some_names(lacking)}, so the result has those of `like`. "
            "That is right only if `like` is the trained model, and not a new one. To be sure, "
            "pass only its parameters as `like`, and put the result into the restored model."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """How to rebuild one target."""

    target: Schedule
    row: np.ndarray  # A coefficient for each snapshot.
    raw_row: np.ndarray  # The same from raw weights alone, for what a stored average lacks.
    error: float
    advice: str | None = None  # What would lower the error, if not other snapshots.

    @property
    def identity(self) -> bytes:
        """Equal for targets that give the same weights, as two decays do while both warm up."""
        return self.row.tobytes() + self.raw_row.tobytes()


def plan_within(run: Run, target: Schedule, max_error: float) -> Plan:
    """One target's plan. Refuses an error above `max_error`."""
    (plan,) = plans(run, [target])
    check_some_within(run, [plan], max_error)
    warn_if_out_of_reach(run, [plan])
    return plan


def check_some_within(run: Run, planned: list[Plan], max_error: float) -> None:
    nearest = min(planned, key=lambda plan: plan.error)
    if nearest.error > positive("max_error", max_error):
        accept = ""
        if nearest.error < 1:
            limit = math.floor(nearest.error * 100 + 1) / 100
            accept = f" To accept it, pass max_error={limit} or --max-error {limit}."
        raise ValueError(
            f"{why_out_of_reach(run, nearest)} That is above `max_error`, {max_error}, and the "
            f"last raw weights have an error of 1.{accept}"
        )


def warn_if_out_of_reach(run: Run, planned: list[Plan]) -> None:
    if problems := [why_out_of_reach(run, plan) for plan in planned if plan.error > _fit.REACH]:
        warn(" ".join(problems))


def why_out_of_reach(run: Run, plan: Plan) -> str:
    return _fit.out_of_reach(run.snapshots, (plan.target, run.step), plan.error, plan.advice)


def plans(run: Run, targets: Iterable[Schedule]) -> list[Plan]:
    """Each target's plan, whatever its error."""
    roundings = [float(jnp.finfo(x.numpy).eps) / 4 for x in run.dtypes if is_narrow(x.numpy)]
    noise = max([_fit.FLOAT32_NOISE, *roundings])
    everything = list(range(len(run.snapshots)))
    raw = [index for index in everything if run.snapshots[index][0] == RAW]
    probe = Probe(run) if run.is_ordinary or roundings else None

    def fitted(indexes: list[int], target: Schedule) -> _fit.Fit:
        def solve(indexes: list[int]) -> _fit.Fit:
            fit = _fit.solve([run.snapshots[index] for index in indexes], (target, run.step), noise)
            return _fit.Fit(np.bincount(indexes, fit.coefficients, len(everything)), fit.error)

        fit = solve(indexes)
        if probe and run.is_ordinary:
            return fit._replace(error=probe.error(fit, indexes, solve))
        return fit

    def plan(target: Schedule) -> Plan:
        fit = fitted(everything, target)
        from_raw = fitted(raw, target) if run.is_ordinary and raw != everything else fit
        error = max(fit.error, from_raw.error) if run.has_gaps else fit.error
        advice = None
        if probe and roundings:
            rounding = probe.rounding_error(fit, target)
            if rounding > error:
                advice = "Most of that is the snapshots' rounding to 16 bits: save them in float32"
            error = math.hypot(error, rounding)
        if probe and run.has_foreign:
            # Nothing records another library's schedule, but the raw weights alone need none.
            disagreement = probe.distance(fit, from_raw)
            if disagreement > 1.5 * math.hypot(error, from_raw.error):
                error = disagreement + from_raw.error
                advice = "The raw weights contradict `tracked`: give that average's own schedule"
        return Plan(target, fit.coefficients, from_raw.coefficients, error, advice)

    return list(map(plan, targets))


def mix_of(run: Run, plans: list[Plan]) -> Mix:
    """One reading of the snapshots for all these plans."""
    rows = _without_negligible([each.row for each in plans])
    raw_rows = _without_negligible([each.raw_row for each in plans])
    usage = abs(rows).sum(0) + abs(raw_rows).sum(0)

    # The mix's last source gives the layout and the integers, so it is of the last step.
    at_last_step = [index for index, (_, step) in enumerate(run.snapshots) if step == run.step]
    last = at_last_step[-1] if run.is_ordinary else max(at_last_step, key=usage.__getitem__)
    needed = [*(index for index in np.flatnonzero(usage).tolist() if index != last), last]
    sources = run.sources(needed)

    @functools.cache
    def earliest() -> Source:
        is_open = run.snapshots[needed[0]][1] == run.snapshots[0][1]
        return sources[0] if is_open else run.sources([0])[0]

    dtypes = {path: at_least_float32(leaf.dtype) for path, leaf in sources[-1].leaves.items()}
    variances = variances_in(sources[-1].leaves)
    copied = sources[-1].leaves.keys() - run.file_plan.summed if run.file_plan else ()
    return Mix(sources, rows[:, needed], dtypes, copied, raw_rows[:, needed], earliest, variances)


def _without_negligible(coefficients: list[np.ndarray]) -> np.ndarray:
    """So that a snapshot which adds nothing stays unread. Each row still sums to 1."""
    rows = np.array(coefficients)
    rows[abs(rows) < _NEGLIGIBLE] = 0
    return rows / rows.sum(1, keepdims=True)
