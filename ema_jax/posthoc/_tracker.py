"""Tracking a few averages during training, and saving snapshots of them.

Beside its averages, a Tracker's state holds the *trail*: a checksum of the run's history at each
recent step (see `_trail.py`). `save` uses it to tell which saved snapshots the state descends from.
"""

import glob
import json
import logging
import sys
import zlib
from collections.abc import Iterable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.typing import DTypeLike

from ema_jax._arguments import refuse_replicated, requested_dtype
from ema_jax._chains import is_trail
from ema_jax._devices.placement import to_device, to_numpy, wait_for_processes
from ema_jax._dtypes import is_averaged, is_key
from ema_jax._ema import ema
from ema_jax._files.storage.listing import exists
from ema_jax._files.storage.locations import Location, PathLike, is_remote
from ema_jax._lookup import read_state
from ema_jax._paths import Path, PyTree
from ema_jax._state import TrailState, restore_type
from ema_jax._trees import by_path, is_placeholder
from ema_jax.posthoc import _folder
from ema_jax.posthoc._fit import MAX_SCHEDULES, MAX_SNAPSHOTS
from ema_jax.posthoc._trail import LENGTH, trail
from ema_jax.schedules import Schedule, power, to_config
from ema_jax.schedules._horizon import run_length
from ema_jax.schedules._schedule import Decay

_logger = logging.getLogger("ema_jax")
_DEFAULT_SCHEDULES = (power(0.05), power(0.10))

# Orbax finishes a save in new threads, and these versions refuse to start one once the main thread
# has ended: https://github.com/python/cpython/issues/113964
_CAN_SAVE_DURING_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)

_Leaves: TypeAlias = dict[Path, Any]  # One average's arrays.


