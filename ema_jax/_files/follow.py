"""Folding a run's checkpoints into a float32 average, one at a time, as they appear.

The state is a stored format, of two hidden files in the output's folder: the average, and a JSON
file that names it. A checkpoint is folded in this order, so that a kill at any moment is safe:

1. Note the next state within the JSON file.
2. Write the new average beside the old one.
3. Write the new step. It appears whole, and from then on the next state counts.
4. Remove the earlier step and average, and make the next state the only one.
"""

import contextlib
import dataclasses
import json
import math
import os
import pathlib
import warnings
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ema_jax._files import conventions
from ema_jax._files.alike import Incomplete
from ema_jax._files.checkpoints import Checkpoint, open_checkpoint, open_stored
from ema_jax._files.checks import check
from ema_jax._files.dtypes import at_least_float32
from ema_jax._files.formats.base import Damaged, Stored
from ema_jax._files.formats.safetensors import Sharded
from ema_jax._files.metrics import logged_losses
from ema_jax._files.mix.leaves import Leaf
from ema_jax._files.mix.mix import Mix, NotFinite, Source
from ema_jax._files.outputs import SAME, is_model_folder
from ema_jax._files.plan import Plan, Request
from ema_jax._files.planning import plan_average
from ema_jax._files.runs import Step, list_run
from ema_jax._files.step_names import StepNumber
from ema_jax._files.storage.commits import clear_up, remove, write_text
from ema_jax._files.storage.drafts import take_lock
from ema_jax._files.storage.files import Changed, File, check_version, parsing
from ema_jax._files.storage.listing import Folder, entry_at, exists, fingerprint, read_json
from ema_jax._files.storage.locations import Location, absolute, is_remote
from ema_jax._files.write import write, write_models
from ema_jax._paths import Path, name_of
from ema_jax._text import warn

_VERSION = 1
_STATE_FILE = ".ema-jax-follow.json"
_LOCK_FILE = ".ema-jax-follow.lock"


class State(NamedTuple):
    checkpoints: int  # How many are in the average.
    weight: float  # Their total, where the last one's is 1.
    first_step: StepNumber
    step: StepNumber
    name: str  # Of the last one, and of the step in the output's folder.
    run: str  # The path to its run from the output's folder, so that the two can move together.
    # What shows that the run has gone back: its oldest step, how many it had up to `step`, a
    # checksum of some of that step's weights, and the last loss that transformers logged in it.
    oldest_step: StepNumber
    steps_listed: int
    checksum: int
    losses: dict[str, str] | None
    # A checksum of the names and sizes in its step, once that is whole.
    contents: int | None = None

    @property
    def average_file(self) -> str:
        return f".ema-jax-follow-{self.checkpoints}.safetensors"


class Taken(NamedTuple):
    path: Location
    step: StepNumber


class _Unusable(Exception):
    """A checkpoint that cannot be folded in, at least for now."""


