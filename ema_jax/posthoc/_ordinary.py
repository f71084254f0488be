"""Ordinary checkpoints as snapshots: their raw weights, and the averages stored with them."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from ema_jax._base import PyTree, by_path, name_of, warn
from ema_jax._optax import averages_in, has_ema
from ema_jax._storage import WEIGHTS, Location, Source, stored_tree, unboxed
from ema_jax.checkpoint import StoredAverage
from ema_jax.posthoc._fit import Snapshot
from ema_jax.schedules import (
    Decay,
    Schedule,
    constant,
    float64_rates,
    resolve,
    start_at,
)

Tracked: TypeAlias = Decay | Mapping[str, Decay] | None
RAW = constant(0)
_FORGOTTEN = 1e-3


def snapshots_in(
    raw: dict[int, Source], tracked: Tracked
) -> tuple[list[tuple[Snapshot, Source]], bool]:
    """The snapshots in order, and whether some stored average lacks some of the weights.

    `raw` is keyed by the numbers in the checkpoints' names.
    """
    trees = {key: stored_tree(source.path) for key, source in raw.items()}
    times, found, has_gaps = _times(raw, trees, warns=tracked is None), [], False
    for name, schedule in _schedules(tracked).items():
        stored = _stored(trees, name, raw[max(raw)].path)
        ages = {key: _age(each, schedule, raw[key]) for key, each in stored.items()}
        start, *others = {times[key] - age for key, age in ages.items()}
        if others or start < 0:  # Only the average counts optimizer steps, as under MultiSteps.
            if list(ages) != list(raw) or not _rises(ages):
                raise ValueError(
                    f"The average in {raw[max(raw)].path.parent} was restarted: its steps are "
                    f"{ages}. Drop `tracked`."
                )
            times, start = ages, 0
        schedule, first = start_at(start, schedule), times[min(stored)]
        # One that joined its schedule half-way holds less history than it claims.
        is_late = any(times[key] > start for key in raw if key not in stored)
        for key, average in stored.items():
            if not is_late or _remembered(schedule, first, times[key]) < _FORGOTTEN:
                found.append((schedule, key, _aligned(average, raw[key])))
                has_gaps |= len(average.weights()) > len(average.averaged)
    found = sorted([*found, *((RAW, *each) for each in raw.items())], key=lambda each: each[1])
    return [((schedule, times[key]), source) for schedule, key, source in found], has_gaps


def _schedules(tracked: Tracked) -> dict[Any, Schedule]:
    named = {} if tracked is None else tracked if isinstance(tracked, Mapping) else {None: tracked}
    return {name: resolve(getattr(each, "schedule", each)) for name, each in named.items()}


def _times(raw: dict[int, Source], trees: dict[int, PyTree], warns: bool) -> dict[int, int]:
    """The step of each checkpoint: the one that it stores, or else the one in its name."""
    stored: dict[int, Any] = {key: _own_step(source, trees[key]) for key, source in raw.items()}
    if None not in stored.values() and _rises(stored):
        return stored
    path = raw[max(raw)].path
    if warns and re.search(rf"epoch\D?0*{max(raw)}(?!\d)", f"{path.parent.name}/{path.name}", re.I):
        warn(
            f"{path} is named by its epoch and stores no step. So the target counts epochs, and "
            "the error misses all that happens within one. Name the checkpoints by step."
        )
    return {key: key for key in raw}


def _own_step(source: Source, tree: PyTree) -> int | None:
    if source.metadata.get("step", "").isdecimal():
        return int(source.metadata["step"])
    counters = [
        x for path, x in unboxed(by_path(tree)).items() if path[-1:] == ("step",) and len(path) < 3
    ]
    steps = {x.read().item() for x in counters if x.shape == () and x.dtype.kind in "iu"}
    return steps.pop() if len(steps) == 1 and min(steps) >= 0 else None


def _rises(steps: dict[int, int]) -> bool:
    return all(early < late for early, late in itertools.pairwise(steps.values()))


def _stored(trees: dict[int, PyTree], name: str | None, last: Location) -> dict[int, StoredAverage]:
    """The average in each checkpoint that has it, as the last one must."""
    names = {name_of(part.names) for part in averages_in(trees[max(trees)]) if not part.trail}
    if not names and not has_ema(trees[max(trees)], check_order=False):
        raise ValueError(f"{last} holds no average. Drop `tracked`.")
    if name is None and len(names) > 1:
        raise ValueError(
            f"{last} holds the averages {sorted(names)}. Pass tracked={{name: schedule}}."
        )
    return {
        key: StoredAverage(tree, name, True)
        for key, tree in trees.items()
        if key == max(trees) or has_ema(tree, name=name, check_order=False)
    }


def _age(stored: StoredAverage, schedule: Schedule, source: Source) -> int:
    """The average's step. Its last rate is stored too, and shows a wrong schedule."""
    state: Any = stored.state
    age, rate = int(state.ema_step.read()), float(state.ema_rate.read())
    expected = float64_rates(schedule, age - 1, age)[0] if age and rate else rate
    if not math.isclose(rate, expected, rel_tol=1e-3):
        raise ValueError(
            f"The average in {source.path} last used a decay of {1 - rate:.6g}, but {schedule} has "
            f"{1 - expected:.6g} there. Pass the run's own as `tracked`: `ema(...).schedule`."
        )
    return age


def _remembered(schedule: Schedule, since: int, step: int) -> float:
    """The share of the average at `step` that is from before `since`."""
    return float(np.prod(1 - float64_rates(schedule, since, step)))


def _aligned(stored: StoredAverage, raw: Source) -> Source:
    """The average by the paths of the raw weights."""
    for above in [(), *((key,) for key in WEIGHTS)]:  # Beside statistics, the weights have a key.
        leaves = {(*above, *path): leaf for path, leaf in unboxed(stored.averaged).items()}
        if leaves.keys() <= raw.leaves.keys():
            return Source(raw.path, leaves)
    raise ValueError(
        f"The average in {raw.path} has leaves that `item` lacks. Choose all the weights."
    )
