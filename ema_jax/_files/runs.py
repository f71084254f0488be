"""Listing a run: which entries of its folder are its steps, and which of those are finished.

A run is the checkpoints whose names share a pattern. File times are never used, since copying
changes them.
"""

import contextlib
import itertools
import math
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ema_jax._files import conventions
from ema_jax._files.formats import FOLDER, SAFETENSORS, format_of, is_ours
from ema_jax._files.formats.base import Format
from ema_jax._files.formats.folder import (
    is_named_as_a_step,
    is_step_name,
    lacks_index,
    main_model_names,
    may_hold_weights,
)
from ema_jax._files.formats.unread import unread_format
from ema_jax._files.step_names import (
    STEP,
    StepNumber,
    Unclear,
    fits,
    glob_for,
    pattern_of,
    step_at,
    steps_of,
)
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.files import Changed, File
from ema_jax._files.storage.listing import Entry, Folder, is_folder
from ema_jax._files.storage.locations import Location
from ema_jax._text import some_of, warn


class Step(NamedTuple):
    path: Location
    step: StepNumber
    finished: bool
    why: str  # For one that is not finished.


class Run(NamedTuple):
    path: Location
    steps: list[Step]  # In order.

    @property
    def finished(self) -> dict[StepNumber, Location]:
        return {each.step: each.path for each in self.steps if each.finished}

    def warn_of_gaps(self, start: float = -math.inf, until: float = math.inf) -> None:
        """Of the steps that hold nothing to read. The newest may still be being written."""
        for each in self.steps[:-1]:
            if each.why == _EMPTY and start <= each.step <= until:
                warn(f"{each.path} is passed over, since it {each.why}.")


_EMPTY = "holds no weights that are read"


class _Candidate(NamedTuple):
    """A numbered entry that holds weights."""

    entry: Entry
    format: Format

    @property
    def name(self) -> str:
        return self.entry.path.name


def list_run(path: Location, match: str | None = None) -> Run:
    """The steps in a folder. With `match`, the entries that fit that glob are the run."""
    folder = Folder(path)
    if not folder.entries and not is_folder(path):
        raise FileNotFoundError(
            f"There is no folder {path}. Name the folder that holds the run's checkpoints."
        )
    if folder.entries.keys() & {conventions.ORBAX_TREE_FILE, conventions.ORBAX_STEP_FILE}:
        return Run(path, [])  # One checkpoint, whose items may be numbered too.
    names = [name for name in _numbered(folder) if match is None or fits(name, match)]
    candidates = _candidates(folder, names)
    series = _without_our_outputs(candidates, folder)
    patterns = {pattern_of(each.name) for each in series}
    others = set(names) - {each.name for each in candidates}
    empty = [name for name in names if name in others and pattern_of(name) in patterns]

    numbers = _step_numbers([*(each.name for each in series), *empty], path, match)
    series.sort(key=lambda each: numbers[each.name])
    steps = [
        Step(each.entry.path, numbers[each.name], why is None, why or "")
        for each, why in zip(series, _why_unfinished(series, folder), strict=True)
    ]
    steps += [Step(path / name, numbers[name], False, _EMPTY) for name in empty]
    return Run(path, sorted(steps, key=lambda each: each.step))


def _without_our_outputs(candidates: list[_Candidate], folder: Folder) -> list[_Candidate]:
    """Those count only where there is nothing else, as in the folder that `follow` keeps."""

    def is_output(each: _Candidate) -> bool:
        found = is_ours(each.entry)
        if isinstance(each.entry, File):
            each.entry.close()
        return found

    if len(candidates) < 2:
        return candidates
    are_ours = each_of(is_output, candidates, overlap=folder.is_remote)
    return [x for x, is_one in zip(candidates, are_ours, strict=True) if not is_one] or candidates


