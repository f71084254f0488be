"""Whether a run is still the one whose average is kept.

One rule decides: the oldest of what was taken, and is still there, must be as it was. A later step
may have changed, as it does when a preempted trainer resumes from an earlier one.
"""

import contextlib
import dataclasses
import warnings
import zlib

from ema_jax._files import conventions
from ema_jax._files.checkpoints import Checkpoint, open_checkpoint
from ema_jax._files.follow.state import State
from ema_jax._files.follow.watch import version_of
from ema_jax._files.metrics import first_contradiction, logged_losses
from ema_jax._files.runs import Run
from ema_jax._files.step_names import StepNumber
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.locations import Location, is_remote
from ema_jax._text import some_of, warn

_LEAST_READ = 3  # Of the newest steps. Older ones are read only if these have changed.


def checksums(checkpoint: Checkpoint) -> tuple[int, int]:
    """Of each weight's first values, and of the 8 smallest weights', which version 1 noted."""
    leaves = [checkpoint.stored.leaves[path] for path in sorted(checkpoint.layout.averaged)]
    leaves.sort(key=lambda leaf: (leaf.size < 2, leaf.size))
    samples = each_of(
        lambda leaf: leaf.sample(1024).tobytes(), leaves, overlap=is_remote(checkpoint.path)
    )
    return zlib.crc32(b"".join(samples)), zlib.crc32(b"".join(samples[:8]))


class Identity:
    """Compares a run with the state of one folder, and remembers what it has read."""

    def __init__(self, folder: Location, path_to_run: str) -> None:
        self._folder = folder
        self._path_to_run = path_to_run
        self._read: dict[Location, tuple[object, tuple[int, int] | None]] = {}
        self._has_looked = False

    def remember(self, path: Location, version: object, found: tuple[int, int]) -> None:
        self._read[path] = version, found

    def checked(self, state: State, run: Run) -> State:
        """Refuses another run. After a resume, the state has the checksums of the new branch."""
        finished = run.finished
        same, changed = self._compare(state, finished)
        is_moved = state.run != self._path_to_run
        strangers = state.strangers_among(finished)
        if same:
            is_another = bool(changed) and (is_moved or min(changed) < min(same))
        else:  # If all that was taken has been rotated away, only the path and the steps can tell.
            is_another = is_moved or bool(changed) or bool(strangers)
        if is_another and finished:
            raise self._another_run(state, run.path, is_moved)

        # Later on, a trainer that keeps its best checkpoints may delete its newest.
        has_lost_newest = not self._has_looked and run.steps and run.steps[-1].step < state.step
        self._has_looked = True
        # A trainer that saves by the clock writes other steps after a resume, not the same again.
        first_new = min([*changed, *strangers], default=state.step)
        earlier = [x for x in same if x < first_new] or [x for x in state.taken if x < first_new]
        abandoned = []
        if same and earlier and (changed or strangers or has_lost_newest):
            resumed = max(earlier)
            abandoned = [x for x in state.taken if x > resumed and x not in state.abandoned]
            if abandoned:
                warn(
                    f"{run.path} has gone back to step {resumed}. The average keeps the abandoned "
                    f"steps {some_of(map(str, abandoned), 20)}, and goes on after {state.step}."
                )
        return dataclasses.replace(
            state,
            run=self._path_to_run if same else state.run,
            taken=state.taken | changed,
            abandoned=state.abandoned + abandoned,
        )

    def check_history(self, state: State, path: Location) -> None:
        """A checkpoint of transformers still shows the losses of steps that are gone."""
        if state.losses and (key := first_contradiction(state.losses, logged_losses(path))):
            raise ValueError(
                f"{path} records another {key} than the steps in {self._folder}, so it is of "
                "another run. If it is left from before a restart, move it out of the run. "
                "Otherwise choose another output."
            )

    def _compare(
        self, state: State, finished: dict[StepNumber, Location]
    ) -> tuple[list[StepNumber], dict[StepNumber, int]]:
        """The steps that are as they were taken, and the new checksums of those that are not."""
        same, changed = [], {}
        for step in sorted(state.taken.keys() & finished.keys(), reverse=True):
            # Other runs may well share their step 0.
            found = self._checksums_of(finished[step]) if step > 0 else None
            if found and state.taken[step] in found:
                same.append(step)
                if len(same) + len(changed) >= _LEAST_READ:
                    break
            elif found:
                changed[step] = found[0]
        return same, changed

    def _checksums_of(self, path: Location) -> tuple[int, int] | None:
        """None while it is being written or deleted."""
        version = version_of(path)
        if path not in self._read or self._read[path][0] != version:
            found = None
            with (
                contextlib.suppress(ValueError, FileNotFoundError),
                warnings.catch_warnings(action="ignore"),
            ):
                found = checksums(open_checkpoint(path))
            self._read[path] = version, found if version_of(path) == version else None
        return self._read[path][1]

    def _another_run(self, state: State, run: Location, is_moved: bool) -> ValueError:
        file = self._folder / conventions.FOLLOW_STATE_FILE
        moved = f' If the run was only moved, set "run" to "{self._path_to_run}" in {file}.'
        return ValueError(
            f"{self._folder} holds the average of {state.run}, and nothing shows that {run} is "
            "that run: it does not begin with a step as it was taken. If it resumed, the step that "
            "it resumed from is gone. An average cannot forget, so choose another output."
            f"{moved if is_moved else ''}"
        )