class Tracker:
    """Tracks a few averages, and saves the snapshots that `rebuild` and `sweep` read.

    Use it in a `with` block. Leaving the block waits for the last save, and raises if that failed.

    Args:
        directory: A folder for the snapshots, local or on a bucket. A resumed run uses the same.
        schedules: The averages to track.
        snapshot_dtype: What to save floating leaves in, if not as they are tracked.
        **options: For each `ema`, such as `mask`, `every` or `offload`.

    Attributes:
        transform: Goes last in the chain. Its averages are named `posthoc_0`, `posthoc_1`, ...
    """

    transform: optax.GradientTransformationExtraArgs

    def __init__(
        self,
        directory: PathLike,
        schedules: Iterable[Decay] = _DEFAULT_SCHEDULES,
        *,
        snapshot_dtype: DTypeLike | None = None,
        **options: Any,
    ) -> None:
        if options.get("skip_nonfinite"):
            raise ValueError(
                "skip_nonfinite would make the averages stray from their schedules. "
                "Wrap the whole chain in optax.apply_if_finite, which holds the count too."
            )
        averages = {f"posthoc_{i}": ema(each, **options) for i, each in enumerate(schedules)}
        if not 0 < len(averages) <= MAX_SCHEDULES:
            raise ValueError(f"Give 1 to {MAX_SCHEDULES} schedules, not {len(averages)}.")
        self._schedules = {name: average.schedule for name, average in averages.items()}
        self._schedules_checksum = _checksum_of(self._schedules.values())
        self._dtype = requested_dtype(snapshot_dtype)
        self.transform = optax.named_chain(
            ("trail", trail(self._schedules_checksum)), *averages.items()
        )
        self._folder = _folder.located(directory)
        self._writer: ocp.AsyncCheckpointer | None = None
        self._saved_manifest()  # Refuses a folder of other schedules before training begins.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.wait()

    def save(self, opt_state: PyTree, *, check_order: bool = True) -> None:
        """Saves a snapshot in the background. With several processes, all call this.

        Snapshots that this state does not descend from, as after a rollback, are moved to
        `abandoned/`, and a warning is logged. A save at step 0 moves none, since a restarted
        script may yet restore its run. It holds the weights that `init` saw, and counts only once
        the next save shows that the run began from those.

        Args:
            opt_state: The optimizer state, or any tree that holds it. It may be donated next.
            check_order: Whether to refuse a transform that is misplaced in its chain.
        """
        states = [read_state(opt_state, name, check_order) for name in self._schedules]
        step, checksums = self._read_trail(opt_state, [state.ema_step for state in states])
        averages = [self._as_saved(state.ema_params) for state in states]
        manifest = self._manifest(states[0].ema_params, averages[0])

        self.wait()
        saved_manifest = self._saved_manifest()
        if saved_manifest is not None:
            self._check_same_leaves(saved_manifest, manifest)
        saved_steps = _folder.saved_steps(self._folder)
        ancestors = self._ancestors(saved_steps, step, checksums)
        self._check_room(len({*ancestors, step}))

        if step == 0 and saved_steps:
            # A restarted script may be about to restore its run, or may be beginning anew. If
            # these weights are new, they wait until the next save shows which of the two it was.
            if not ancestors:
                self._write(self._folder / _folder.UNDECIDED, int(checksums[0]), averages)
            return
        began_anew = 0 not in ancestors and self._descends_from_undecided(step, checksums)

        wait_for_processes("read")
        if jax.process_index() == 0:
            if saved_manifest is None:
                _folder.write_manifest(self._folder, manifest)
            self._abandon(saved_steps[len(ancestors) :])
            _folder.decide(self._folder, began_anew)
        wait_for_processes("moved")

        if step not in ancestors:
            path = _folder.snapshot_path(self._folder, step)
            self._write(path, int(checksums[step % LENGTH]), averages)

    def wait(self) -> None:
        """Waits for the last save, as `rebuild`, `sweep` and the program's exit also do."""
        _folder.located(self._folder)  # This waits for every writer into the folder.

    def _read_trail(self, opt_state: PyTree, counts: list[Any]) -> tuple[int, Any]:
        """The step and the trail's checksums. Refuses averages that have left their schedules.

        Args:
            opt_state: As for `save`.
            counts: Each tracked average's own count of steps.
        """
        refuse_replicated(counts[0])
        state = _trail_on_host(opt_state)
        if state is None or state.ema_trail_schedules != self._schedules_checksum:
            raise ValueError(
                "This optimizer state was tracked with other schedules. Give the Tracker those "
                "schedules, or begin anew with `tx.init` and a new folder."
            )
        if any(to_numpy(count) != state.ema_trail_step for count in counts):
            raise ValueError(
                "A tracked average was restarted, so it no longer follows its schedule. "
                "Begin anew with `tx.init` and a new folder."
            )
        return run_length("step", int(state.ema_trail_step)), state.ema_trail

    def _as_saved(self, average: PyTree) -> _Leaves:
        """The average's arrays, with keys as their data and real floats in `snapshot_dtype`."""

        def convert(leaf: Any) -> Any:
            if is_key(leaf):
                return jax.random.key_data(leaf)
            is_real = is_averaged(leaf.dtype) and not jnp.iscomplexobj(leaf)
            if self._dtype is None or not is_real:
                return leaf
            return to_device(leaf).astype(self._dtype)

        return {path: convert(leaf) for path, leaf in by_path(average).items()}

    def _manifest(self, average: PyTree, saved_leaves: _Leaves) -> _folder.Manifest:
        """Describes the snapshots, from one average as it is tracked and as it is saved."""
        leaves = by_path(average, placeholders=True)
        masked_out = [path for path, leaf in leaves.items() if is_placeholder(leaf)]
        return _folder.Manifest(
            tuple(self._schedules.values()),
            {path: (leaf.shape, leaf.dtype) for path, leaf in saved_leaves.items()},
            tuple(masked_out),
        )

    def _saved_manifest(self) -> _folder.Manifest | None:
        """The folder's manifest, or None for a new folder. Refuses one of other schedules."""
        has_manifest = exists(self._folder / _folder.MANIFEST)
        if not has_manifest and not _folder.saved_steps(self._folder):
            return None
        saved = _folder.read_manifest(self._folder)
        if saved.schedules != tuple(self._schedules.values()):
            raise ValueError(
                f"{self._folder} holds snapshots of {list(saved.schedules)}, not of "
                f"{list(self._schedules.values())}. Use those schedules, or a new folder."
            )
        return saved

    def _check_same_leaves(self, saved: _folder.Manifest, new: _folder.Manifest) -> None:
        # Snapshots store their leaves by number, so the order must match too.
        if list(saved.leaves.items()) != list(new.leaves.items()):
            raise ValueError(
                f"{self._folder} holds snapshots with other leaves, shapes or dtypes. "
                "Use the same model, mask and snapshot_dtype, or a new folder."
            )

    def _check_room(self, step_count: int) -> None:
        if step_count * len(self._schedules) > MAX_SNAPSHOTS:
            raise ValueError(
                f"{self._folder} is at the limit of {MAX_SNAPSHOTS:,} snapshots (steps times "
                "schedules). Delete some step_* folders, and save less often."
            )

    def _ancestors(self, saved_steps: list[int], step: int, checksums: np.ndarray) -> list[int]:
        """The saved steps that the state at `step` descends from. They come first in the list."""
        candidates = [saved for saved in saved_steps if saved <= step]
        found_mismatch = False
        while candidates and step - candidates[-1] < LENGTH:
            latest = candidates[-1]
            path = _folder.snapshot_path(self._folder, latest)
            if _folder.read_mark(path) == checksums[latest % LENGTH]:
                return candidates  # A checksum covers all of the history before it.
            candidates.pop()
            found_mismatch = True
        # The rest are older than the trail. Trust them, unless a later one was of another history.
        # Step 0 alone is never trusted: its weights may have been replaced before the first update.
        return [] if found_mismatch or candidates == [0] else candidates

    def _descends_from_undecided(self, step: int, checksums: np.ndarray) -> bool:
        """Whether the run went on from the weights that a restarted script saved at step 0."""
        undecided = self._folder / _folder.UNDECIDED
        trail_holds_step_0 = step < LENGTH
        if not trail_holds_step_0 or not _folder.is_whole(undecided):
            return False
        return _folder.read_mark(undecided) == checksums[0]

    def _abandon(self, steps: list[int]) -> None:
        if steps:
            new_place = _folder.abandon(self._folder, steps)
            why = (
                "may be from before the weights were loaded"
                if steps == [0]
                else "are of another history"
            )
            _logger.warning("Snapshots %s %s: moved to %s", steps, why, new_place)

    def _write(self, path: Location, checksum: int, averages: list[_Leaves]) -> None:
        """Starts to write one step's snapshots, with the trail's checksum at that step."""
        if self._writer is None:
            # Orbax finds a database's parts by a glob, which on a bucket expands the folder's name
            # too. It then merges none, and the snapshot cannot be read.
            is_pattern = is_remote(path) and glob.escape(str(path)) != str(path)
            handler = ocp.PyTreeCheckpointHandler(use_ocdbt=not is_pattern)
            self._writer = ocp.AsyncCheckpointer(handler)
            _folder.writers[self._writer] = self._folder
        item = {}  # Leaves are stored by number. The manifest has their paths, in this order.
        for index, average in enumerate(averages):
            item[str(index)] = {str(number): leaf for number, leaf in enumerate(average.values())}
        self._writer.save(
            path,
            force=True,  # Replaces whatever a killed save left there.
            args=ocp.args.PyTreeSave(item),  # pyright: ignore
            custom_metadata={"mark": checksum},
        )
        if not _CAN_SAVE_DURING_EXIT:
            self.wait()


def _checksum_of(schedules: Iterable[Schedule]) -> int:
    configs = [to_config(schedule) for schedule in schedules]
    return zlib.crc32(json.dumps(configs, sort_keys=True).encode())


def _trail_on_host(opt_state: PyTree) -> TrailState | None:
    """The first trail in the optimizer state, as NumPy arrays."""
    for node in jax.tree.leaves(opt_state, is_leaf=is_trail):
        if is_trail(node):
            state = restore_type(TrailState, node)  # In a dict, the fields would be sorted.
            arrays: list[Any] = [to_numpy(leaf) for leaf in jax.tree.leaves(state)]
            return TrailState(*arrays) if arrays else None
    return None
