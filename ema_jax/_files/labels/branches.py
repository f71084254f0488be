"""A checkpoint as a tree of branches, whatever its format, and which of them mirror each other."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ema_jax._files import conventions
from ema_jax._files.formats.base import Stored
from ema_jax._files.labels.keys import parts_of, without_first_parts
from ema_jax._paths import Path, common_prefix, name_of, without_wrappers

MAIN = "/"  # The key of a folder's main model, which adds nothing to its leaves' names.


@dataclasses.dataclass(eq=False)
class Branch:
    """A node that holds arrays. One of Flax's wrappers counts as the array in it.

    Attributes:
        path: The keys from the root to here.
        parent: The branch that holds it.
        children: By key.
        part: The file or folder that it is all of, if there is one.
        leaf: Its array, if it is one.
        stored_path: That array's path as it is stored.
        spelling: The same as an output has it, without the key of Flax's wrapper.
        depth_of_file: How many keys of that path name folders and files.
    """

    path: Path
    parent: "Branch | None" = dataclasses.field(default=None, repr=False)
    children: dict[str, "Branch"] = dataclasses.field(default_factory=dict, repr=False)
    part: Stored | None = dataclasses.field(default=None, repr=False)
    leaf: Any = None
    stored_path: Path = ()
    spelling: Path = ()
    depth_of_file: int = 0

    @property
    def key(self) -> str:
        return self.path[-1] if self.path else ""

    @property
    def name(self) -> str:
        return name_of(tuple(key for key in self.path if key != MAIN))

    def __str__(self) -> str:
        return repr(self.name) if self.name else "the main model"

    @property
    def is_folder(self) -> bool:
        return bool(self.part and self.part.parts)

    @property
    def is_scalar(self) -> bool:
        return self.leaf is not None and self.leaf.shape == ()

    @property
    def is_counter(self) -> bool:
        return self.leaf is not None and self.leaf.size == 1 and self.leaf.dtype.kind in "iu"

    @functools.cached_property
    def arrays(self) -> list["Branch"]:
        return [node for node in self.descendants() if node.leaf is not None]

    @functools.cached_property
    def floats(self) -> dict[Path, "Branch"]:
        """Each floating array within, by its path from here."""
        start = len(self.path)
        return {x.path[start:]: x for x in self.arrays if x.leaf.dtype.is_floating}

    def spelled(self, *, with_own_key: bool = False) -> dict[Path, "Branch"]:
        """Each array within, by the rest of its key as that is stored."""
        depth = sum(key != MAIN for key in (self.path[:-1] if with_own_key else self.path))

        def rest(array: Branch) -> Path:
            if depth <= array.depth_of_file:
                return array.spelling[depth:]
            in_file = array.spelling[array.depth_of_file :]
            return without_first_parts(in_file, depth - array.depth_of_file)

        # One array alone keeps the key of its wrapper, if it has one.
        return {rest(x) or x.stored_path[len(x.spelling) :]: x for x in self.arrays}

    def child(self, key: str) -> "Branch":
        if key not in self.children:
            self.children[key] = Branch((*self.path, key), self)
        return self.children[key]

    def descendants(self) -> Iterator["Branch"]:
        waiting: list[Branch] = [self]
        while waiting:
            node = waiting.pop()
            yield node
            waiting += reversed(node.children.values())

    def ancestors(self) -> Iterator["Branch"]:
        """The branches that hold this one, the nearest first."""
        node = self.parent
        while node is not None:
            yield node
            node = node.parent

    def lies_in(self, other: "Branch") -> bool:
        return self.path[: len(other.path)] == other.path

    def has(self, *keys: str) -> bool:
        return all(key in self.children for key in keys)

    def down(self, path: Path) -> "Branch | None":
        node: Branch | None = self
        for key in path:
            node = node and node.children.get(key)
        return node

    def at(self, item: str) -> "Branch | None":
        """What a user's path names. A folder's main model answers to its file's name too."""
        if not item.strip("/"):
            return self
        if not self.is_folder:
            return self.down(parts_of((item,)))
        first, _, rest = item.strip("/").partition("/")
        if first in self.children:
            return self.children[first].at(rest)
        main = self.children.get(MAIN)
        if main is None or main.part is None:
            return None
        is_its_name = first == main.part.path.name.partition(".")[0]
        return (is_its_name and main.at(rest)) or main.at(item)


