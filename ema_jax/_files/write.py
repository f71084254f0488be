"""Carrying out a plan that has an output, alone or with the work shared among processes."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ema_jax._files.formats import SAFETENSORS
from ema_jax._files.formats.base import Result
from ema_jax._files.mix.mix import Mix
from ema_jax._files.outputs import check_suffix
from ema_jax._files.plan import Plan
from ema_jax._files.storage.commits import drafting, filling
from ema_jax._files.storage.drafts import LOCK_FILE, Draft, Share
from ema_jax._files.storage.listing import exists, is_folder
from ema_jax._files.storage.locations import Location, PathLike, location, names_a_folder

Value = TypeVar("Value")


class Processes:
    """One process alone. `checkpoint` has a subclass for those of a `jax.distributed` job."""

    index = 0
    count = 1

    def in_each(self, action: Callable[[], Value]) -> Value:
        """Acts, then waits for the others. An error in any process is raised in all."""
        return action()

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, which must be small and fit JSON."""
        return [value]

    def in_first(self, action: Callable[[], Value]) -> Value | None:
        """Acts in one process, while the others wait."""
        return self.in_each(action if self.index == 0 else lambda: None)


ALONE = Processes()


def write(prepare: Callable[[], Plan], processes: Processes = ALONE) -> Plan | None:
    """Writes an output. Every process calls this, and the first gets the plan.

    The others take a share of a folder if they all see the inputs and the first one's draft.

    Args:
        prepare: Plans and checks the plan.
        processes: Those of the job.
    """
    is_first = processes.index == 0
    plan = processes.in_each(prepare if is_first else lambda: _if_visible(prepare))
    with _progress_of(plan if is_first else None, processes):
        if processes.gather(plan and plan.writes_a_folder)[0]:
            _write_folder(plan, processes)
        else:
            processes.in_first(lambda: _write_file(plan))
    return plan if is_first else None


def write_models(files: Mapping[PathLike, Mix], metadata: Mapping[str, str]) -> None:
    """Writes safetensors files that have no record. None is replaced until all are written."""
    for path in files:
        if names_a_folder(path) or is_folder(location(path)):
            raise IsADirectoryError(f"{path} is a folder, where a file's name is needed. Add one.")
        check_suffix(location(path), SAFETENSORS)
    with drafting(*files) as drafts:
        for draft, mix in zip(drafts, files.values(), strict=True):
            result = Result(mix, {path: path for path in mix.types}, metadata=metadata)
            mix.progress.total = result.nbytes
            with mix.progress.shown("Writing"):
                SAFETENSORS.write(draft, result, None)
            mix.check_unchanged()


def _if_visible(prepare: Callable[[], Plan]) -> Plan | None:
    """This host's disk may lack the inputs, or hold only its own part of them."""
    with contextlib.suppress(OSError, ValueError):
        return prepare()
    return None


def _progress_of(
    plan: Plan | None, processes: Processes
) -> contextlib.AbstractContextManager[None]:
    if plan is None:
        return contextlib.nullcontext()
    progress = plan.mix.progress
    progress.total = plan.result.nbytes
    if plan.template is not None and plan.writes_a_folder:
        progress.total += sum(span.size for span in plan.template.all_side_files().values())
        progress.total //= processes.count
    return progress.shown("Writing")


def _write_to(draft: Draft, plan: Plan) -> None:
    draft = dataclasses.replace(draft, progress=plan.mix.progress)
    plan.format.write(draft, plan.result, plan.template)
    plan.mix.check_unchanged()
    for checkpoint in plan.inputs[-1:]:  # It gives the other files, even if it gives no weights.
        if checkpoint.path != plan.mix.last.path:
            checkpoint.stored.check_unchanged()
    plan.mix.check_not_diverged()


def _write_file(plan: Plan | None) -> None:
    assert plan is not None and plan.output is not None
    with drafting(plan.output.path) as (draft,):
        _write_to(draft, plan)


def _write_folder(plan: Plan | None, processes: Processes) -> None:
    """The first process makes the draft and commits it. In between, all may write into it."""
    with contextlib.ExitStack() as until_committed:

        def start() -> str | None:
            assert plan is not None and plan.output is not None
            is_ours = plan.may_replace if plan.request.force else None
            path = until_committed.enter_context(
                filling(plan.output.path, plan.identity(), is_ours)
            )
            return path and str(path)

        path = processes.gather(processes.in_first(start))[0]
        if path is None:  # The same write was killed after its commit, and is now complete.
            return
        draft = location(path)
        share = _share(plan, draft.parent / LOCK_FILE, processes)

        def write_own_share() -> None:
            if plan is not None and (share is not None or processes.index == 0):
                _write_to(Draft(draft, share or Share()), plan)

        processes.in_each(write_own_share)
        processes.in_first(until_committed.close)


def _share(plan: Plan | None, lock: Location, processes: Processes) -> Share | None:
    """This process's share, if there are several and all see the same storage."""
    if processes.count == 1:
        return None
    views = processes.gather(processes.in_each(lambda: plan and exists(lock) and plan.identity()))
    if views.count(views[0]) < len(views):
        return None
    return Share(processes.index, processes.count)
