"""The snapshot folder, which is a stored format.

posthoc.json     the format's version, the schedules' configs, the leaves' paths and shapes
step_<n>/        an Orbax checkpoint: {schedule index: {leaf index: array}}
undecided/       step 0 of a restarted script, until its next save shows if it began anew
abandoned/       snapshots of a history that the run has left
"""

import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours.
import json
import re
import threading
import uuid
import weakref
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ema_jax._files import conventions
from ema_jax._files.formats import ORBAX
from ema_jax._files.mix.mix import Source
from ema_jax._files.storage import bucket
from ema_jax._files.storage.commits import in_writing_order, remove, write_text
from ema_jax._files.storage.files import check_version, parsing
from ema_jax._files.storage.listing import Folder, exists, read_json
from ema_jax._files.storage.locations import Location, PathLike, absolute, is_remote, location
from ema_jax._paths import Path
from ema_jax.schedules import Schedule, from_config, to_config

MANIFEST = conventions.TRACKER_MANIFEST
UNDECIDED = "undecided"
VERSION = 1

# This process's writers by folder, so that a reader can wait for a save in flight.
writers: weakref.WeakKeyDictionary[Any, Location] = weakref.WeakKeyDictionary()


def _wait_for_all() -> None:
    for writer in list(writers):
        writer.wait_until_finished()


# A private call. Orbax needs thread pools, which are shut by the time that plain `atexit` runs, so
# the last snapshot would be lost. See https://github.com/python/cpython/issues/86813
threading._register_atexit(_wait_for_all)  # pyright: ignore[reportAttributeAccessIssue]


class Manifest(NamedTuple):
    schedules: tuple[Schedule, ...]
    leaves: dict[Path, tuple[tuple[int, ...], np.dtype]]  # Shape and saved dtype, in saved order.
    left_out: tuple[Path, ...]  # By the mask.


def located(directory: PathLike) -> Location:
    """The folder, once this process's saves into it have ended."""
    folder = absolute(location(directory))
    for writer in [writer for writer, path in writers.items() if path == folder]:
        writer.wait_until_finished()
    return folder


def write_manifest(folder: Location, manifest: Manifest) -> None:
    content = {
        "version": VERSION,
        "schedules": [to_config(schedule) for schedule in manifest.schedules],
        "leaves": [
            {"path": path, "shape": shape, "dtype": dtype.name}
            for path, (shape, dtype) in manifest.leaves.items()
        ],
        "left_out": manifest.left_out,
    }
    write_text(folder / MANIFEST, json.dumps(content) + "\n")


def read_manifest(folder: Location) -> Manifest:
    file = folder / MANIFEST
    if not exists(file):
        raise FileNotFoundError(f"{folder} has no {MANIFEST}. Give a posthoc.Tracker's folder.")
    with parsing(file):
        content = read_json(file)
        check_version(file, content, VERSION)
        leaves = {
            tuple(leaf["path"]): (tuple(leaf["shape"]), jnp.dtype(leaf["dtype"]))
            for leaf in content["leaves"]
        }
        schedules = tuple(map(from_config, content["schedules"]))
        return Manifest(schedules, leaves, tuple(map(tuple, content["left_out"])))


def snapshot_path(folder: Location, step: int) -> Location:
    return folder / f"step_{step}"


def saved_steps(folder: Location) -> list[int]:
    """The steps of whole snapshots."""
    matches = (re.fullmatch(r"step_(0|[1-9][0-9]*)", name) for name in Folder(folder).visible)
    return sorted(int(match[1]) for match in matches if match and is_whole(folder / match[0]))


def is_whole(snapshot: Location) -> bool:
    """Orbax names a local folder only when it is complete, and on a bucket adds a file."""
    return exists(snapshot / conventions.ORBAX_COMMIT_FILE if is_remote(snapshot) else snapshot)


def read_mark(snapshot: Location) -> int | None:
    """The trail's checksum at a snapshot."""
    return (read_json(snapshot / conventions.ORBAX_STEP_FILE).get("custom_metadata") or {}).get(
        "mark"
    )


def read_snapshot(folder: Location, manifest: Manifest, step: int) -> list[Source]:
    """Each schedule's snapshot at one step, with its leaves unread."""
    snapshot = Folder(snapshot_path(folder, step))
    if not ORBAX.recognises(snapshot):
        raise ValueError(f"Orbax cannot read {snapshot.path}. Move it out of the folder.")
    stored = ORBAX.open(snapshot)
    sources = []
    for schedule in range(len(manifest.schedules)):
        numbered = stored.tree().get(str(schedule), {})
        leaves = [numbered[key] for key in sorted(numbered, key=int)]
        if [(leaf.shape, leaf.dtype.numpy) for leaf in leaves] != list(manifest.leaves.values()):
            raise ValueError(
                f"{stored.path} does not hold the leaves that {MANIFEST} lists. Move it out of "
                "the folder."
            )
        sources.append(
            Source(
                stored.path,
                dict(zip(manifest.leaves, leaves, strict=True)),
                masked=manifest.left_out,
                is_trained_part=True,
                check_unchanged=stored.check_unchanged,
            )
        )
    return sources


def abandon(folder: Location, steps: list[int]) -> Location:
    """Moves snapshots aside, latest first, so that a crash leaves the start of one history."""
    aside = folder / "abandoned" / f"from_{steps[0]}_{uuid.uuid4().hex[:8]}"
    write_manifest(aside, read_manifest(folder))
    for step in reversed(steps):
        _move(snapshot_path(folder, step), snapshot_path(aside, step))
    return aside


def decide(folder: Location, began_anew: bool) -> None:
    """Makes the undecided snapshot step 0, or drops it: no run went on from those weights."""
    if began_anew:
        _move(folder / UNDECIDED, snapshot_path(folder, 0))
    if exists(folder / UNDECIDED):
        remove(folder / UNDECIDED)


def _move(snapshot: Location, target: Location) -> None:
    if not is_remote(snapshot):
        snapshot.rename(target)
        return
    # A bucket moves file by file. At every moment, each side is whole or has no commit file.
    for names in in_writing_order(Folder(snapshot).all_files()):
        for name in names:
            bucket.copy_object(snapshot / name, target / name)
    remove(snapshot)
