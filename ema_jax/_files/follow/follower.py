"""Taking a run's new checkpoints, one at a time.

A checkpoint is folded in this order, so that a kill at any moment is safe:

1. Note the next state within the JSON file.
2. Write the new average beside the old one.
3. Write the new step. It appears whole, and from then on the next state counts.
4. Move the link `latest`, remove the earlier step and average, and keep only the next state.
"""

import contextlib
import dataclasses
import math
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ema_jax._files import conventions
from ema_jax._files.alike import Incomplete
from ema_jax._files.checkpoints import Checkpoint, open_checkpoint, open_stored
from ema_jax._files.checks import check
from ema_jax._files.dtypes import at_least_float32
from ema_jax._files.follow.identity import Identity, checksums
from ema_jax._files.follow.state import Notes, State, contents_checksum, read_notes
from ema_jax._files.follow.watch import Glance, missing_sign, version_of
from ema_jax._files.follow.weighting import SIGMA_REL, Weighting
from ema_jax._files.formats import is_ours
from ema_jax._files.formats.base import Damaged, Stored
from ema_jax._files.formats.safetensors import Sharded
from ema_jax._files.metrics import logged_losses
from ema_jax._files.mix.leaves import Leaf
from ema_jax._files.mix.mix import Mix, NotFinite, Source
from ema_jax._files.outputs import SAME, is_model_folder
from ema_jax._files.plan import Plan, Request
from ema_jax._files.planning import plan_average
from ema_jax._files.runs import Run, Step, list_run
from ema_jax._files.step_names import StepNumber
from ema_jax._files.storage.commits import clear_up, remove
from ema_jax._files.storage.drafts import take_lock
from ema_jax._files.storage.files import Changed, File
from ema_jax._files.storage.listing import Folder, entry_at, existing, exists
from ema_jax._files.storage.locations import Location, absolute, is_remote
from ema_jax._files.write import write, write_models
from ema_jax._paths import Path, name_of
from ema_jax._text import warn

_LOCK_FILE = ".ema-jax-follow.lock"


class Taken(NamedTuple):
    path: Location
    step: StepNumber
    share: float  # Of the average, when it was the last.


class _Unusable(Exception):
    """A checkpoint that cannot be folded in, at least for now."""


class _NotFinite(_Unusable):
    """One that is whole, and so is not worth waiting for."""


