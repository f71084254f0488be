"""Ordinary checkpoints as snapshots: their raw weights, and the averages stored with them."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ema_jax._chains import with_name
from ema_jax._files.checkpoints import Checkpoint
from ema_jax._files.labels.keys import parts_of
from ema_jax._files.labels.layout import Copy
from ema_jax._files.mix.mix import Source
from ema_jax._files.models import Model, default_branches, model_of, one_model
from ema_jax._files.stored_averages import (
    averages_of,
    counter_of,
    counterparts_of,
    live_arrays,
    own_average,
    variables_of,
    with_average,
)
from ema_jax._paths import lies_in, name_of
from ema_jax._text import warn
from ema_jax.posthoc._fit import Snapshot
from ema_jax.schedules import Schedule, constant, start_at, to_config
from ema_jax.schedules._decays import dynamic, resolve, shifted
from ema_jax.schedules._schedule import Decay, float64_rates

Tracked: TypeAlias = Decay | Mapping[str, Decay] | None
RAW = constant(0)
_FORGOTTEN = 1e-3

# Each checkpoint's own, by the number in its name.
_Raw: TypeAlias = dict[int, Model]
_Times: TypeAlias = dict[int, int]
_Found: TypeAlias = list[tuple[Schedule, int, Source]]


def raw_weights(checkpoint: Checkpoint, item: str | None, tracked: Tracked) -> Model:
    """The branch `item`, or else the weights that the optimizer trained."""
    layout = checkpoint.layout
    if item is None and tracked is not None:  # A tree that is one model may hold the average too.
        named = [layout.root.at(name) for name in _by_name(tracked) if name]
        for average in layout.averages:
            if (
                average.weights
                and not average.is_snapshot
                and (not named or average.branch in named)
            ):
                return model_of(checkpoint, variables_of(layout, average.weights))
    return one_model(checkpoint, item, raw=True)


def replaced_copies(raw: Model, tracked: Tracked) -> list[Copy]:
    """The stored averages of the raw weights, and what a loader takes for the weights."""
    layout = raw.checkpoint.layout
    served = default_branches(layout) or []
    unnamed = [
        each
        for each in counterparts_of(raw.branches[0])
        if any(name and layout.root.at(name) is each.branch for name in _by_name(tracked))
        or any(each.branch.lies_in(x) and not raw.branches[0].lies_in(x) for x in served)
    ]
    return list({each.name: each for each in [*unnamed, *averages_of(raw)]}.values())


class Snapshots(NamedTuple):
    found: list[tuple[Snapshot, Source]]  # In order.
    has_gaps: bool  # Whether some stored average lacks some of the weights.
    has_foreign: bool  # Whether other code kept one of them.


def snapshots_in(raw: _Raw, tracked: Tracked) -> Snapshots:
    times = _times(raw, warns=tracked is None)
    found: _Found = []
    has_gaps = False
    has_foreign = False
    for name, decay in _by_name(tracked).items():
        decay = getattr(decay, "schedule", decay)
        branch = _foreign_branch(raw[max(raw)], name)
        if branch is None:
            schedule = resolve(decay)
            snapshots, times, lacks_some = _own_snapshots(raw, times, name, schedule)
            has_gaps |= lacks_some
        else:
            snapshots = _foreign_snapshots(raw, times, branch, _whole_schedule(decay, branch))
            has_foreign = True
        found += snapshots
    found += [(RAW, key, model) for key, model in raw.items()]
    found.sort(key=lambda each: each[1])
    return Snapshots(
        [((schedule, times[key]), x) for schedule, key, x in found], has_gaps, has_foreign
    )


def _whole_schedule(decay: Decay, branch: str) -> Schedule:
    """Another library's average records nothing of how it began, so a number is not enough."""
    if callable(decay):
        return resolve(decay)
    flat = json.dumps({branch: to_config(constant(decay))})
    warm = json.dumps({branch: to_config(shifted(1, dynamic(decay)))})
    raise ValueError(
        f"Other code kept the average {branch!r}, and most libraries warm theirs up, so `tracked` "
        f"needs its whole schedule. If it was flat from the start, pass tracked={{{branch!r}: "
        f"schedules.constant({decay})}} or --tracked '{flat}'. Otherwise find it in "
        f"ema_jax.presets. Kauldron's default is tracked={{{branch!r}: presets.kauldron({decay})}} "
        f"or --tracked '{warm}'."
    )


def _by_name(tracked: Tracked) -> Mapping[Any, Any]:
    if tracked is None:
        return {}
    return tracked if isinstance(tracked, Mapping) else {None: tracked}


def _times(raw: _Raw, warns: bool) -> _Times:
    """The step of each checkpoint: the one that it stores, or else the one in its name."""
    stored: dict[int, Any] = {key: model.checkpoint.step() for key, model in raw.items()}
    if None not in stored.values() and _rises(stored):
        return stored
    path = raw[max(raw)].path
    if warns and re.search(rf"epoch\D?0*{max(raw)}(?!\d)", path.name, re.IGNORECASE):
        warn(
            f"{path} is named by its epoch and stores no step. So the target counts epochs, and "
            "the error misses all that happens within one. Name the checkpoints by step."
        )
    return {key: key for key in raw}


def _rises(steps: dict[int, int]) -> bool:
    return all(early < late for early, late in itertools.pairwise(steps.values()))


