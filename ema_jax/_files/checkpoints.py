"""Opening checkpoints, and viewing one model in them."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ema_jax._chains import entries_of
from ema_jax._files import conventions
from ema_jax._files.formats import ORBAX, format_of
from ema_jax._files.formats.base import Part, Stored
from ema_jax._files.formats.folder import OpenedFolder
from ema_jax._files.formats.unread import unreadable_error
from ema_jax._files.layout.branches import MAIN, Branch
from ema_jax._files.layout.labelling import label
from ema_jax._files.layout.labels import Choice, Layout
from ema_jax._files.mix.mix import Source
from ema_jax._files.runs import is_run
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.listing import Folder, existing, exists
from ema_jax._files.storage.locations import Location, PathLike, is_remote, location
from ema_jax._paths import Path, PyTree, lies_in
from ema_jax._text import some_of


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """What is stored, with its labels. Checkpoints with the same leaves share one layout."""

    stored: Stored
    layout: Layout

    @property
    def path(self) -> Location:
        return self.stored.path

    def view(self, origins: Mapping[Path, Path], branches: Sequence[Branch] = ()) -> "Model":
        """The leaves at the values of `origins`, under their keys."""
        stored = self.stored
        if len(origins) == len(stored.leaves) and all(x == y for x, y in origins.items()):
            leaves = stored.leaves  # No copy, since a hundred inputs may have millions of leaves.
            origins = {}
        else:
            leaves = {path: stored.leaves[origin] for path, origin in origins.items()}
        return Model(
            stored.path,
            leaves,
            check_unchanged=stored.check_unchanged,
            checkpoint=self,
            origins=origins,
            branches=branches or [self.layout.root],
        )

    def chosen(self, choice: Choice) -> "Model":
        origins = {
            (*prefix, *path): array.stored_path
            for prefix, branch in choice.items()
            for path, array in branch.arrays.items()
        }
        visible = {path: x for path, x in origins.items() if x not in self.layout.hidden}
        model = self.view(visible or origins, list(choice.values()))
        return dataclasses.replace(model, tree=_nesting(self.stored, choice))

    def model(self, item: str | None = None, *, raw: bool = False) -> "Model":
        """The branch `item`, or else the checkpoint's one model."""
        if item is None:
            choice = self.layout.raw_model if raw else self.layout.model
        elif branch := self._branch(item):
            # An item that is one array keeps the key of Flax's wrapper, if it has one.
            choice = {branch.stored_path[len(branch.path) :]: branch}
        else:
            choice = None
        if choice is None or not self.stored.leaves:
            raise self._no_item(item)
        return self.chosen(choice)

    def step(self) -> int | None:
        """The step that it records itself, if it records exactly one."""
        for part in self.stored.walk():
            if not part.prefix and part.stored.metadata.get("step", "").isdecimal():
                return int(part.stored.metadata["step"])
        steps = {self.stored.leaves[path].read().item() for path in self.layout.step_counters}
        return steps.pop() if len(steps) == 1 and min(steps) >= 0 else None

    def _branch(self, item: str) -> Branch | None:
        root = self.layout.root
        found = root.at(item)
        if found is None and root.is_folder and MAIN in root.children:
            # The main model answers to its own name too, as Orbax's `default` does.
            first, _, rest = item.strip("/").partition("/")
            if any(not x.prefix and x.name.partition(".")[0] == first for x in self.stored.parts):
                found = root.children[MAIN].at(rest)
        return found

    def _no_item(self, item: str | None) -> ValueError:
        problem = f"It is unclear where the weights in {self.path} are"
        if item:
            problem = f"{self.path} has no item {item!r}"
            names = (array.name for array in self.layout.root.arrays.values())
            if dotted := next((name for name in names if name.startswith(f"{item}.")), None):
                return ValueError(
                    f"{problem}: a dot in a key, as in {dotted!r}, makes no branch. Drop --item or "
                    "`item=` to take all of its keys."
                )
        choices = []
        for group in self.layout.groups:
            branch = group.branch
            if group.averaged and branch.children:
                inner = (
                    branch.subtrees(conventions.WEIGHTS)
                    if branch.path
                    else branch.children.values()
                )
                choices += [x.name for x in (branch, *inner) if x.path and x.children]
        unread = next((f" {error}" for error in unreadable_parts(self.stored).values()), "")
        return ValueError(
            f"{problem}. Choose with --item or `item=`. The choices are: "
            f"{some_of(map(repr, choices), 20) or 'none'}. To average every model in it, use "
            f"--format same.{unread}"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model(Source):
    """A view of some of a checkpoint's leaves.

    Attributes:
        checkpoint: All of it.
        origins: Where each leaf belongs in the checkpoint, if that is not its own path.
        branches: The branches that it is made of, the weights first.
        tree: The leaves as they were nested, with lists and Flax's wrappers, if that is recorded.
        stand_ins: For a stored leaf that an average stands for, the stored leaf that is read.
    """

    checkpoint: Checkpoint
    origins: Mapping[Path, Path]
    branches: Sequence[Branch]
    tree: PyTree = None
    stand_ins: Mapping[Path, Path] = dataclasses.field(default_factory=dict)

    def origin(self, path: Path) -> Path:
        return self.origins.get(path, path)

    @functools.cached_property
    def paths(self) -> dict[Path, Path]:
        """Each leaf's path in the model, by where it belongs in the checkpoint."""
        return {self.origin(path): path for path in self.leaves}

    @functools.cached_property
    def home(self) -> Part | None:
        """The one file, or one index or folder of arrays, that holds all of it."""
        for part in self.checkpoint.stored.walk():
            start = len(part.prefix)
            is_here = (
                origin[:start] == part.prefix and origin[start:] in part.stored.leaves
                for origin in map(self.origin, self.leaves)
            )
            if not part.stored.parts and all(is_here):
                return part
        return None

    @property
    def metadata(self) -> Mapping[str, str]:
        return self.home.stored.metadata if self.home else {}

    def renamed(self, paths: Mapping[Path, Path]) -> "Model":
        """Only the leaves at the values of `paths`, under their keys."""
        leaves = {new: self.leaves[old] for new, old in paths.items()}
        origins = {new: self.origin(old) for new, old in paths.items()}
        return dataclasses.replace(self, leaves=leaves, origins=origins, tree=None)

    def replaced(self, stand_ins: Mapping[Path, Path]) -> "Model":
        """The same model, with other stored leaves read in place of some of its own."""
        stored = self.checkpoint.stored.leaves
        leaves = dict(self.leaves)
        for origin, path in self.paths.items():
            if origin in stand_ins:
                leaves[path] = stored[stand_ins[origin]]
        return dataclasses.replace(self, leaves=leaves, stand_ins=stand_ins)


def open_checkpoints(paths: Iterable[PathLike]) -> list[Checkpoint]:
    """Opens and labels them. The steps of one run are labelled once, by the last."""
    locations = [location(path) for path in paths]
    *others, last = each_of(open_stored, locations, overlap=any(map(is_remote, locations)))
    layout = label(last)
    return [
        Checkpoint(stored, layout if _has_same_tree(stored, last) else label(stored))
        for stored in (*others, last)
    ]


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


def unreadable_parts(stored: Stored) -> dict[str, Exception]:
    """The weights within a folder that could not be opened, by name."""
    return {
        part.full_name(name): error
        for part in stored.walk()
        if isinstance(part.stored, OpenedFolder)
        for name, error in part.stored.unreadable.items()
    }


def _has_same_tree(first: Stored, second: Stored) -> bool:
    def parts(stored: Stored) -> list[Any]:
        return [(x.prefix, x.stored.format.is_one_model, type(x.stored)) for x in stored.walk()]

    if first is second:
        return True
    return parts(first) == parts(second) and first.leaves.keys() == second.leaves.keys()


def _nesting(stored: Stored, choice: Choice) -> PyTree:
    nodes = {prefix: _node_at(stored, x.stored_path or x.path) for prefix, x in choice.items()}
    if any(node is None for node in nodes.values()):
        return None
    return nodes[()] if () in nodes else {key: node for (key,), node in nodes.items()}


def _node_at(stored: Stored, path: Path) -> PyTree:
    """None if the format records no nesting, or the path is some of the keys that hold `/`."""
    for part in stored.walk():
        if part.stored.nesting is not None and lies_in(path, part.prefix):
            node = part.stored.nesting
            for key in path[len(part.prefix) :]:
                node = (entries_of(node) or {}).get(key)
            if node is not None:
                return node
    return None