class Follower:
    """Keeps the average of one run in one folder.

    Attributes:
        plan: That of the step which this process wrote last.
        has_ended: Whether the run has reached `until`, and there is no more to take.
    """

    def __init__(
        self,
        run: Location,
        folder: Location,
        request: Request,
        *,
        match: str | None,
        start: float | None,
        until: float | None,
        weighting: Weighting | None,
    ) -> None:
        self._run = run
        self._folder = absolute(folder)
        self._path_to_run = _path_between(self._folder, absolute(run))
        self._request = request
        self._match = match
        self._start = -math.inf if start is None else start
        self._until = math.inf if until is None else until
        if self._start > self._until:
            raise ValueError(f"--from {start:g} is after --until {until:g}. Swap them.")
        self._weighting = weighting and weighting.checked()
        options = {
            "from": start,
            "match": match,
            "item": request.item,
            "ema": request.ema,
            "include": sorted(request.include),
            "exclude": sorted(request.exclude),
            "dtype": request.dtype and request.dtype.name,
        }
        default = Weighting(sigma_rel=SIGMA_REL)
        self._notes = Notes(options, weighting or default, default)
        self._identity = Identity(self._folder, self._path_to_run)
        self._tried: dict[Location, object] = {}  # The version of each that could not be used.
        self._newest: object = None
        self._glance: Glance | None = None  # At the run, when there was last nothing left to do.
        self.plan: Plan | None = None
        self.has_ended = False

    @property
    def state(self) -> State | None:
        return self._notes.state

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Takes the folder for this process, and reads what it holds."""
        self._check_folder()
        with contextlib.ExitStack() as held:
            if not is_remote(self._folder):
                pathlib.Path(self._folder).mkdir(parents=True, exist_ok=True)
                lock = take_lock(pathlib.Path(self._folder, _LOCK_FILE))
                if lock is None:
                    raise OSError(f"Another `follow` is keeping {self._folder}. Stop it first.")
                held.enter_context(lock)
            if exists(self._folder / conventions.FOLLOW_STATE_FILE):
                self._go_on_from(read_notes(self._folder))
            self._settle()
            yield

    def take_new(self, *, is_last_look: bool) -> Iterator[Taken]:
        """Folds in each finished step that is later than the last one taken."""
        self._settle()  # The last look may have ended in an error.
        if (self._glance and self._glance.is_current()) or not exists(self._run):
            return
        self._glance, glance = None, Glance(self._run)
        run = list_run(self._run, self._match)
        run = run._replace(steps=[each for each in run.steps if each.step >= self._start])
        last_taken = self.state.step if self.state else -math.inf
        glance.add(x.path for x in run.steps if x.step == last_taken or x in run.steps[-2:])
        if self.state and (state := self._identity.checked(self.state, run)) != self.state:
            self._notes.state = state
            self._notes.save(self._folder)
        run.warn_of_gaps(math.nextafter(last_taken, math.inf), self._until)

        new = [x for x in run.steps if x.finished and last_taken < x.step <= self._until]
        for each in new:
            version = version_of(each.path)
            is_newest = each is run.steps[-1]
            if self._tried.get(each.path) == version:
                continue
            # Most formats have no mark, and a folder may get its files one by one.
            if is_newest and not is_last_look and self._newest != (each.path, version):
                self._newest = each.path, version
                return
            before = self.state
            if self._take(each, version, run):
                if before and each is new[0]:
                    _warn_of_a_gap(before, each.step, run)
                assert self.state is not None
                yield Taken(each.path, each.step, 1 / self.state.weight)
        self._glance = glance
        self.has_ended |= any(step > self._until for step in run.finished)
        self.has_ended |= self.state is not None and self.state.step >= self._until

    def _take(self, step: Step, version: object, run: Run) -> bool:
        """Whether it could be folded in."""
        is_newest = step is run.steps[-1]
        try:
            with _unless_it_changes(step.path, version):
                if is_ours(existing(step.path)):
                    return False
                if sign := self._awaited_sign(step, is_newest):
                    warn(f"{step.path} is not taken yet: it has no {sign}, and no successor.")
                    return False
                self._fold(step, version, run)
        except _Unusable as problem:
            later = " It is tried again if it changes." if is_newest else ""
            warn(f"{step.path} is skipped. {problem}{later}")
            self._tried[step.path] = version
            self.has_ended |= isinstance(problem, _NotFinite) and step.step == self._until
            return False
        self._tried.clear()
        return True

    def _awaited_sign(self, step: Step, is_newest: bool) -> str | None:
        """A step that has a successor needs no sign, and nor does one of a run that has none."""
        notes = self._notes
        sign = missing_sign(step.path)
        if sign is None or notes.unsigned is None:
            notes.unsigned = step.step if sign else None
        if sign is None or not is_newest or notes.unsigned != step.step:
            return None
        notes.save(self._folder)
        return sign

    def _check_folder(self) -> None:
        if self._folder == absolute(self._run) or isinstance(entry_at(self._folder), File):
            raise ValueError(f"The output {self._folder} is the run, or a file. Name a new folder.")
        if isinstance(entry_at(self._run), File):
            raise ValueError(f"{self._run} is a file. Name the folder of the run's checkpoints.")
        entries = Folder(self._folder).entries
        is_empty = all(name in conventions.CLUTTER for name in entries)
        if conventions.FOLLOW_STATE_FILE not in entries and not is_empty:
            raise ValueError(
                f"The output {self._folder} is a folder that exists, and that `follow` did not "
                "make. Choose another name."
            )

    def _go_on_from(self, stored: Notes) -> None:
        if not (stored.state or stored.next):
            self._notes.unsigned = stored.unsigned
            return
        changes = [
            (_as_flag(name, stored.options.get(name)), _as_flag(name, value))
            for name, value in self._notes.options.items()
            if stored.options.get(name) != value
        ]
        if (self._weighting or stored.default) != stored.weighting:
            now = f"with {self._weighting}" if self._weighting else "without it"
            changes.append((f"with {stored.weighting}", now))
        if changes:
            raise ValueError(
                f"{self._folder} began {changes[0][0]}, and this is {changes[0][1]}. Give the same "
                "options, or choose another output."
            )
        self._notes = stored

    def _settle(self) -> None:
        """Moves on to the next state if its step has appeared, and otherwise drops it."""
        notes = self._notes
        if notes.next is None:
            return
        step = self._folder / notes.next.name
        clear_up(step)
        state = notes.state
        if exists(step) and exists(self._folder / notes.next.average_file):
            _link_latest(step)
            if state is not None:
                self._remove_step(state)
                remove(self._folder / state.average_file)
            state = dataclasses.replace(notes.next, contents=contents_checksum(step))
        else:
            remove(self._folder / notes.next.average_file)
        settled = dataclasses.replace(notes, state=state, next=None)
        settled.save(self._folder)
        self._notes = settled

    def _remove_step(self, state: State) -> None:
        step = self._folder / state.name
        if contents_checksum(step) in (None, state.contents):
            remove(step)
        else:
            warn(f"{step} stays, since it has changed since it was written. Remove it yourself.")

    def _fold(self, step: Step, version: object, run: Run) -> None:
        try:
            checkpoint = open_checkpoint(step.path)
        except (ValueError, FileNotFoundError) as error:
            raise _Unusable(error) from None
        found = checksums(checkpoint)
        state = self.state
        if state is not None:
            self._identity.check_history(state, step.path)
        taken = (state.taken if state else {}) | {step.step: found[0]}
        share = self._notes.weighting.share_of_last(list(taken), 1 / state.weight if state else 1)
        following = State(
            checkpoints=state.checkpoints + 1 if state else 1,
            weight=1 / share,
            first_step=state.first_step if state else step.step,
            name=_step_name(checkpoint.stored),
            run=self._path_to_run,
            taken=taken,
            passed_over=[x.step for x in run.steps if x.step < step.step and x.step not in taken],
            abandoned=state.abandoned if state else [],
            losses=(state and state.losses) or dict([*logged_losses(step.path).items()][-1:]),
        )
        self._commit(self._checked_plan(checkpoint, following), following)
        self._identity.remember(step.path, version, found)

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
        inputs = [open_checkpoint(self._folder / self.state.name), checkpoint]
        return check(plan_average(inputs, None, request, [self.state.step, following.step]))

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
        self._notes.next = following
        try:
            self._notes.save(self._folder)
            write_models({self._folder / following.average_file: mix}, {})
            # Later checkpoints would have to share these values with the first one.
            if mix.diverged:
                path, _ = mix.diverged[0]
                raise _NotFinite(f"{name_of(path)!r} has NaN or infinite values.")
            step = self._step_plan(plan, self._average(following, new), following)
            self.plan = write(lambda: step)
        finally:
            self._settle()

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
                **self._notes.weighting._asdict(),
            },
        }
        terms = Mix([source])
        return dataclasses.replace(
            plan, models=[model], steps=[state.step], terms=terms, summary=summary
        )


@contextlib.contextmanager
def _unless_it_changes(path: Location, version: object) -> Iterator[None]:
    """An error stands only if it is no fault of this checkpoint's values, or of its writer."""
    try:
        yield
    except NotFinite as error:
        raise _NotFinite(error.fault) from None
    except (Changed, Damaged, Incomplete) as error:
        raise _Unusable(error) from None
    except (ValueError, FileNotFoundError):
        if version_of(path) == version:
            raise
        raise _Unusable("It changed or vanished while it was read.") from None