def _foreign_branch(last: Model, name: str | None) -> str | None:
    """The path of the average that `name` stands for, unless it is an average of `ema`'s."""
    own = _own_averages(last)
    if any(with_name(list(each.states), name) for each in own):
        return None
    paths = [each.name for each in averages_of(last)]
    if name is None and len(paths) > 1:
        raise ValueError(
            f"{last.path} holds the averages {paths}. Pass tracked={{path: schedule}}."
        )
    if name is not None:  # `params` stands for `params/params`, where that is all that it holds.
        paths = [path for path in _copies(last) if lies_in(parts_of((path,)), parts_of((name,)))]
    if len(paths) == 1:
        return paths[0]
    if name is not None and own:
        return None  # The lookup's own error lists the names.
    raise ValueError(
        f"{last.path} holds no average{f' {name!r}' if name else ''}. Drop `tracked`, or name a "
        f"branch with the shape of the weights: {list(_copies(last))}."
    )


def _copies(model: Model) -> dict[str, Copy]:
    return {each.name: each for each in (*counterparts_of(model.branches[0]), *averages_of(model))}


def _own_averages(model: Model) -> list[Copy]:
    """Those of `ema`'s that are not another model's."""
    return [
        each
        for each in model.checkpoint.layout.averages
        if each.states
        and (each.weights is None or not model.keys.keys().isdisjoint(each.stand_ins))
    ]


def _foreign_snapshots(raw: _Raw, times: _Times, branch: str, schedule: Schedule) -> _Found:
    """Such an average stores no count, so it is taken to have begun at step 0."""
    copies = {key: _copies(model).get(branch) for key, model in raw.items()}
    averages = {key: _source(raw[key], each) for key, each in copies.items() if each}
    return _old_enough(averages, raw, times, schedule, start=0)


def _own_snapshots(
    raw: _Raw, times: _Times, name: str | None, schedule: Schedule
) -> tuple[_Found, _Times, bool]:
    """Those of one average of `ema`'s, the times by its count, and whether it has a mask."""
    stored = _named_averages(raw, name)
    ages = {key: _age(each, schedule, raw[key]) for key, each in stored.items()}
    start, *other_starts = {times[key] - age for key, age in ages.items()}
    if other_starts or start < 0:  # Only the average counts optimizer steps, as under MultiSteps.
        if list(ages) != list(raw) or not _rises(ages):
            raise ValueError(
                f"The average in {raw[max(raw)].path.parent} was restarted: its steps are "
                f"{ages}. Drop `tracked`."
            )
        times = ages
        start = 0
    averages = {key: _source(raw[key], each) for key, each in stored.items()}
    for key, each in stored.items():
        if len(averages[key].leaves) < len(each.arrays):
            raise ValueError(
                f"The average in {raw[key].path} has leaves that `item` lacks. Choose all the "
                "weights."
            )
    is_masked = any(
        len(live_arrays(x, raw[key].checkpoint)) > len(x.arrays) for key, x in stored.items()
    )
    return _old_enough(averages, raw, times, start_at(start, schedule), start), times, is_masked


def _old_enough(
    averages: dict[int, Source], raw: _Raw, times: _Times, schedule: Schedule, start: int
) -> _Found:
    """An average that was added mid-run lacks the earlier history, until that has faded."""
    first = times[min(averages)]
    was_added_late = any(times[key] > start for key in raw if key not in averages)
    return [
        (schedule, key, average)
        for key, average in averages.items()
        if not was_added_late or _remembered(schedule, first, times[key]) < _FORGOTTEN
    ]


def _named_averages(raw: _Raw, name: str | None) -> dict[int, Copy]:
    """The average in each checkpoint that has it, as the last one must."""
    last = raw[max(raw)]
    names = {name_of(x.states[0].names) for x in _own_averages(last) if not x.is_snapshot}
    if name is None and len(names) > 1:
        raise ValueError(
            f"{last.path} holds the averages {sorted(names)}. Pass tracked={{name: schedule}}."
        )
    found = {}
    for key, model in raw.items():
        own = _own_averages(model)
        if model is last or any(with_name(list(each.states), name) for each in own):
            found[key] = own_average(own, name, check_order=True)
    return found


def _age(average: Copy, schedule: Schedule, source: Model) -> int:
    """The average's step. Its last rate is stored too, and shows a wrong schedule."""
    age = counter_of(average, "ema_step", source.checkpoint)
    rate = counter_of(average, "ema_rate", source.checkpoint)
    expected = float64_rates(schedule, age - 1, age)[0] if age and rate else rate
    if not math.isclose(rate, expected, rel_tol=1e-3):
        late = json.dumps(to_config(start_at(1, schedule)))
        raise ValueError(
            f"The average in {source.path} last used a decay of {1 - rate:.6g}, but {schedule} has "
            f"{1 - expected:.6g} there. Pass the run's own as `tracked`: `ema(...).schedule`. "
            f"--tracked takes it as JSON. With start_step=1, for example, that is '{late}'."
        )
    return age


def _remembered(schedule: Schedule, since: int, step: int) -> float:
    """The share of the average at `step` that is from before `since`."""
    return float(np.prod(1 - float64_rates(schedule, since, step)))


def _source(raw: Model, average: Copy) -> Source:
    """The average by the paths of the raw weights. Statistics are rebuilt from the raw ones."""
    leaves = with_average(raw, average, with_statistics=False).leaves
    keys = [raw.keys[origin] for origin in average.stand_ins if origin in raw.keys]
    return Source(raw.path, {key: leaves[key] for key in keys})
