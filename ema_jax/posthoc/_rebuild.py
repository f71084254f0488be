"""Mixing a run's snapshots into the weights of another average."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ema_jax._base import PyTree, is_narrow, storage_dtype, warn
from ema_jax._storage import Mix, PathLike, read_trees
from ema_jax.posthoc import _fit
from ema_jax.posthoc._ordinary import RAW, Tracked
from ema_jax.posthoc._probe import Probe
from ema_jax.posthoc._runs import Run, open_run
from ema_jax.schedules import Decay, Schedule, resolve

_NEGLIGIBLE = 1e-7


class Rebuilt(NamedTuple):
    """What `rebuild` returns.

    Attributes:
        params: The averaged weights.
        error: As for `Fit`. It leaves out the rounding of 16-bit snapshots. From ordinary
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
) -> Rebuilt:
    """The average that `target` would have held. Warns if it is out of the snapshots' reach.

    Memory does not grow with the number of snapshots.

    Args:
        directory: A `Tracker`'s folder, or a run's ordinary checkpoints.
        target: A schedule, or a number as `ema` takes it.
        step: A snapshot's step. The default is the last.
        like: Weights whose structure, dtypes and sharding the result takes, and which give the
            masked leaves. Without them, the result is nested dicts of NumPy arrays.
        item: For ordinary checkpoints, as for `checkpoint.average`.
        tracked: The schedule of the average that ordinary checkpoints hold, or `{name: schedule}`.
            Those averages then count as snapshots too.
    """
    run = open_run(directory, step, like, item, tracked)
    (plan,) = plans(run, [resolve(target)])
    return Rebuilt(next(read_trees(mix_of(run, [plan]), like)), plan.error)


class Plan(NamedTuple):
    """How to rebuild one target."""

    row: np.ndarray  # A coefficient for each snapshot.
    raw_row: np.ndarray  # The same from raw weights alone, for what a stored average lacks.
    error: float


def plans(run: Run, targets: Iterable[Schedule]) -> list[Plan]:
    """Each target's plan, with one warning for all that are out of reach."""
    narrow = [float(jnp.finfo(dtype).eps) / 4 for dtype in run.dtypes if is_narrow(dtype)]
    noise, everything = max([_fit.FLOAT32_NOISE, *narrow]), list(range(len(run.snapshots)))
    raw = [index for index in everything if run.snapshots[index][0] == RAW]
    probe = Probe(run) if run.is_ordinary else None

    def fitted(indexes: list[int], target: Schedule) -> _fit.Fit:
        def solve(indexes: list[int]) -> _fit.Fit:
            fit = _fit.solve([run.snapshots[index] for index in indexes], (target, run.step), noise)
            return _fit.Fit(np.bincount(indexes, fit.coefficients, len(everything)), fit.error)

        fit = solve(indexes)
        return fit._replace(error=probe.error(fit, indexes, solve)) if probe else fit

    result, problems = [], []
    for target in targets:
        fit = fitted(everything, target)
        spare = fitted(raw, target) if run.is_ordinary and raw != everything else fit
        error = max(fit.error, spare.error) if run.has_gaps else fit.error
        result.append(Plan(fit.coefficients, spare.coefficients, error))
        if error > _fit.REACH:
            problems.append(_fit.out_of_reach(run.snapshots, (target, run.step), error))
    if problems:
        warn(" ".join(problems))
    return result


def mix_of(run: Run, plans: list[Plan]) -> Mix:
    """One reading of the snapshots for all these plans."""
    rows = np.array([[plan.row, plan.raw_row] for plan in plans])
    rows[abs(rows) < _NEGLIGIBLE] = 0
    usage = abs(rows).sum((0, 1))
    # A snapshot of the last step gives the layout and the integers.
    last = [index for index, (_, step) in enumerate(run.snapshots) if step == run.step]
    anchor = last[-1] if run.is_ordinary else max(last, key=usage.__getitem__)
    rows /= rows.sum(2, keepdims=True)
    needed = [*(index for index in np.flatnonzero(usage).tolist() if index != anchor), anchor]
    # After a run diverges, all the snapshots that are used may share a NaN. The first lacks it.
    sources, is_open = run.sources(needed), run.snapshots[needed[0]][1] == run.snapshots[0][1]
    witness = functools.cache(lambda: (sources if is_open else run.sources([0]))[0])
    return Mix(sources, rows[:, 0, needed], storage_dtype, rows[:, 1, needed], witness)
