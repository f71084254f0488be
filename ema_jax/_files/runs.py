"""Listing a run: which entries of its folder are its steps, and which of those are finished.

A run is the entries whose names differ only in progress and in metrics. File times are never used,
since copying changes them.
"""

import contextlib
import fnmatch
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ema_jax._files import conventions
from ema_jax._files.formats import FOLDER, SAFETENSORS, format_of, output_of_ours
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
    Order,
    StepNumber,
    glob_for,
    is_labelled_as_a_step,
    pattern_of,
    read_order,
    several_series,
)
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.files import Changed, File
from ema_jax._files.storage.listing import Entry, Folder, is_folder
from ema_jax._files.storage.locations import Location
from ema_jax._text import some_of, warn

_FLAX_FORMATS = "orbax", "orbax step", "msgpack"


class Step(NamedTuple):
    path: Location
    step: StepNumber
    finished: bool
    why: str  # For one that is not finished.


class Doubt(NamedTuple):
    text: str
    step: StepNumber | None = None  # If it matters only to a choice that spans this step.


class Run(NamedTuple):
    path: Location
    steps: list[Step]  # In order.
    doubts: list[Doubt]

    @property
    def finished(self) -> dict[StepNumber, Location]:
        return {each.step: each.path for each in self.steps if each.finished}

    def warn(self, start: float = -math.inf, until: float = math.inf) -> None:
        for text, step in self.doubts:
            if step is None or start <= step <= until:
                warn(text)


class _Candidate(NamedTuple):
    """A numbered entry that holds weights."""

    entry: Entry
    format: Format

    @property
    def name(self) -> str:
        return self.entry.path.name

    @property
    def is_flax_checkpoint(self) -> bool:
        return self.format.name in _FLAX_FORMATS

    @property
    def is_surely_a_model(self) -> bool:
        """False for the formats that a run's samples and logs may have too, such as .npz."""
        if isinstance(self.entry, Folder):
            return self.is_flax_checkpoint or bool(main_model_names(self.entry))
        return self.is_flax_checkpoint or bool(conventions.safetensors_name(self.name))


_Series: TypeAlias = list[_Candidate]


def list_run(path: Location, match: str | None = None) -> Run:
    """The steps in a folder. With `match`, the entries that fit that glob are the series."""
    folder = Folder(path)
    if not folder.entries and not is_folder(path):
        raise FileNotFoundError(
            f"There is no folder {path}. Name the folder that holds the run's checkpoints."
        )
    if folder.entries.keys() & {conventions.ORBAX_TREE_FILE, conventions.ORBAX_STEP_FILE}:
        return Run(path, [], [])  # One checkpoint, whose items may be numbered too.
    names = [x for x in _numbered(folder) if match is None or fnmatch.fnmatchcase(x, match)]
    candidates = _candidates(folder, names)
    series, doubts = (candidates, []) if match else _choose_series(candidates, path)
    if not series:
        return Run(path, [], [])

    numbers, order_doubts = _step_numbers(series, path, is_matched=match is not None)
    series.sort(key=lambda each: numbers[each.name])
    steps = [
        Step(each.entry.path, numbers[each.name], why is None, why or "")
        for each, why in zip(series, _why_unfinished(series, folder), strict=True)
    ]
    known = {each.name for each in candidates}
    empty = _steps_without_weights([x for x in names if x not in known], series, folder)
    steps = sorted([*steps, *empty], key=lambda each: each.step)
    for each in empty:
        if each is not steps[-1]:  # The newest may still be being written.
            text = (
                f"{each.path} is passed over, since it {each.why}. Restore or remove it, or choose "
                "steps on one side of it with --from or --until."
            )
            doubts.append(Doubt(text, each.step))
    return Run(path, steps, doubts + order_doubts)


def no_steps(path: Location, match: str | None = None) -> ValueError:
    """The error for a folder in which `list_run` found no finished step."""
    folder = Folder(path)
    numbered = _numbered(folder)
    if match and not fnmatch.filter(numbered, match):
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


def steps_in_names(paths: Sequence[Location]) -> list[StepNumber] | None:
    """The steps of checkpoints that the user listed, if their names make them one series."""
    while paths and len({path.name for path in paths}) == 1 and not is_numbered(paths[0].name):
        if paths[0].parent == paths[0]:
            return None
        paths = [path.parent for path in paths]  # Each is the same item or file of its step.
        if not all(is_step_name(path.name) for path in paths):
            return None
    stems = [_stem(path.name) for path in paths]
    if len({path.parent for path in paths}) != 1 or len(set(map(pattern_of, stems))) != 1:
        return None
    with contextlib.suppress(ValueError):
        order = read_order(
            stems, paths[0].parent, may_be_fractions=stems[0].startswith("checkpoint")
        )
        return None if order.doubt else order.steps
    return None


def is_numbered(name: str) -> bool:
    """Whether it has a digit, other than in a suffix such as `.h5`."""
    return bool(re.search(r"\d", conventions.without_suffix(name)))


def _stem(name: str) -> str:
    stem = conventions.without_suffix(name)
    return stem.removesuffix("-tmp") if conventions.BIG_VISION_STEP.fullmatch(stem) else stem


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
        x for x in _without_shards(folder) if is_numbered(x) and x not in conventions.UNFINISHED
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


