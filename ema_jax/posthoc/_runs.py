"""What a folder offers to rebuild from: a Tracker's snapshots, or ordinary checkpoints."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ema_jax._base import PyTree
from ema_jax._optax import has_ema
from ema_jax._storage import (
    WEIGHTS,
    Location,
    PathLike,
    Source,
    finished_steps,
    open_model,
    stored_tree,
    unboxed,
)
from ema_jax.checkpoint import StoredAverage, as_far_as, check_alike, refuse_quantised
from ema_jax.posthoc import _folder
from ema_jax.posthoc._fit import Snapshot
from ema_jax.schedules import Decay, Schedule, constant, float64_rates, resolve, start_at

Tracked: TypeAlias = Decay | Mapping[str, Decay] | None
RAW = constant(0)


class Run(NamedTuple):
    """A folder's snapshots, up to one step."""

    snapshots: list[Snapshot]  # In order of their steps.
    sources: Callable[[Iterable[int]], list[Source]]  # Opens those of these indexes.
    dtypes: set[np.dtype]
    weights: int  # How many there are in one snapshot.
    is_ordinary: bool = False
    has_gaps: bool = False  # Whether some stored average lacks some of the weights.

    @property
    def step(self) -> int:
        return self.snapshots[-1][1]


def open_run(
    directory: PathLike, step: int | None, like: PyTree, item: str | None, tracked: Tracked
) -> Run:
    folder = _folder.located(directory)
    if (folder / _folder.MANIFEST).exists():
        if item is not None or tracked is not None:
            raise ValueError(f"{folder} is a Tracker's, which needs no `item` or `tracked`.")
        return _trackers(folder, step)
    if not (paths := finished_steps(folder) if folder.is_dir() else {}):
        raise FileNotFoundError(
            f"{folder} has no {_folder.MANIFEST} and no checkpoints. Give a posthoc.Tracker's "
            "folder, or a run's."
        )
    if odd := [each for each in paths if not isinstance(each, int) or each < 0]:
        raise ValueError(f"{paths[odd[0]]} is not named by a count of steps. Rename it.")
    steps = _up_to(step, list(paths), folder)
    raw = {each: as_far_as(like, open_model(paths[each], item)) for each in steps}
    check_alike(list(raw.values()), may_cast=True)
    refuse_quantised(list(raw.values()))
    return _ordinary(raw, tracked)


def _up_to(step: int | None, steps: list[int], folder: Location) -> list[int]:
    if step is not None and step not in steps:
        nearest = sorted(sorted(steps, key=lambda each: abs(each - step))[:4])
        raise ValueError(f"{folder} has no snapshot at step {step}. The nearest are {nearest}.")
    return [each for each in steps if step is None or each <= step]


def _trackers(folder: Location, step: int | None) -> Run:
    manifest, steps = _folder.read_manifest(folder), _folder.saved_steps(folder)
    if not steps:
        raise ValueError(f"{folder} holds no whole snapshot. Call tracker.save during training.")
    steps, count = _up_to(step, steps, folder), len(manifest.schedules)

    def sources(indexes: Iterable[int]) -> list[Source]:
        opened = functools.cache(lambda step: _folder.read_snapshot(folder, manifest, step))
        return [opened(steps[index // count])[index % count] for index in indexes]

    return Run(
        [(schedule, each) for each in steps for schedule in manifest.schedules],
        sources,
        {dtype for _, dtype in manifest.leaves.values()},
        sum(math.prod(shape) for shape, _ in manifest.leaves.values()),
    )


def _ordinary(raw: dict[int, Source], tracked: Tracked) -> Run:
    """The raw weights at each step, and the averages that were stored with them."""
    names = {} if tracked is None else tracked if isinstance(tracked, Mapping) else {None: tracked}
    trees = {step: stored_tree(source.path) for step, source in raw.items()} if names else {}
    times, found, has_gaps = {step: step for step in raw}, [], False
    for name, decay in names.items():
        stored = {
            step: StoredAverage(tree, name, True)
            for step, tree in trees.items()
            if step == max(raw) or has_ema(tree, name=name, check_order=False)
        }
        ages = {step: _age(each, resolve(decay), raw[step]) for step, each in stored.items()}
        start, *others = {step - age for step, age in ages.items()}
        if others or start < 0:
            # The names count something else, such as epochs or a loop's index. The average's own
            # count is of optimizer steps.
            if list(ages) != list(raw) or sorted(set(ages.values())) != list(ages.values()):
                raise ValueError(
                    f"The average in {raw[max(raw)].path.parent} was restarted: its steps are "
                    f"{ages}. Drop `tracked`."
                )
            times, start = ages, 0
        for step, each in stored.items():
            source, lacks = _aligned(each, raw[step])
            found.append((start_at(start, resolve(decay)), step, source))
            has_gaps |= lacks
    found = sorted([*found, *((RAW, *each) for each in raw.items())], key=lambda each: each[1])
    leaves = [leaf for *_, source in found for leaf in source.leaves.values()]
    return Run(
        [(schedule, times[step]) for schedule, step, _ in found],
        lambda indexes: [found[index][2] for index in indexes],
        {leaf.dtype for leaf in leaves},
        sum(math.prod(leaf.shape) for leaf in raw[max(raw)].leaves.values()),
        is_ordinary=True,
        has_gaps=has_gaps,
    )


def _age(stored: StoredAverage, schedule: Schedule, source: Source) -> int:
    """The average's step. Its last rate is stored too, and shows a wrong schedule."""
    state: Any = stored.state
    age, rate = int(state.ema_step.read()), float(state.ema_rate.read())
    expected = float64_rates(schedule, age - 1, age)[0] if age else rate
    if not math.isclose(rate, expected, rel_tol=1e-3):
        raise ValueError(
            f"The average in {source.path} last used a decay of {1 - rate:.6g}, but {schedule} has "
            f"{1 - expected:.6g} there. Pass the run's own as `tracked`: `ema(...).schedule`."
        )
    return age


def _aligned(stored: StoredAverage, raw: Source) -> tuple[Source, bool]:
    """The average by the paths of the raw weights, and whether it lacks some of the weights."""
    averaged = unboxed(stored.averaged)
    for above in [(), *((key,) for key in WEIGHTS)]:  # Beside statistics, the weights have a key.
        leaves = {(*above, *path): leaf for path, leaf in averaged.items()}
        if leaves.keys() <= raw.leaves.keys():
            return Source(raw.path, leaves), len(stored.weights()) > len(averaged)
    raise ValueError(
        f"The average in {raw.path} has leaves that `item` lacks. Choose all the weights."
    )
