"""What a folder offers to rebuild from: a Tracker's snapshots, or ordinary checkpoints."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ema_jax._base import PyTree
from ema_jax._storage import (
    Location,
    PathLike,
    Source,
    finished_steps,
    open_model,
)
from ema_jax.checkpoint import as_far_as, check_alike, refuse_quantised
from ema_jax.posthoc import _folder
from ema_jax.posthoc._fit import Snapshot
from ema_jax.posthoc._ordinary import Tracked, snapshots_in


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
    if not isinstance(directory, str | os.PathLike):
        raise TypeError("`directory` must be a run's folder. For a list, use checkpoint.average.")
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
    found, has_gaps = snapshots_in(raw, tracked)
    return Run(
        [snapshot for snapshot, _ in found],
        lambda indexes: [found[index][1] for index in indexes],
        {leaf.dtype for _, source in found for leaf in source.leaves.values()},
        sum(math.prod(leaf.shape) for leaf in found[-1][1].leaves.values()),
        is_ordinary=True,
        has_gaps=has_gaps,
    )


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
