"""The snapshot folder, which is a stored format.

posthoc.json     the format's version, the schedules' configs, the leaves' paths and shapes
step_<n>/        an Orbax checkpoint: {schedule index: {leaf index: array}}
undecided/       step 0 of a restarted script, until its next save shows if it began anew
abandoned/       snapshots of a history that the run has left
"""

import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours.
import json
import pathlib
import re
import shutil
import tempfile
import threading
import weakref
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from ema_jax._base import Path
from ema_jax._storage import PathLike, Source, orbax_tree, replacing
from ema_jax.schedules import Schedule, from_config, to_config

MANIFEST = "posthoc.json"
UNDECIDED = "undecided"
VERSION = 1

# This process's writers by folder, so that a reader can wait for a save in flight.
writers: weakref.WeakKeyDictionary[Any, pathlib.Path] = weakref.WeakKeyDictionary()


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


def located(directory: PathLike) -> pathlib.Path:
    """The folder, once this process's saves into it have ended."""
    if "://" in str(directory):
        raise ValueError(f"{directory} is a URL. Use a local or mounted folder.")
    folder = pathlib.Path(directory).resolve()
    for writer in [writer for writer, path in writers.items() if path == folder]:
        writer.wait_until_finished()
    return folder


def write_manifest(folder: pathlib.Path, manifest: Manifest) -> None:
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


def read_manifest(folder: pathlib.Path) -> Manifest:
    file = folder / MANIFEST
    if not file.is_file():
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


def snapshot_path(folder: pathlib.Path, step: int) -> pathlib.Path:
    return folder / f"step_{step}"


def saved_steps(folder: pathlib.Path) -> list[int]:
    """The steps of whole snapshots: Orbax gives one its name only when it is complete."""
    matches = (re.fullmatch(r"step_(0|[1-9][0-9]*)", path.name) for path in folder.glob("step_*"))
    return sorted(int(match[1]) for match in matches if match)


def is_whole(snapshot: pathlib.Path) -> bool:
    return snapshot.exists()


def read_mark(snapshot: pathlib.Path) -> int | None:
    """The trail's checksum at a snapshot."""
    with ocp.PyTreeCheckpointer() as checkpointer:
        metadata: Any = checkpointer.metadata(snapshot)
    return (metadata.custom_metadata or {}).get("mark")


def read_snapshot(folder: pathlib.Path, manifest: Manifest, step: int, schedule: int) -> Source:
    """One schedule's snapshot, with its leaves unread."""
    path = snapshot_path(folder, step)
    stored = orbax_tree(path).get(str(schedule), {})
    leaves = [stored[key] for key in sorted(stored, key=int)]
    if [(leaf.shape, leaf.dtype) for leaf in leaves] != list(manifest.leaves.values()):
        raise ValueError(
            f"{path} does not hold the leaves that {MANIFEST} lists. Move it out of the folder."
        )
    return Source(path, dict(zip(manifest.leaves, leaves, strict=True)), manifest.left_out)


def abandon(folder: pathlib.Path, steps: list[int]) -> pathlib.Path:
    """Moves snapshots aside, latest first, so that a crash leaves the start of one history."""
    (folder / "abandoned").mkdir(exist_ok=True)
    aside = pathlib.Path(tempfile.mkdtemp(prefix=f"from_{steps[0]}_", dir=folder / "abandoned"))
    aside.chmod(folder.stat().st_mode)
    write_manifest(aside, read_manifest(folder))
    for step in reversed(steps):
        snapshot_path(folder, step).rename(snapshot_path(aside, step))
    return aside


def decide(folder: pathlib.Path, began_anew: bool) -> None:
    """Makes the undecided snapshot step 0, or drops it: no run went on from those weights."""
    if began_anew:
        (folder / UNDECIDED).rename(snapshot_path(folder, 0))
    elif (folder / UNDECIDED).exists():
        shutil.rmtree(folder / UNDECIDED)
