"""What a folder offers to rebuild from: a Tracker's snapshots, or ordinary checkpoints."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ema_jax._files.checkpoints import open_checkpoints
from ema_jax._files.checks import check
from ema_jax._files.dtypes import DType, dtype_of
from ema_jax._files.mix.mix import Source
from ema_jax._files.models import check_takes_all
from ema_jax._files.plan import Plan as FilePlan
from ema_jax._files.plan import Request
from ema_jax._files.planning import plan_models
from ema_jax._files.runs import list_run, no_steps
from ema_jax._files.storage.listing import exists
from ema_jax._files.storage.locations import Location, PathLike
from ema_jax._files.stored_averages import check_not_schedule_free
from ema_jax._paths import PyTree
from ema_jax.checkpoint._like import restrict_to
from ema_jax.posthoc import _folder
from ema_jax.posthoc._fit import Snapshot
from ema_jax.posthoc._ordinary import Tracked, raw_weights, replaced_copies, snapshots_in


class Run(NamedTuple):
    """A folder's snapshots, up to one step."""

    snapshots: list[Snapshot]  # In order of their steps.
    sources: Callable[[Iterable[int]], list[Source]]  # Opens the snapshots at these indexes.
    dtypes: set[DType]  # Of all the stored leaves.
    weights: int  # The number of weights in one snapshot.
    file_plan: FilePlan | None = None  # For ordinary checkpoints: how each one's weights are taken.
    has_gaps: bool = False  # Whether some stored average lacks some of the weights.
    has_foreign: bool = False  # Whether other code kept one of the stored averages.

    @property
    def is_ordinary(self) -> bool:
        """Whether these are ordinary checkpoints, and not a Tracker's."""
        return self.file_plan is not None

    @property
    def step(self) -> int:
        """The step of the last snapshot, at which targets are rebuilt."""
        return self.snapshots[-1][1]


def open_run(
    directory: PathLike,
    step: int | None,
    like: PyTree,
    tracked: Tracked,
    request: Request,
    match: str | None = None,
) -> Run:
    """Lists the snapshots in a folder of either kind. The arguments are as for `rebuild`."""
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(
            "`directory` must be a run's folder. For a list of checkpoints, use checkpoint.average."
        )
    folder = _folder.located(directory)
    if not exists(folder / _folder.MANIFEST):
        return _ordinary_run(_checkpoints_by_step(folder, step, match), like, tracked, request)
    if request.item is not None or tracked is not None or match is not None:
        raise ValueError(
            f"{folder} is a Tracker's folder, which needs no `item`, `tracked` or --match. Leave "
            "them out."
        )
    return _tracker_run(folder, step)


def _ordinary_run(
    paths: dict[int, Location], like: PyTree, tracked: Tracked, request: Request
) -> Run:
    inputs = open_checkpoints(paths.values())
    models = [restrict_to(like, raw_weights(each, request.item, tracked)) for each in inputs]
    if request.item is None:
        check_not_schedule_free(inputs[-1])
    if like is None and tracked is None:
        check_takes_all(models[-1])
    # The coefficients are not known yet, so this checks that any of them could be summed.
    only_the_last = [0] * (len(paths) - 1) + [1]
    request = dataclasses.replace(request, may_cast=True)
    replaced = replaced_copies(models[-1], tracked)
    file_plan = check(plan_models(models, only_the_last, request, list(paths), replaced=replaced))
    found, has_gaps, has_foreign = snapshots_in(
        dict(zip(paths, file_plan.models, strict=True)), tracked
    )
    sources = [source for _, source in found]
    return Run(
        snapshots=[snapshot for snapshot, _ in found],
        sources=lambda indexes: [sources[index] for index in indexes],
        dtypes={leaf.dtype for source in sources for leaf in source.leaves.values()},
        weights=sum(leaf.size for leaf in sources[-1].leaves.values()),
        file_plan=file_plan,
        has_gaps=has_gaps,
        has_foreign=has_foreign,
    )


def _checkpoints_by_step(
    folder: Location, last: int | None, match: str | None
) -> dict[int, Location]:
    """The finished checkpoints up to the last, by the number in their names."""
    run = list_run(folder, match)
    if not run.finished:
        raise ValueError(
            f"{folder} has no {_folder.MANIFEST} and no checkpoints. {no_steps(folder, match)}"
        )
    paths = {}
    for number, path in run.finished.items():
        if not isinstance(number, int) or number < 0:
            raise ValueError(
                f"{path} is not named by a count of steps. Rename it, so that its number is a "
                "whole number from 0 up."
            )
        paths[number] = path
    steps = _up_to(last, list(paths), folder)
    run.warn_of_gaps(until=steps[-1])
    return {step: paths[step] for step in steps}


def _tracker_run(folder: Location, step: int | None) -> Run:
    manifest = _folder.read_manifest(folder)
    saved_steps = _folder.saved_steps(folder)
    if not saved_steps:
        raise ValueError(f"{folder} holds no whole snapshot. Call tracker.save during training.")
    if saved_steps == [0]:
        raise ValueError(
            f"{folder} holds only step 0, which may be from before the run's weights were loaded. "
            "Call tracker.save after a step too."
        )
    steps = _up_to(step, saved_steps, folder)

    def sources(indexes: Iterable[int]) -> list[Source]:
        # One step's checkpoint holds a snapshot of every schedule, so open each step only once.
        open_step = functools.cache(functools.partial(_folder.read_snapshot, folder, manifest))
        opened = []
        for index in indexes:
            step_index, schedule_index = divmod(index, len(manifest.schedules))
            opened.append(open_step(steps[step_index])[schedule_index])
        return opened

    return Run(
        snapshots=[(schedule, each) for each in steps for schedule in manifest.schedules],
        sources=sources,
        dtypes={dtype_of(dtype) for _, dtype in manifest.leaves.values()},
        weights=sum(math.prod(shape) for shape, _ in manifest.leaves.values()),
    )


def _up_to(last: int | None, steps: list[int], folder: Location) -> list[int]:
    """The steps up to `last`, which must be one of them. None stands for all."""
    if last is None:
        return steps
    if last not in steps:
        by_distance = sorted(steps, key=lambda step: abs(step - last))
        nearest = sorted(by_distance[:4])
        raise ValueError(f"{folder} has no snapshot at step {last}. The nearest are {nearest}.")
    return [step for step in steps if step <= last]
