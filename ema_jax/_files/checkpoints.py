"""Opening and labelling checkpoints."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from ema_jax._files import conventions
from ema_jax._files.formats import ORBAX, format_of
from ema_jax._files.formats.base import Stored
from ema_jax._files.formats.unread import unreadable_error
from ema_jax._files.labels.files import unreadable_parts
from ema_jax._files.labels.keys import parts_of
from ema_jax._files.labels.layout import Layout
from ema_jax._files.labels.rules import label
from ema_jax._files.runs import is_run
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.files import MAX_DEPTH, too_deep
from ema_jax._files.storage.listing import Folder, existing, exists
from ema_jax._files.storage.locations import Location, PathLike, is_remote, location
from ema_jax._paths import name_of

_MOST_AXES = 32
_MOST_ELEMENTS = 2**56  # Not counting axes of length 0. NumPy makes no larger array, even empty.


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """What is stored, with its labels. Checkpoints with the same leaves share one layout."""

    stored: Stored
    layout: Layout

    @property
    def path(self) -> Location:
        return self.stored.path

    def step(self) -> int | None:
        """The step that it records itself, if it records exactly one."""
        for part in self.stored.walk():
            if not part.prefix and part.stored.metadata.get("step", "").isdecimal():
                return int(part.stored.metadata["step"])
        counters = self.layout.step_counters
        steps = {self.stored.leaves[path].read().item() for path in counters}
        return steps.pop() if len(steps) == 1 and min(steps) >= 0 else None


def open_checkpoints(paths: Iterable[PathLike]) -> list[Checkpoint]:
    """Opens and labels them. The steps of one run are labelled once, by the last."""
    locations = [location(path) for path in paths]
    *others, last = each_of(open_stored, locations, overlap=any(map(is_remote, locations)))
    layout = _labelled(last)
    return [
        Checkpoint(stored, layout if _has_same_tree(stored, last) else _labelled(stored))
        for stored in (*others, last)
    ]


def _labelled(stored: Stored) -> Layout:
    for path, leaf in stored.leaves.items():
        if len(name_of(path)) > MAX_DEPTH and len(parts_of(path)) > MAX_DEPTH:
            raise too_deep(stored.path)
        if len(leaf.shape) > _MOST_AXES or math.prod(filter(None, leaf.shape)) > _MOST_ELEMENTS:
            raise ValueError(
                f"{name_of(path)!r} in {stored.path} has a shape that no array can have. Restore "
                "the file from a copy."
            )
    return label(stored)


def open_checkpoint(path: PathLike) -> Checkpoint:
    return open_checkpoints([path])[0]


def open_stored(path: Location) -> Stored:
    """Lists all that a file or a folder holds."""
    entry = existing(path)
    if isinstance(entry, Folder) and is_run(entry):
        raise ValueError(
            f"{entry.path} is a run, not one checkpoint. Choose some of its steps with --last or "
            f"--all or, in Python, from checkpoint.steps({str(entry.path)!r})."
        )
    format = format_of(entry)
    if format is None:
        raise unreadable_error(entry)
    if is_remote(entry.path) and format.is_finished(entry) is False:
        raise ValueError(
            f"{entry.path} is unfinished: its writer has left no mark such as "
            f"{conventions.ORBAX_COMMIT_FILE}. Use another step."
        )
    if format is ORBAX and exists(entry.path.parent / conventions.TRACKER_MANIFEST):
        raise ValueError(
            f"{entry.path} is a Tracker's snapshot. Use posthoc.rebuild on its folder."
        )
    stored = format.open(entry)
    if not stored.leaves and (errors := unreadable_parts(stored)):
        raise next(iter(errors.values()))
    return stored


def _has_same_tree(first: Stored, second: Stored) -> bool:
    def parts(stored: Stored) -> list[Any]:
        return [(x.prefix, x.stored.format.has_wrappers, type(x.stored)) for x in stored.walk()]

    if first is second:
        return True
    return parts(first) == parts(second) and first.leaves.keys() == second.leaves.keys()