def _link_latest(step: Location) -> None:
    """A bucket has no links, and nor do some disks."""
    if is_remote(step):
        return
    suffix = step.name.removeprefix(conventions.without_suffix(step.name))
    link = pathlib.Path(step).with_name(f"latest{suffix}")
    draft = link.with_name(".ema-jax-latest")
    if link.is_symlink() or not link.exists():
        with contextlib.suppress(OSError):
            draft.unlink(missing_ok=True)
            draft.symlink_to(step.name)
            draft.replace(link)


def _as_flag(name: str, value: object) -> str:
    if value is None or value is False or value == []:
        return f"without --{name}"
    return f"with --{name}" if value is True else f"with --{name} {value!r}"


def _warn_of_a_gap(before: State, step: StepNumber, run: Run) -> None:
    """Some runs save at twice the distance each time, but they keep the step before."""
    if before.checkpoints < 2:
        return
    first, last = [before.first_step, *before.taken][-2:]
    spacing = (last - first) / (1 if len(before.taken) > 1 else before.checkpoints - 1)
    if step - last > 2 * spacing or (step - last == 2 * spacing and last not in run.finished):
        warn(
            f"The average goes from step {last} to {step}, where its checkpoints were "
            f"{spacing:g} apart. It lacks any that were deleted in between."
        )


def _path_between(folder: Location, run: Location) -> str:
    if is_remote(folder) or is_remote(run) or folder.anchor != run.anchor:
        return str(run)
    return os.path.relpath(run, folder)


def _step_name(stored: Stored) -> str:
    """An index and its shards become a folder."""
    name = stored.path.name
    return conventions.without_suffix(name) if isinstance(stored, Sharded) else name
