"""Carrying out a recipe that has an output, alone or with the work shared among processes."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ema_jax._files.checks.output import is_our_folder
from ema_jax._files.formats import SAFETENSORS
from ema_jax._files.formats.base import Result
from ema_jax._files.mix.mix import Mix
from ema_jax._files.outputs import warn_of_suffix
from ema_jax._files.recipe import Recipe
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


def write(prepare: Callable[[], Recipe], processes: Processes = ALONE) -> Recipe | None:
    """Writes an output. Every process calls this, and the first gets the recipe.

    The others take a share of a folder if they all see the inputs and the first one's draft.

    Args:
        prepare: Plans and checks the recipe.
        processes: Those of the job.
    """
    is_first = processes.index == 0
    recipe = processes.in_each(prepare if is_first else lambda: _if_visible(prepare))
    with _progress_of(recipe if is_first else None, processes):
        if processes.gather(recipe and recipe.writes_a_folder)[0]:
            _write_folder(recipe, processes)
        else:
            processes.in_first(lambda: _write_file(recipe))
    return recipe if is_first else None


def write_models(files: Mapping[PathLike, Mix], metadata: Mapping[str, str]) -> None:
    """Writes safetensors files that have no record. None is replaced until all are written."""
    for path in files:
        if names_a_folder(path) or is_folder(location(path)):
            raise IsADirectoryError(f"{path} is a folder, where a file's name is needed. Add one.")
        warn_of_suffix(location(path), SAFETENSORS)
    with drafting(*files) as drafts:
        for draft, mix in zip(drafts, files.values(), strict=True):
            result = Result(mix, {path: path for path in mix.types}, metadata=metadata)
            mix.progress.total = result.nbytes
            with mix.progress.shown("Writing"):
                SAFETENSORS.write(draft, result, None)
            mix.check_unchanged()


def _if_visible(prepare: Callable[[], Recipe]) -> Recipe | None:
    """This host's disk may lack the inputs, or hold only its own part of them."""
    with contextlib.suppress(OSError, ValueError):
        return prepare()
    return None


def _progress_of(
    recipe: Recipe | None, processes: Processes
) -> contextlib.AbstractContextManager[None]:
    if recipe is None:
        return contextlib.nullcontext()
    progress = recipe.final_mix.progress
    progress.total = recipe.result.nbytes
    if recipe.template is not None and recipe.writes_a_folder:
        progress.total += sum(span.size for span in recipe.template.all_side_files().values())
        progress.total //= processes.count
    return progress.shown("Writing")


def _write_to(draft: Draft, recipe: Recipe) -> None:
    draft = dataclasses.replace(draft, progress=recipe.final_mix.progress)
    recipe.format.write(draft, recipe.result, recipe.template)
    recipe.final_mix.check_unchanged()
    for checkpoint in recipe.inputs[-1:]:  # It gives the other files, even if it gives no weights.
        if checkpoint.path != recipe.final_mix.last.path:
            checkpoint.stored.check_unchanged()
    recipe.final_mix.warn_of_divergence()


def _write_file(recipe: Recipe | None) -> None:
    assert recipe is not None and recipe.output is not None
    with drafting(recipe.output.path) as (draft,):
        _write_to(draft, recipe)


def _write_folder(recipe: Recipe | None, processes: Processes) -> None:
    """The first process makes the draft and commits it. In between, all may write into it."""
    with contextlib.ExitStack() as until_committed:

        def start() -> str | None:
            assert recipe is not None and recipe.output is not None
            is_ours = is_our_folder if recipe.request.force else None
            path = until_committed.enter_context(
                filling(recipe.output.path, recipe.identity(), is_ours)
            )
            return path and str(path)

        path = processes.gather(processes.in_first(start))[0]
        if path is None:  # The same write was killed after its commit, and is now complete.
            return
        draft = location(path)
        share = _share(recipe, draft.parent / LOCK_FILE, processes)

        def write_own_share() -> None:
            if recipe is not None and (share is not None or processes.index == 0):
                _write_to(Draft(draft, share or Share()), recipe)

        processes.in_each(write_own_share)
        processes.in_first(until_committed.close)


def _share(recipe: Recipe | None, lock: Location, processes: Processes) -> Share | None:
    """This process's share, if there are several and all see the same storage."""
    if processes.count == 1:
        return None
    views = processes.gather(
        processes.in_each(lambda: recipe and exists(lock) and recipe.identity())
    )
    if views.count(views[0]) < len(views):
        return None
    return Share(processes.index, processes.count)