def _step_numbers(names: list[str], folder: Location, match: str | None) -> dict[str, StepNumber]:
    by_pattern: dict[str, list[str]] = {}
    for name in names:
        by_pattern.setdefault(pattern_of(name), []).append(name)
    series = sorted(by_pattern.values(), key=len, reverse=True)
    if len(series) > 1 and match is None:
        raise ValueError(
            f"{folder} holds several series, such as {series[0][0]} and {series[1][0]}. Choose one "
            f"with {' or '.join(_flag(glob_for(each)) for each in series[:2])}, or `match=`. If "
            "they are one run, give a glob that fits both."
        )
    numbers: dict[str, Any] = {}
    for alike in series:
        if match is not None and STEP in match:
            numbers |= {name: step_at(name, match) for name in alike}
            continue
        try:
            numbers |= zip(alike, steps_of(alike, is_one_run=match is not None), strict=True)
        except Unclear as unclear:
            raise ValueError(
                f"In {folder}, in names such as {' and '.join(alike[:2])}, {unclear}. Say which "
                f"are the run and where the step is, as in {_flag(unclear.glob)}, with * for "
                "anything else that varies within the run. Or list the checkpoints."
            ) from None
    for step, count in Counter(numbers.values()).most_common(1):
        if count > 1:
            alike = " and ".join(name for name, number in numbers.items() if number == step)
            raise ValueError(
                f"In {folder}, the order of {alike} is unclear, since both are step {step}. Choose "
                "one with --match, or list the checkpoints."
            )
    return numbers


def _flag(glob: str) -> str:
    return f"--match {shlex.quote(glob)}"


def steps_in_names(paths: Sequence[Location]) -> list[StepNumber] | None:
    """The steps of checkpoints that the user listed, if they are one series in one folder."""
    while paths and len({path.name for path in paths}) == 1 and not is_numbered(paths[0].name):
        if paths[0].parent == paths[0]:
            return None
        paths = [path.parent for path in paths]  # Each is the same item or file of its step.
        if not all(is_step_name(path.name) for path in paths):
            return None
    names = [path.name for path in paths]
    if len({path.parent for path in paths}) != 1 or len(set(map(pattern_of, names))) != 1:
        return None
    with contextlib.suppress(Unclear):
        return steps_of(names) if is_numbered(names[0]) else None
    return None


def no_steps(path: Location, match: str | None = None) -> ValueError:
    """The error for a folder in which `list_run` found no finished step."""
    folder = Folder(path)
    numbered = _numbered(folder)
    if match and not any(fits(name, match) for name in numbered):
        return ValueError(
            f"No entry of {path} with a number in its name matches {match!r}. It holds "
            f"{some_of(numbered or folder.visible) or 'nothing'}."
        )
    for name in numbered[-8:]:
        if error := unread_format(folder.entries[name]):
            return error
    for inner in itertools.islice(folder.subfolders().values(), 32):
        if _has_named_steps(inner):
            return steps_lie_within(path, inner.path)
    return ValueError(
        f"{path} holds 0 checkpoints that are finished and have a step in their names. Name the "
        "folder of the run's checkpoints, or list the checkpoints."
    )


def steps_lie_within(path: Location, inner: Location) -> ValueError:
    return ValueError(f"{path} holds no steps itself, but {inner} does. Name that folder.")


def is_run(folder: Folder) -> bool:
    """Whether it holds a run's steps, and is no checkpoint itself."""
    if conventions.FOLLOW_STATE_FILE in folder.entries:
        return True
    if len(main_model_names(folder)) == 1:
        return False
    if any(name in conventions.FILES_OF_ONE_CHECKPOINT for name in folder.entries):
        return False
    format = format_of(folder)
    if format is None or format.name == "orbax step":
        return False
    if _has_named_steps(folder):
        return True
    if is_named_as_a_step(folder.path.name):
        return False
    for name, inner in folder.subfolders().items():
        if name in conventions.RUN_FOLDERS and _has_named_steps(inner):
            raise steps_lie_within(folder.path, inner.path)
    # Otherwise numbers may be those of a model's parts, as in `text_encoder_2`.
    parts = _candidates(folder, _without_shards(folder)) if format is FOLDER else []
    return bool(parts) and all(is_numbered(each.name) for each in parts)


