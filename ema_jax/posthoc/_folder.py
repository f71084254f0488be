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
import orbax.checkpoint as ocp

from ema_jax._base import Path
from ema_jax._storage import (
    COMMIT_FILE,
    Location,
    PathLike,
    Source,
    absolute,
    is_remote,
    location,
    names_in,
    orbax_tree,
    remove,
    replacing,
)
from ema_jax.schedules import Schedule, from_config, to_config

MANIFEST = "posthoc.json"
UNDECIDED = "undecided"
VERSION = 1

# This process's writers by folder, so that a reader can wait for a save in flight.
writers: weakref.WeakKeyDictionary[Any, Location] = weakref.WeakKeyDictionary()


def _wait_for_all() -> None:
    for writer in list(writers):
        writer.wait_until_finished()


# The one private call. Orbax needs thread pools, which are shut by the time that plain `atexit`
# runs, so the last snapshot would be lost.
threading._register_atexit(_wait_for_all)  # pyright: ignore[reportAttributeAccessIssue]


class Manifest(NamedTuple):
    schedules: tuple[Schedule, ...]
    leaves: dict[Path, tuple[tuple[int, ...], np.dtype]]  # Shape and saved dtype, in saved order.
    left_out: tuple[Path, ...]


def located(directory: PathLike) -> Location:
    """The folder, once this process's saves into it have ended."""
    folder = absolute(location(directory))
    for writer in [writer for writer, path in writers.items() if path == folder]:
        writer.wait_until_finished()
    return location(folder)  # Anew, so that a bucket's listing has what was just saved.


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
    with replacing(folder / MANIFEST) as (draft,):
        draft.write_text(json.dumps(content) + "\n")


def read_manifest(folder: Location) -> Manifest:
    file = folder / MANIFEST
    if not file.exists():
        raise FileNotFoundError(f"{folder} has no {MANIFEST}. Give a posthoc.Tracker's folder.")
    try:
        content = json.loads(file.read_bytes())
        if content["version"] == VERSION:
            return Manifest(
                tuple(map(from_config, content["schedules"])),
                {
                    tuple(leaf["path"]): (tuple(leaf["shape"]), jnp.dtype(leaf["dtype"]))
                    for leaf in content["leaves"]
                },
                tuple(map(tuple, content["left_out"])),
            )
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{file} is damaged ({error!r}). Restore it from a copy.") from None
    raise ValueError(
        f"{file} has format version {content['version']!r}, and this ema-jax reads version "
        f"{VERSION}. Upgrade ema-jax."
    )


def snapshot_path(folder: Location, step: int) -> Location:
    return folder / f"step_{step}"


def saved_steps(folder: Location) -> list[int]:
    """The steps of whole snapshots."""
    matches = (re.fullmatch(r"step_(0|[1-9][0-9]*)", name) for name in names_in(folder))
    return sorted(int(match[1]) for match in matches if match and is_whole(folder / match[0]))


def is_whole(snapshot: Location) -> bool:
    """Orbax names a local folder only when it is complete, and on a bucket adds a file."""
    return (snapshot / COMMIT_FILE if is_remote(snapshot) else snapshot).exists()


def read_mark(snapshot: Location) -> int | None:
    """The trail's checksum at a snapshot."""
    with ocp.PyTreeCheckpointer() as checkpointer:
        metadata: Any = checkpointer.metadata(snapshot)
    return (metadata.custom_metadata or {}).get("mark")


def read_snapshot(folder: Location, manifest: Manifest, step: int) -> list[Source]:
    """Each schedule's snapshot at one step, with its leaves unread."""
    path, sources = snapshot_path(folder, step), []
    tree = orbax_tree(path)
    for schedule in range(len(manifest.schedules)):
        stored = tree.get(str(schedule), {})
        leaves = [stored[key] for key in sorted(stored, key=int)]
        if [(leaf.shape, leaf.dtype) for leaf in leaves] != list(manifest.leaves.values()):
            raise ValueError(
                f"{path} does not hold the leaves that {MANIFEST} lists. Move it out of the folder."
            )
        by_path = dict(zip(manifest.leaves, leaves, strict=True))
        sources.append(Source(path, by_path, manifest.left_out, is_trained_part=True))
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
    remove(folder / UNDECIDED)


def _move(snapshot: Location, target: Location) -> None:
    if not is_remote(snapshot):
        snapshot.rename(target)
        return

    # A bucket moves file by file. At every moment, each side is whole or has no commit file.
    def copy(source: Any, to: Location) -> None:
        for name in sorted({entry.name for entry in source.iterdir()}, key=COMMIT_FILE.__eq__):
            if (source / name).is_dir():
                copy(source / name, to / name)
            elif not name.endswith("$folder$") and (source / name).exists():
                (source / name).copy(to / name, overwrite=True)

    copy(snapshot, target)
    (snapshot / COMMIT_FILE).unlink()
    remove(snapshot)