def tree_of(stored: Stored) -> Branch:
    root = Branch(())
    _grow(root, stored, ())
    return root


def _grow(node: Branch, stored: Stored, prefix: Path) -> None:
    node.part = stored
    for part in stored.parts:
        if part.stored.leaves:
            child = node.child(part.prefix[0] if part.prefix else MAIN)
            _grow(child, part.stored, (*prefix, *part.prefix))
    if stored.parts:
        return
    for plain, path in without_wrappers(stored.leaves).items():
        array = functools.reduce(Branch.child, parts_of(plain), node)
        while array.leaf is not None:  # Both `a.b` and `a/b` are stored.
            array = array.child(name_of(path))
        array.leaf = stored.leaves[path]
        array.stored_path = (*prefix, *path)
        array.spelling = (*prefix, *(plain if stored.format.has_wrappers else path))
        array.depth_of_file = len(prefix)


def has_leaves_of(branch: Branch, floats: Mapping[Path, Branch]) -> bool:
    """Whether it has at least these floating leaves, at the same paths and shapes."""
    for path, array in floats.items():
        own = branch.down(path)
        if own is None or own.leaf is None or not own.leaf.dtype.is_floating:
            return False
        if own.leaf.shape != array.leaf.shape:
            return False
    return bool(floats)


def mirrors(copy: Branch, weights: Branch) -> bool:
    """Whether `copy` has the floating leaves of `weights` and no others. It may lack statistics."""
    if copy.lies_in(weights) or weights.lies_in(copy) or not has_leaves_of(weights, copy.floats):
        return False
    return all(path in copy.floats or _is_statistic(path) for path in weights.floats)


def _is_statistic(path: Path) -> bool:
    in_a_collection = any(key in conventions.STATISTICS for key in path[:-1])
    return in_a_collection or name_of(path[-1:]) in conventions.STATISTIC_LEAVES


def unwrappings(model: Branch) -> Iterator[Branch]:
    """A model, and the branches within it that are all its weights, as `params/params` is."""
    yield model
    for child in model.children.values():
        if child.key == MAIN or (child.key in conventions.WEIGHTS and child.children):
            others = (x for x in model.floats if x[0] != child.key and not _is_statistic(x))
            if child.key == MAIN or next(others, None) is None:
                yield from unwrappings(child)


def mirrors_of(model: Branch) -> list[tuple[Branch, Branch]]:
    """Every branch of the checkpoint that mirrors a model, with the part of it that it mirrors."""
    *_, root = model, *model.ancestors()
    found: list[tuple[Branch, Branch]] = []
    for weights in unwrappings(model):
        for node in root.descendants():
            may_fit = not weights.children.keys().isdisjoint(node.children) or not weights.children
            is_new = may_fit and not any(node.lies_in(each) for each, _ in found)
            if is_new and mirrors(node, weights) and not node.lies_in(model):
                found.append((node, weights))
    return found


def nearest(copy: Branch, models: Iterable[Branch]) -> list[Branch]:
    """Of a generator and a discriminator, or of two critics, a copy belongs to the nearer one.

    That goes by the branches that hold both, then by the words in both, then by the usual name.
    """
    words = conventions.words_in(copy.name) - conventions.WEIGHT_WORDS

    def nearness(model: Branch) -> tuple[int, int, bool]:
        shared_words = words & conventions.words_in(model.name)
        has_usual_name = any(key in conventions.WEIGHTS for key in model.path)
        return len(common_prefix([copy.path, model.path])), len(shared_words), has_usual_name

    scores = {model: nearness(model) for model in models}
    return [model for model, score in scores.items() if score == max(scores.values())]


def stand_ins(copy: Branch, weights: Branch) -> dict[Path, Path]:
    """For each stored leaf of the weights, the stored leaf of the copy that stands for it."""
    pairs = ((weights.down(array.path[len(copy.path) :]), array) for array in copy.arrays)
    return {
        raw.stored_path: array.stored_path
        for raw, array in pairs
        if raw and raw.leaf is not None and raw.leaf.shape == array.leaf.shape
    }