def _choose_series(candidates: list[_Candidate], folder: Location) -> tuple[_Series, list[Doubt]]:
    """Narrows the series down to one. Each that a guess passes over is a doubt."""
    by_pattern: dict[tuple[str, bool], _Series] = {}
    for each in candidates:
        is_sure = each.is_surely_a_model or isinstance(each.entry, Folder)
        by_pattern.setdefault((pattern_of(_stem(each.name)), is_sure), []).append(each)
    remaining = list(by_pattern.values())

    def keep(is_kept: Callable[[_Series], bool]) -> None:
        nonlocal remaining
        if len(remaining) > 1:
            remaining = list(filter(is_kept, remaining)) or remaining

    keep(lambda series: series[0].name not in conventions.RESUME_FILES)
    keep(lambda series: not all(output_of_ours(each.entry) for each in series))
    unexplained = remaining
    keep(_has_default_names)
    keep(lambda series: not conventions.SAMPLE_WORDS.match(series[0].name))
    if any(len(series) > 1 for series in remaining):  # One stray model is no run.
        keep(lambda series: len(series) > 1 or is_labelled_as_a_step(_stem(series[0].name)))
    keep(lambda series: not conventions.OUTPUT_WORDS.match(series[0].name))
    # The format that samples never have wins, but not with one file over a whole run.
    longest = max(map(len, remaining), default=0)
    if any(_has_a_sure_model(series) and len(series) >= min(longest, 2) for series in remaining):
        keep(_has_a_sure_model)

    if len(remaining) > 1:
        first, second = (series[0].name for series in remaining[:2])
        raise several_series(folder, first, second, _glob(remaining[0]))
    chosen = remaining[0] if remaining else []
    doubts = [
        Doubt(
            f"In {folder}, names such as {chosen[-1].name} are taken for the run's steps, and "
            f"{some_of(each.name for each in series)} passed over. To choose, use --match, as in "
            f"--match {_glob(chosen)!r}."
        )
        for series in unexplained
        if series is not chosen
    ]
    return chosen, doubts


def _glob(series: _Series) -> str:
    stem = _stem(series[0].name)
    return glob_for(stem, suffix=series[0].name.removeprefix(stem))


def _has_a_sure_model(series: _Series) -> bool:
    return any(each.is_surely_a_model for each in series)


def _has_default_names(series: _Series) -> bool:
    pattern = pattern_of(_stem(series[0].name))
    if pattern in conventions.DEFAULT_FLAX_SERIES:
        return any(each.is_flax_checkpoint for each in series)
    return pattern in conventions.DEFAULT_SERIES


def _step_numbers(
    series: _Series, folder: Location, is_matched: bool
) -> tuple[dict[str, StepNumber], list[Doubt]]:
    by_pattern: dict[str, _Series] = {}  # Only `--match` puts several patterns in one series.
    for each in series:
        by_pattern.setdefault(pattern_of(_stem(each.name)), []).append(each)
    numbers: dict[str, StepNumber] = {}
    doubts = []
    for alike in by_pattern.values():
        stems = [_stem(each.name) for each in alike]
        stem, count = Counter(stems).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{folder} holds {stem} twice, so it is unclear. Choose with --match.")
        order = _read_order(stems, alike[0], folder, is_matched)
        numbers |= zip((each.name for each in alike), order.steps, strict=True)
        if order.doubt:
            doubts.append(Doubt(order.doubt))
    step, count = Counter(numbers.values()).most_common(1)[0]
    if count > 1:
        names = " and ".join(name for name, number in numbers.items() if number == step)
        raise ValueError(f"In {folder}, the order of {names} is unclear. Narrow --match.")
    return numbers, doubts


def _read_order(stems: list[str], first: _Candidate, folder: Location, is_matched: bool) -> Order:
    # Flax's steps may be fractions, and `checkpoint` is its prefix, whatever the format.
    may_be_fractions = first.is_flax_checkpoint or stems[0].startswith("checkpoint")
    return read_order(stems, folder, may_be_fractions=may_be_fractions, is_matched=is_matched)


def _steps_without_weights(names: list[str], series: _Series, folder: Folder) -> list[Step]:
    """The entries that are named as the series is, and hold nothing that is read."""
    stems = [_stem(each.name) for each in series]
    found = []
    for name in names:
        entry = folder.entries[name]
        stem = _stem(name)
        if stem in stems or pattern_of(stem) != pattern_of(stems[-1]):
            continue
        with contextlib.suppress(ValueError):  # Then it is of another series.
            alike = [each for each in stems if pattern_of(each) == pattern_of(stem)]
            step = _read_order([*alike, stem], series[0], folder.path, False).steps[-1]
            found.append(Step(entry.path, step, False, "holds no weights that are read"))
    return found


def _why_unfinished(series: _Series, folder: Folder) -> list[str | None]:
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
    if newest_lacks_it and not output_of_ours(series[-1].entry):
        reasons[-1] = f"it has no {conventions.TRAINER_STATE_FILE} yet"
    return reasons
