"""Whether an output can be written, and spares every checkpoint."""

import contextlib
import os
from collections.abc import Sequence

from ema_jax._files import conventions
from ema_jax._files.formats import SAFETENSORS, is_ours
from ema_jax._files.formats.base import Stored
from ema_jax._files.formats.folder import is_step_name, main_model_names
from ema_jax._files.outputs import Output
from ema_jax._files.plan import Plan
from ema_jax._files.runs import is_numbered, list_run
from ema_jax._files.storage import bucket
from ema_jax._files.storage.commits import check_is_free
from ema_jax._files.storage.files import File
from ema_jax._files.storage.listing import Folder, entry_at, exists, is_folder
from ema_jax._files.storage.locations import Location, absolute, is_remote
from ema_jax._paths import name_of


def check_output(plan: Plan, output: Output) -> None:
    inputs = [checkpoint.stored for checkpoint in plan.inputs]
    check_spares_inputs(output.path, inputs)
    holds_an_input = any(absolute(output.path) in absolute(x.path).parents for x in inputs)
    if plan.request.force and holds_an_input:
        raise ValueError(f"The output {output.path} holds an input. Choose another name.")
    if plan.writes_a_folder:
        check_is_free(output.path, plan.may_replace if plan.request.force else None)
    else:
        _check_file(output, plan.request.may_replace_any_file)
    if output.holds == "model" and output.format is not SAFETENSORS:
        for path, each in plan.mix.types.items():
            if each.dtype.kind == "V":
                raise ValueError(
                    f"{output.format.name} cannot hold {name_of(path)!r}, which is {each.dtype}. "
                    "Write safetensors."
                )
    plan.format.check(plan.result, plan.template)


def _check_file(output: Output, may_replace_any: bool) -> None:
    if output.is_named_a_folder:
        raise ValueError(
            f"The output {output.path}/ names a folder, but {output.format.name} is one file. "
            "Drop the /."
        )
    if is_folder(output.path):
        raise ValueError(f"The output {output.path} is a folder that exists. Choose another name.")
    earlier = entry_at(output.path)
    if isinstance(earlier, File) and earlier.size and not (may_replace_any or is_ours(earlier)):
        raise ValueError(
            f"The output {output.path} is a file that exists, and has no record of ema-jax's. "
            "Choose another name or, to replace it, use --force."
        )


def check_spares_inputs(output: Location, checkpoints: Sequence[Stored]) -> None:
    """Refuses to replace an input, another checkpoint of their run, or a file within either."""
    inputs = [stored.path for stored in checkpoints]
    # Such as the shards beside an index.
    files = (x.path for stored in checkpoints for part in stored.walk() for x in part.stored.files)
    target = absolute(output)
    is_taken = exists(target)
    is_read = any(_changes(target, is_taken, absolute(path)) for path in inputs)
    if is_read or (is_taken and any(_is_same_file(target, absolute(path)) for path in files)):
        raise ValueError(
            f"The output {output} is also an input, or lies in one. Choose another name."
        )
    # An input may be one item or file of a step. A name is weak evidence of that, so it only
    # protects what exists already.
    their_steps = set(inputs)
    if is_taken:
        their_steps |= _steps_around(inputs)
    for run in {absolute(step.parent) for step in their_steps}:
        if not _may_be_in_a_step(target, run):
            continue
        steps = set(map(absolute, _steps_in(run)))
        is_their_run = not steps.isdisjoint(map(absolute, their_steps))
        if is_their_run and any(_changes(target, is_taken, step) for step in steps):
            raise ValueError(
                f"The output {output} is one of the run's checkpoints, or lies in one. "
                "Choose another name."
            )


def _steps_around(inputs: Sequence[Location]) -> set[Location]:
    """Those of the inputs' folders that are steps, by their names or by Orbax's file."""
    by_name = {path.parent for path in inputs if _is_named_as_part_of_a_step(path)}
    others = {path.parent for path in inputs} - by_name
    return by_name | {folder for folder in others if exists(folder / conventions.ORBAX_STEP_FILE)}


def _is_named_as_part_of_a_step(path: Location) -> bool:
    """True for `step_5/state` and `ep5/model.safetensors`, but not for `exp5/checkpoint-9`."""
    if conventions.has_main_stem(path.name):
        return True
    return is_step_name(path.parent.name) and not is_numbered(path.name)


def _may_be_in_a_step(target: Location, run: Location) -> bool:
    """A quick look, since listing a run's steps is slow."""
    is_in_a_bucket = is_remote(run) and bucket.split(run)[0]
    if run not in target.parents or (is_remote(target) and not is_in_a_bucket):
        return False
    name = target.relative_to(run).parts[0]
    return is_numbered(name) and exists(run / name)


def _changes(target: Location, is_taken: bool, checkpoint: Location) -> bool:
    """A model's folder may gain a new file. Any other would then be read as something else."""
    if checkpoint not in target.parents:
        return target == checkpoint
    return is_taken or not any(map(conventions.has_main_stem, main_model_names(Folder(checkpoint))))


def _is_same_file(target: Location, file: Location) -> bool:
    if is_remote(target) or is_remote(file):
        return target == file
    return os.path.samefile(target, file)


def _steps_in(folder: Location) -> list[Location]:
    with contextlib.suppress(ValueError, OSError):  # Then it is no run.
        return list(list_run(folder).finished.values())
    return []
