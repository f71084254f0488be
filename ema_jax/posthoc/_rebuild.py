"""Mixing a run's snapshots into the weights of another average."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ema_jax._dtypes import is_averaged, is_narrow
from ema_jax._files.dtypes import at_least_float32
from ema_jax._files.mix.mix import Mix, Source
from ema_jax._files.recipe import Request, variances_in
from ema_jax._files.storage.locations import PathLike
from ema_jax._paths import PyTree, prefixes, some_names
from ema_jax._text import warn
from ema_jax.checkpoint._like import leaves_from_like
from ema_jax.checkpoint._trees import read_trees
from ema_jax.posthoc import _fit
from ema_jax.posthoc._ordinary import RAW, Tracked
from ema_jax.posthoc._probe import Probe
from ema_jax.posthoc._runs import Run, open_run
from ema_jax.schedules import Schedule, constant, debiased, dynamic, inverse_power, to_config
from ema_jax.schedules._decays import resolve, shifted
from ema_jax.schedules._schedule import Decay

_NEGLIGIBLE = 1e-7
_NOTABLE = 0.03  # An error below this is not worth a warning.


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
            Those averages then count as snapshots too. A name may be the path of an average that
            other code kept, such as `"params_ema"`. For those, a number is a flat decay, and the
            error allows for the usual warm-ups.
    """
    run = open_run(directory, step, like, tracked, Request(item=item))
    (planned,) = plans(run, [resolve(target)])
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


def plans(run: Run, targets: Iterable[Schedule]) -> list[Plan]:
    """Each target's plan, with one warning for all that are out of reach."""
    roundings = [float(jnp.finfo(x.numpy).eps) / 4 for x in run.dtypes if is_narrow(x.numpy)]
    noise = max([_fit.FLOAT32_NOISE, *roundings])
    everything = list(range(len(run.snapshots)))
    raw = [index for index in everything if run.snapshots[index][0] == RAW]
    probe = Probe(run) if run.is_ordinary else None

    def fitted(indexes: list[int], target: Schedule) -> _fit.Fit:
        def solve(indexes: list[int]) -> _fit.Fit:
            fit = _fit.solve([run.snapshots[index] for index in indexes], (target, run.step), noise)
            return _fit.Fit(np.bincount(indexes, fit.coefficients, len(everything)), fit.error)

        fit = solve(indexes)
        return fit._replace(error=probe.error(fit, indexes, solve)) if probe else fit

    result = []
    problems = []
    for target in targets:
        fit = fitted(everything, target)
        from_raw = fitted(raw, target) if run.is_ordinary and raw != everything else fit
        error = max(fit.error, from_raw.error) if run.has_gaps else fit.error
        stated = error
        if probe and run.foreign:
            error = max(error, _error_of_unknown_start(run, target, fit, from_raw, probe, noise))
        result.append(Plan(target, fit.coefficients, from_raw.coefficients, error))
        if error > max(2 * stated, _NOTABLE) or error > _fit.REACH >= stated:
            problems.append(_unknown_start_warning(run, target, stated, error))
        elif error > _fit.REACH:
            problems.append(_fit.out_of_reach(run.snapshots, (target, run.step), error))
    if problems:
        warn(" ".join(problems))
    return result


def _error_of_unknown_start(
    run: Run, target: Schedule, fit: _fit.Fit, from_raw: _fit.Fit, probe: Probe, noise: float
) -> float:
    """What the error may be, since nothing records how another library's average began.

    A bare decay is fitted again with each usual warm-up. And any schedule is held against the raw
    weights alone, which need none.
    """
    errors = [0.0]
    disagreement = probe.distance(fit, from_raw)
    if disagreement > 1.5 * math.hypot(fit.error, from_raw.error):
        errors.append(disagreement + from_raw.error)
    decays = {
        schedule: decay
        for schedule, decay in run.foreign.items()
        if decay is not None and 0 < decay < 1
    }
    for warm_up in (dynamic, debiased, inverse_power) if decays else ():
        snapshots = [(warm_up(decays[x]) if x in decays else x, step) for x, step in run.snapshots]
        errors.append(
            math.hypot(
                fit.error, probe.distance(fit, _fit.solve(snapshots, (target, run.step), noise))
            )
        )
    return max(errors)


def _unknown_start_warning(run: Run, target: Schedule, stated: float, error: float) -> str:
    decay = next(filter(None, run.foreign.values()), 0.999)
    example = json.dumps(to_config(shifted(1, dynamic(decay))))
    flat = json.dumps(to_config(constant(decay)))
    return (
        f"{target} {_fit.OUT_OF_REACH} if the tracked average had another schedule: its error is "
        f"then up to {error:.2g}, and not {stated:.2g}. Nothing records how that average began, "
        "and most libraries warm theirs up. Give its whole schedule, as `ema_jax.presets` has it: "
        f"for Kauldron's default, tracked=presets.kauldron({decay}) or --tracked '{example}'. "
        f"If it was flat from the start, say so: tracked=schedules.constant({decay}) or '{flat}'."
    )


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
    return Mix(sources, rows[:, needed], dtypes, (), raw_rows[:, needed], earliest, variances)


def _without_negligible(coefficients: list[np.ndarray]) -> np.ndarray:
    """So that a snapshot which adds nothing stays unread. Each row still sums to 1."""
    rows = np.array(coefficients)
    rows[abs(rows) < _NEGLIGIBLE] = 0
    return rows / rows.sum(1, keepdims=True)