def run_at(path: Location, match: str | None = None) -> Run | None:
    """The run in this folder, if it is one, even with a final model beside its steps."""
    folder = Folder(path)
    if match is None and not (_has_named_steps(folder) or is_run(folder) or _has_a_series(folder)):
        return None
    run = list_run(path, match)
    if match is not None and not run.finished:
        raise no_steps(path, match)
    return run if run.finished else None


def is_numbered(name: str) -> bool:
    """Whether it has a digit, other than in a suffix such as `.h5`."""
    return bool(re.search(r"\d", conventions.without_suffix(name)))


def _has_named_steps(folder: Folder) -> bool:
    return any(_candidates(folder, [name]) for name in folder.visible if is_step_name(name))


def _has_a_series(folder: Folder) -> bool:
    """Whether it is a run with other files in it, such as our outputs, and has no own model."""
    is_marked = any(x in conventions.FILES_OF_ONE_CHECKPOINT for x in folder.visible)
    has_a_model = any(map(conventions.has_main_stem, folder.visible))
    if is_marked or has_a_model or is_step_name(folder.path.name):
        return False
    with contextlib.suppress(ValueError, FileNotFoundError):
        return len(list_run(folder.path).finished) > 1
    return False


def _numbered(folder: Folder) -> list[str]:
    return [
        name
        for name in _without_shards(folder)
        if is_numbered(name)
        and name not in conventions.UNFINISHED
        and name not in conventions.RESUME_FILES
    ]


def _without_shards(folder: Folder) -> list[str]:
    """As in a model folder, an index stands for all the safetensors files beside it."""
    parsed = {name: x for name in folder.visible if (x := conventions.safetensors_name(name))}
    if any(each.is_index for each in parsed.values()):
        return [name for name in folder.visible if name not in parsed or parsed[name].is_index]
    if shard := next(filter(conventions.is_shard, folder.visible), None):
        raise lacks_index(folder.path, shard)
    return list(folder.visible)


def _candidates(folder: Folder, names: list[str]) -> list[_Candidate]:
    def format_by_name(name: str) -> Format | None:
        entry = folder.entries[name]
        if isinstance(entry, File) and conventions.safetensors_name(name):
            return SAFETENSORS
        try:
            if isinstance(entry, Folder):
                return format_of(entry)
            with contextlib.closing(entry):
                return format_of(entry) if may_hold_weights(name) else None
        except (Changed, FileNotFoundError):  # The trainer has just rotated it away.
            return None

    formats = zip(names, each_of(format_by_name, names, overlap=folder.is_remote), strict=True)
    return [_Candidate(folder.entries[name], format) for name, format in formats if format]


def _why_unfinished(series: list[_Candidate], folder: Folder) -> list[str | None]:
    """For each step in order, None if it is finished."""

    def mark_of(each: _Candidate) -> bool | None:
        try:
            return each.format.is_finished(each.entry)
        except (Changed, FileNotFoundError):
            return False

    marks = each_of(mark_of, series, overlap=folder.is_remote)
    # A step with no sign either way is unfinished if others of its format are marked as whole.
    marking = {each.format.name for each, mark in zip(series, marks, strict=True) if mark}
    reasons: list[str | None] = []
    for each, mark in zip(series, marks, strict=True):
        is_finished = each.format.name not in marking if mark is None else mark
        reasons.append(None if is_finished else "its writer has not marked it as whole")

    # Older steps may have been pruned of this file, so its absence counts only for the newest.
    def has_trainer_state(each: _Candidate) -> bool:
        entry = each.entry
        return isinstance(entry, Folder) and conventions.TRAINER_STATE_FILE in entry.entries

    newest_lacks_it = list(map(has_trainer_state, series[-2:])) == [True, False]
    if newest_lacks_it and not is_ours(series[-1].entry):
        reasons[-1] = f"it has no {conventions.TRAINER_STATE_FILE} yet"
    return reasons
