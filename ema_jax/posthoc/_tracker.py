"""Tracking a few averages during training, and saving snapshots of them."""

import json
import logging
import sys
import zlib
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.typing import DTypeLike

from ema_jax._base import (
    Path,
    PyTree,
    by_path,
    is_averaged,
    is_hole,
    refuse_replicated,
    requested_dtype,
    to_device,
    to_numpy,
    wait_for_processes,
)
from ema_jax._optax import ema, read_state
from ema_jax._state import TrailState, is_trail, typed
from ema_jax._storage import Location, PathLike
from ema_jax.posthoc import _folder
from ema_jax.posthoc._fit import MAX_SCHEDULES, MAX_SNAPSHOTS
from ema_jax.posthoc._trail import LENGTH, trail
from ema_jax.schedules import Decay, power, run_length, to_config

_logger = logging.getLogger("ema_jax")
_DEFAULT_SCHEDULES = (power(0.05), power(0.10))


class Tracker:
    """Tracks a few averages, and saves the snapshots that `rebuild` and `sweep` read.

    Use it in a `with` block. Leaving that waits for the last save, and raises if it failed.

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
        configs = json.dumps([to_config(each) for each in self._schedules.values()], sort_keys=True)
        self._identity, self._dtype = zlib.crc32(configs.encode()), requested_dtype(snapshot_dtype)
        self.transform = optax.named_chain(("trail", trail(self._identity)), *averages.items())
        self._folder, self._writer = _folder.located(directory), None
        self._saved_manifest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.wait()

    def save(self, opt_state: PyTree, *, check_order: bool = True) -> None:
        """Saves a snapshot in the background. With several processes, all call this.

        Snapshots that this state does not descend from, as after a rollback, are moved to
        `abandoned/`, and a warning is logged. A save at step 0 moves none, since a restarted
        script may yet restore its run.

        Args:
            opt_state: The optimizer state, or any tree that holds it. It may be donated next.
            check_order: Whether to refuse a transform that is misplaced in its chain.
        """
        states = [read_state(opt_state, name, check_order) for name in self._schedules]
        step, marks = self._position(opt_state, [state.ema_step for state in states])
        averages = [self._as_saved(state.ema_params) for state in states]
        holes = [p for p, x in by_path(states[0].ema_params, holes=True).items() if is_hole(x)]
        manifest = _folder.Manifest(
            tuple(self._schedules.values()),
            {path: (leaf.shape, leaf.dtype) for path, leaf in averages[0].items()},
            tuple(holes),
        )
        _folder.located(self._folder)
        saved = self._saved_manifest()
        if saved is not None and list(saved.leaves.items()) != list(manifest.leaves.items()):
            raise ValueError(
                f"{self._folder} holds snapshots with other leaves, shapes or dtypes. "
                "Use the same model, mask and snapshot_dtype, or a new folder."
            )
        steps = _folder.saved_steps(self._folder)
        kept = self._ancestors(steps, step, marks)
        if len({*kept, step}) * len(states) > MAX_SNAPSHOTS:
            raise ValueError(
                f"{self._folder} is at the limit of {MAX_SNAPSHOTS:,} snapshots (steps times "
                "schedules). Delete some step_* folders, and save less often."
            )

        if step == 0 and steps:
            if not kept:  # The next save shows whether the run went on from here.
                self._write(self._folder / _folder.UNDECIDED, int(marks[0]), averages)
            return
        began_anew = (
            0 not in kept
            and step < LENGTH
            and _folder.is_whole(self._folder / _folder.UNDECIDED)
            and _folder.read_mark(self._folder / _folder.UNDECIDED) == marks[0]
        )

        wait_for_processes("read")
        if jax.process_index() == 0:
            if saved is None:
                _folder.write_manifest(self._folder, manifest)
            if stale := steps[len(kept) :]:
                aside = _folder.abandon(self._folder, stale)
                _logger.warning("Snapshots %s are of another history: moved to %s", stale, aside)
            _folder.decide(self._folder, began_anew)
        wait_for_processes("moved")
        if step not in kept:
            path = _folder.snapshot_path(self._folder, step)
            self._write(path, int(marks[step % LENGTH]), averages)

    def wait(self) -> None:
        """Waits for the last save, as `rebuild`, `sweep` and the program's exit also do."""
        _folder.located(self._folder)

    def _saved_manifest(self) -> _folder.Manifest | None:
        if not (self._folder / _folder.MANIFEST).exists() and not _folder.saved_steps(self._folder):
            return None
        saved = _folder.read_manifest(self._folder)
        if saved.schedules != tuple(self._schedules.values()):
            raise ValueError(
                f"{self._folder} holds snapshots of {list(saved.schedules)}, not of "
                f"{list(self._schedules.values())}. Use those schedules, or a new folder."
            )
        return saved

    def _position(self, opt_state: PyTree, counts: list[Any]) -> tuple[int, Any]:
        """The step and the trail, if the averages are what the schedules say."""
        refuse_replicated(counts[0])
        trails = filter(is_trail, jax.tree.leaves(opt_state, is_leaf=is_trail))
        arrays = jax.tree.leaves(typed(TrailState, next(trails, {})))
        state = TrailState(*map(to_numpy, arrays)) if arrays else None  # pyright: ignore
        if state is None or state.ema_trail_schedules != self._identity:
            raise ValueError(
                "This state was tracked with other schedules. Use those, or begin anew with "
                "`tx.init` and a new folder."
            )
        if any(to_numpy(count) != state.ema_trail_step for count in counts):
            raise ValueError(
                "A tracked average was restarted, so it no longer follows its schedule. "
                "Begin anew with `tx.init` and a new folder."
            )
        return run_length("step", int(state.ema_trail_step)), state.ema_trail

    def _as_saved(self, average: PyTree) -> dict[Path, Any]:
        def convert(leaf: Any) -> Any:
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jax.random.key_data(leaf)
            is_real = is_averaged(leaf.dtype) and not jnp.iscomplexobj(leaf)
            if self._dtype is None or not is_real:
                return leaf
            return to_device(leaf).astype(self._dtype)

        return {path: convert(leaf) for path, leaf in by_path(average).items()}

    def _ancestors(self, steps: list[int], step: int, marks: np.ndarray) -> list[int]:
        """The saved steps that the state at `step` descends from."""
        kept, has_forked = [each for each in steps if each <= step], False
        while kept and step - kept[-1] < LENGTH:
            path = _folder.snapshot_path(self._folder, kept[-1])
            if _folder.read_mark(path) == marks[kept[-1] % LENGTH]:
                return kept
            kept, has_forked = kept[:-1], True
        return [] if has_forked else kept  # The trail is too short to vouch for the rest.

    def _write(self, path: Location, mark: int, averages: list[dict[Path, Any]]) -> None:
        if self._writer is None:
            self._writer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())
            _folder.writers[self._writer] = self._folder
        item = {
            str(index): {str(number): leaf for number, leaf in enumerate(average.values())}
            for index, average in enumerate(averages)
        }
        self._writer.save(
            path,
            force=True,  # Over what a killed save left.
            args=ocp.args.PyTreeSave(item),  # pyright: ignore
            custom_metadata={"mark": mark},
        )
        if (3, 12) <= sys.version_info < (3, 12, 3):  # These start no thread while a program exits.
            self.wait()