class Follower:
    """Keeps the average of one run in one folder.

    Attributes:
        state: What the folder holds, or None before the first checkpoint.
        plan: That of the step which this process wrote last.
    """

    def __init__(
        self,
        run: Location,
        folder: Location,
        request: Request,
        *,
        match: str | None,
        start: float | None,
        decay: float | None,
    ) -> None:
        if decay is not None and not 0 < decay <= 1:
            raise ValueError(f"--decay must be above 0 and at most 1, but is {decay}.")
        self._run = run
        self._folder = absolute(folder)
        self._path_to_run = _path_between(self._folder, absolute(run))
        self._request = request
        self._match = match
        self._start = -math.inf if start is None else start
        self._decay = 1.0 if decay is None else decay
        self._options = {
            "from": start,
            "decay": decay,
            "match": match,
            "item": request.item,
            "ema": request.ema,
            "include": sorted(request.include),
            "exclude": sorted(request.exclude),
            "dtype": request.dtype and request.dtype.name,
        }
        self._tried: dict[Location, object] = {}  # The version of each that could not be used.
        self._newest: object = None
        self._has_looked = False
        self.state: State | None = None
        self.plan: Plan | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Takes the folder for this process, and completes what a killed one left half done."""
        self._check_folder()
        with contextlib.ExitStack() as held:
            if not is_remote(self._folder):
                pathlib.Path(self._folder).mkdir(parents=True, exist_ok=True)
                lock = take_lock(pathlib.Path(self._folder, _LOCK_FILE))
                if lock is None:
                    raise OSError(f"Another `follow` is keeping {self._folder}. Stop it first.")
                held.enter_context(lock)
            self._recover()
            yield

    def share_of(self, step: StepNumber) -> float:
        assert self.state is not None
        return self._decay ** (self.state.step - step) / self.state.weight

    def take_new(self, *, is_last_look: bool) -> Iterator[Taken]:
        """Folds in each finished step that is later than the last one taken."""
        if not exists(self._run):
            return
        run = list_run(self._run, self._match)
        steps = [each for each in run.steps if each.step >= self._start]
        self._check_is_the_same_run(steps)
        self._check_has_not_gone_back(steps)
        run.warn_of_gaps(math.nextafter(self.state.step, math.inf) if self.state else self._start)
        for index, each in enumerate(steps):
            if not each.finished or (self.state and each.step <= self.state.step):
                continue
            version = _version_of(each.path)
            is_newest = each is steps[-1]
            if self._tried.get(each.path) == version:
                continue
            # Most formats have no mark, and a folder may get its files one by one.
            if is_newest and not is_last_look and self._newest != (each.path, version):
                self._newest = each.path, version
                continue
            before = self.state
            try:
                self._fold(each, version, steps[0].step, index + 1, is_newest)
            except _Unusable as problem:
                self._tried[each.path] = version
                later = " It is tried again if it changes." if is_newest else ""
                warn(f"{each.path} is skipped. {problem}{later}")
            else:
                self._tried.clear()
                if before is not None and index == 0:  # The step before it is gone.
                    _warn_of_a_gap(before, each.step)
                yield Taken(each.path, each.step)

    def _check_folder(self) -> None:
        if self._folder == absolute(self._run) or isinstance(entry_at(self._folder), File):
            raise ValueError(f"The output {self._folder} is the run, or a file. Name a new folder.")
        if isinstance(entry_at(self._run), File):
            raise ValueError(f"{self._run} is a file. Name the folder of the run's checkpoints.")
        entries = Folder(self._folder).entries
        if _STATE_FILE not in entries and not all(x in conventions.CLUTTER for x in entries):
            raise ValueError(
                f"The output {self._folder} is a folder that exists, and that `follow` did not "
                "make. Choose another name."
            )

    def _recover(self) -> None:
        file = self._folder / _STATE_FILE
        if not exists(file):
            return
        content = read_json(file)
        with parsing(file):
            check_version(file, content, _VERSION)
            self.state, following = (content[x] and State(**content[x]) for x in ("state", "next"))
            differing = [x for x in self._options if content["options"][x] != self._options[x]]
        if differing and (self.state or following):
            name = differing[0]
            then, now = (_as_flag(name, x[name]) for x in (content["options"], self._options))
            raise ValueError(
                f"{self._folder} began {then}, and this is {now}. Give the same options, or "
                "choose another output."
            )
        if following is not None:
            self._settle(following)

    def _save(self, following: State | None = None) -> None:
        states = {"state": self.state, "next": following}
        content = {key: state and state._asdict() for key, state in states.items()}
        content = {"version": _VERSION, "options": self._options, **content}
        write_text(self._folder / _STATE_FILE, json.dumps(content, indent=2) + "\n")

    def _settle(self, following: State) -> None:
        """Moves on to the next state if its step has appeared, and otherwise drops it."""
        step = self._folder / following.name
        clear_up(step)
        if exists(step) and exists(self._folder / following.average_file):
            if self.state is not None:
                self._remove_step(self.state)
                remove(self._folder / self.state.average_file)
            self.state = following._replace(contents=_contents_of(step))
        else:
            remove(self._folder / following.average_file)
        self._save()

    def _remove_step(self, state: State) -> None:
        step = self._folder / state.name
        if _contents_of(step) in (None, state.contents):
            remove(step)
        else:
            warn(f"{step} stays, since it has changed since it was written. Remove it yourself.")

    def _check_is_the_same_run(self, steps: list[Step]) -> None:
        """A run at another path is the same one if it has the last step taken, with its weights."""
        state = self.state
        if state is None or not steps or state.run == self._path_to_run:
            return
        if not any(x.step == state.step and not self._was_rewritten(x.path, state) for x in steps):
            raise ValueError(
                f"{self._folder} holds the average of {state.run}, and nothing shows that "
                f"{self._run} is that run. Choose another output. If the run was only moved, set "
                f'"run" to "{self._path_to_run}" in {self._folder / _STATE_FILE}.'
            )
        self.state = state._replace(run=self._path_to_run)
        self._save()

    def _check_has_not_gone_back(self, steps: list[Step]) -> None:
        state = self.state
        earlier = [each for each in steps if state and each.step <= state.step]
        is_first_look = not self._has_looked
        self._has_looked = True
        if state is None or not earlier:
            return
        sign = None
        if earlier[0].step < state.oldest_step or len(earlier) > state.steps_listed:
            sign = "earlier steps have appeared since"
        # Later on, a trainer that keeps its best checkpoints may delete its newest.
        elif is_first_look and steps[-1].step < state.step:
            sign = f"its last step is now {steps[-1].step}"
        elif earlier[-1].step == state.step and self._was_rewritten(earlier[-1].path, state):
            sign = "that step now holds other weights"
        if sign:
            raise ValueError(
                f"{self._run} has gone back: {self._folder} holds its average up to step "
                f"{state.step}, but {sign}. An average cannot forget, so choose another output."
            )

    def _was_rewritten(self, path: Location, state: State) -> bool:
        version = _version_of(path)
        if self._tried.get(path) == version:
            return False
        self._tried[path] = version
        with contextlib.suppress(ValueError, OSError), warnings.catch_warnings(action="ignore"):
            return _checksum(open_checkpoint(path)) != state.checksum
        return False  # It is being rotated away.

    def _fold(
        self,
        step: Step,
        version: object,
        oldest_step: StepNumber,
        steps_listed: int,
        is_newest: bool,
    ) -> None:
        try:
            checkpoint = open_checkpoint(step.path)
        except (ValueError, FileNotFoundError) as error:
            raise _Unusable(error) from None
        try:
            state = self.state
            earlier_weight = state.weight * self._decay ** (step.step - state.step) if state else 0
            following = State(
                checkpoints=state.checkpoints + 1 if state else 1,
                weight=earlier_weight + 1,
                first_step=state.first_step if state else step.step,
                step=step.step,
                name=_step_name(checkpoint.stored),
                run=self._path_to_run,
                oldest_step=oldest_step,
                steps_listed=steps_listed,
                checksum=_checksum(checkpoint),
                losses=self._last_loss(step.path, is_newest),
            )
            self._commit(self._checked_plan(checkpoint, following), following)
        except (NotFinite, Changed, Damaged, Incomplete) as error:
            raise _Unusable(error) from None
        except (ValueError, FileNotFoundError):
            if _version_of(step.path) == version:
                raise
            raise _Unusable("It changed or vanished while it was read.") from None

    def _last_loss(self, path: Location, is_newest: bool) -> dict[str, str] | None:
        """Also refuses a checkpoint whose history is not that of those before."""
        before = self.state and self.state.losses
        if not exists(path / conventions.TRAINER_STATE_FILE):
            if before is not None and is_newest:
                raise _Unusable(f"It has no {conventions.TRAINER_STATE_FILE} yet.")
            return before
        losses = logged_losses(path)
        for key, value in (before or {}).items():
            if losses.get(key, value) != value:
                raise ValueError(
                    f"{path} records another {key} than the steps in {self._folder}, so it is of "
                    "another run. If it is left from before a restart, move it out of the run. "
                    "Otherwise choose another output."
                )
        return dict(list(losses.items())[-1:])

    def _checked_plan(self, checkpoint: Checkpoint, following: State) -> Plan:
        """The step before stands for the earlier checkpoints, in the checks that compare inputs."""
        output = self._folder / following.name
        if exists(output):
            raise ValueError(f"{output} is in the way, and `follow` did not write it. Move it out.")
        request = dataclasses.replace(self._request, output=output, format=SAME, may_cast=True)
        if request.item is None and is_model_folder(checkpoint.stored, None):
            request = dataclasses.replace(request, output=f"{output}/", format=None)
        if self.state is None or not exists(self._folder / self.state.name):
            return check(plan_average([checkpoint], None, request))
        previous = open_checkpoint(self._folder / self.state.name)
        return check(plan_average([previous, checkpoint], [following.weight - 1, 1], request))

    def _commit(self, plan: Plan, following: State) -> None:
        model = plan.models[-1]
        new = {path: leaf for path, leaf in model.leaves.items() if path in plan.summed}
        sources = [Source(model.path, new, check_unchanged=model.check_unchanged)]
        shares = [1 / following.weight]
        if self.state is not None:
            sources.insert(0, self._average(self.state, new))
            shares.insert(0, 1 - shares[0])
        dtypes = {path: at_least_float32(leaf.dtype) for path, leaf in new.items()}
        mix = Mix(sources, [shares], dtypes)
        self._save(following)
        try:
            write_models({self._folder / following.average_file: mix}, {})
            # Later checkpoints would have to share these values with the first one.
            if mix.diverged:
                path, _ = mix.diverged[0]
                raise _Unusable(f"{name_of(path)!r} has NaN or infinite values.")
            step = self._step_plan(plan, self._average(following, new), following)
            self.plan = write(lambda: step)
        finally:
            self._settle(following)

    def _average(self, state: State, like: Mapping[Path, Leaf]) -> Source:
        stored = open_stored(self._folder / state.average_file)
        by_name = {name_of(path): leaf for path, leaf in stored.leaves.items()}
        shapes = {name_of(path): leaf.shape for path, leaf in like.items()}
        if shapes != {name: leaf.shape for name, leaf in by_name.items()}:
            raise ValueError(
                f"The average in {self._folder} has other leaves than the run's new checkpoint. "
                "Choose another output, and start it at that step with --from."
            )
        return Source(stored.path, {path: by_name[name_of(path)] for path in like})

    def _step_plan(self, plan: Plan, average: Source, state: State) -> Plan:
        """The checkpoint, with the average in place of its weights."""
        model = plan.models[-1]
        source = Source(model.path, average.leaves, check_unchanged=model.check_unchanged)
        summary = {
            "inputs": [{"name": model.path.name, "step": state.step, "weight": 1 / state.weight}],
            "follow": {
                "count": state.checkpoints,
                "first_step": state.first_step,
                "last_step": state.step,
                "decay": self._options["decay"],
            },
        }
        terms = Mix([source])
        return dataclasses.replace(
            plan, models=[model], steps=[state.step], terms=terms, summary=summary
        )


def _path_between(folder: Location, run: Location) -> str:
    if is_remote(folder) or is_remote(run) or folder.anchor != run.anchor:
        return str(run)
    return os.path.relpath(run, folder)


def _as_flag(name: str, value: object) -> str:
    if value is None or value is False or value == []:
        return f"without --{name}"
    return f"with --{name}" if value is True else f"with --{name} {value!r}"


def _warn_of_a_gap(before: State, step: StepNumber) -> None:
    if before.checkpoints > 1:
        spacing = (before.step - before.first_step) / (before.checkpoints - 1)
        if step - before.step >= 2 * spacing:
            warn(
                f"The average goes from step {before.step} to {step}, where its checkpoints were "
                f"{spacing:g} apart. It lacks any that were deleted in between."
            )


def _step_name(stored: Stored) -> str:
    """An index and its shards become a folder."""
    name = stored.path.name
    return conventions.without_suffix(name) if isinstance(stored, Sharded) else name


def _version_of(path: Location) -> object:
    """Differs once anything in a checkpoint has changed. None if it has vanished."""
    entry = entry_at(path)
    if isinstance(entry, Folder):
        return fingerprint(entry.all_files())
    return entry and (entry.size, entry.version)


def _contents_of(path: Location) -> int | None:
    entry = entry_at(path)
    if entry is None:
        return None
    files = entry.all_files() if isinstance(entry, Folder) else {"": entry}
    sizes = [
        (x, file.size)
        for x, file in files.items()
        if x.rpartition("/")[2] not in conventions.CLUTTER
    ]
    return zlib.crc32(json.dumps(sorted(sizes)).encode())


def _checksum(checkpoint: Checkpoint) -> int:
    """Of a few of its weights. Unlike a file's time, that survives a copy of the run."""
    paths = sorted(checkpoint.layout.averaged)
    leaves = [checkpoint.stored.leaves[path] for path in paths]
    smallest = sorted(leaves, key=lambda leaf: (leaf.size < 2, leaf.size))[:8]
    return zlib.crc32(b"".join(leaf.sample(1024).tobytes() for leaf in smallest))
