"""A checkpoint as a tree of branches, and which of them mirror each other."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ema_jax._files import conventions
from ema_jax._files.formats.base import Stored
from ema_jax._files.mix.leaves import relative_distance
from ema_jax._files.mix.slices import Shape
from ema_jax._paths import Path, common_prefix, name_of, without_wrappers

MAIN = ""  # The key of a folder's main model, which adds nothing to its leaves' paths.


@dataclasses.dataclass(eq=False)
class Branch:
    """A node that holds arrays. One of Flax's wrappers counts as the array in it.

    Attributes:
        path: Where it lies in the checkpoint.
        parent: The branch that holds it.
        key: Its name there.
        children: By key.
        leaf: Its array, if it is one.
        stored_path: That array's path as it is stored, with the wrapper's key.
        part: The file or folder that it is all of, if there is one.
    """

    path: Path
    parent: "Branch | None" = dataclasses.field(default=None, repr=False)
    key: str = MAIN
    children: dict[str, "Branch"] = dataclasses.field(default_factory=dict, repr=False)
    leaf: Any = None
    stored_path: Path = ()
    part: Stored | None = dataclasses.field(default=None, repr=False)

    @staticmethod
    def of(stored: Stored, prefix: Path = ()) -> "Branch":
        root = Branch(prefix, part=stored)
        for part in stored.parts:
            if part.stored.leaves:
                child = Branch.of(part.stored, (*prefix, *part.prefix))
                child.parent = root
                child.key = part.prefix[0] if part.prefix else MAIN
                root.children[child.key] = child
        if stored.parts:
            return root
        # The keys of a model that is taken whole are kept as they are.
        leaves = stored.leaves
        paths = (
            {path: path for path in leaves}
            if stored.format.is_one_model
            else without_wrappers(leaves)
        )
        for path, stored_path in paths.items():
            node = root
            for key in path:
                if key not in node.children:
                    node.children[key] = Branch((*node.path, key), node, key)
                node = node.children[key]
            node.leaf = leaves[stored_path]
            node.stored_path = (*prefix, *stored_path)
        return root

    @property
    def name(self) -> str:
        return name_of(self.path)

    @property
    def is_folder(self) -> bool:
        return bool(self.part and self.part.parts)

    @property
    def is_one_model(self) -> bool:
        return bool(self.part and self.part.format.is_one_model)

    @property
    def is_scalar(self) -> bool:
        return self.leaf is not None and self.leaf.shape == ()

    @property
    def is_counter(self) -> bool:
        return self.is_scalar and self.leaf.dtype.kind in "iu"

    @property
    def arrays(self) -> dict[Path, "Branch"]:
        """Each array within, by its path from here."""
        if self.leaf is not None and not self.children:
            return {(): self}
        return self._arrays

    @functools.cached_property
    def _arrays(self) -> dict[Path, "Branch"]:
        start = len(self.path)
        return {x.path[start:]: x for x in self.descendants() if x.leaf is not None}

    @property
    def floats(self) -> dict[Path, "Branch"]:
        return {path: array for path, array in self.arrays.items() if array.leaf.dtype.is_floating}

    def descendants(self) -> Iterator["Branch"]:
        yield self
        for child in self.children.values():
            yield from child.descendants()

    def ancestors(self) -> Iterator["Branch"]:
        """The branches that hold this one, the nearest first."""
        node = self.parent
        while node is not None:
            yield node
            node = node.parent

    def lies_in(self, other: "Branch") -> bool:
        return other is self or other in self.ancestors()

    def has(self, *keys: str) -> bool:
        return all(key in self.children for key in keys)

    def subtrees(self, *names: conventions.Names) -> list["Branch"]:
        """The children that have one of these names, and are more than single arrays."""
        subtrees = (child for child in self.children.values() if child.children)
        return [child for child in subtrees if any(child.key in each for each in names)]

    @property
    def has_step(self) -> bool:
        counters = (child for child in self.children.values() if child.is_counter)
        return any(counter.key in conventions.STEP_COUNTERS for counter in counters)

    @functools.cached_property
    def holds_step(self) -> bool:
        return self.has_step or any(x.children and x.holds_step for x in self.children.values())

    def at(self, item: str) -> "Branch | None":
        """What lies at a path joined with `/`. A key may itself hold `/`, as Haiku's do."""
        item = item.strip("/")
        if not item:
            return self
        if self.is_folder and MAIN in self.children:
            found = self.children[MAIN].at(item)
            if found is not None:
                return found
        start = f"{item}/"
        below = {key[len(start) :]: x for key, x in self.children.items() if key.startswith(start)}
        if below:
            return _Gathered((*self.path, item), self, item, below)
        for key, child in self.children.items():
            found = child.at(item[len(key) :]) if start.startswith(f"{key}/") else None
            if found is not None:
                return found
        return None


class _Gathered(Branch):
    """The children whose keys share a start that ends in `/`, by the rest of their keys."""

    @functools.cached_property
    def _arrays(self) -> dict[Path, Branch]:
        return {
            (key, *path): array
            for key, child in self.children.items()
            for path, array in child.arrays.items()
        }


def is_named_weights(branch: Branch) -> bool:
    return branch.key in conventions.WEIGHTS or branch.key in conventions.OTHER_WEIGHTS


class Mirrors:
    """Finds the branches that have another's floating leaves, at the same paths and shapes."""

    def __init__(self, root: Branch) -> None:
        self._root = root

    @functools.cached_property
    def _by_shape(self) -> dict[Shape, list[Branch]]:
        found: dict[Shape, list[Branch]] = {}
        for array in self._root.descendants():
            if array.leaf is not None and array.leaf.dtype.is_floating:
                found.setdefault(array.leaf.shape, []).append(array)
        return found

    def holding(self, floats: Mapping[Path, Branch]) -> list[Branch]:
        """The branches that have at least these leaves. A mask may have left others out."""
        if not floats:
            return []
        path, sample = next(iter(floats.items()))
        found = []
        for array in self._by_shape[sample.leaf.shape]:
            if array is not sample and array.path[len(array.path) - len(path) :] == path:
                node = [array, *array.ancestors()][len(path)]
                if has_leaves(node, floats):
                    found.append(node)
        return found

    def counterparts(self, model: Branch) -> list[tuple[Branch, Branch]]:
        """The branches with a model's floating leaves and no others, each with what it mirrors.

        A counterpart may lack the statistics, and any `params` that all the weights lie under.
        """
        found: list[tuple[Branch, Branch]] = []
        for weights in _spellings(model):
            floats = weights.floats
            needed = {path: x for path, x in floats.items() if not _is_statistic(path)} or floats
            for other in self.holding(needed):
                taken = [model, *(each for each, _ in found)]
                overlaps = any(other.lies_in(each) or each.lies_in(other) for each in taken)
                if (
                    not overlaps
                    and has_leaves(weights, other.floats)
                    and _may_be_a_copy(other, weights)
                ):
                    found.append((other, weights))
        return found


def _may_be_a_copy(copy: Branch, weights: Branch) -> bool:
    """Any two arrays may have one shape, so a single one needs a name such as `ema_params` too."""
    if weights.children or shared_words(copy, weights):
        return True
    words = conventions.words_in(copy.key)
    return bool(words & conventions.WEIGHT_WORDS) or words <= conventions.AVERAGE_WORDS


def has_leaves(branch: Branch, floats: Mapping[Path, Branch]) -> bool:
    own = branch.arrays
    return all(
        path in own
        and own[path].leaf.shape == array.leaf.shape
        and own[path].leaf.dtype.is_floating
        for path, array in floats.items()
    )


def _spellings(model: Branch) -> Iterator[Branch]:
    if model.is_folder and len(model.children) == 1:
        (model,) = model.children.values()
    yield model
    for weights in model.subtrees(conventions.WEIGHTS):
        if all(path[0] == weights.key or _is_statistic(path) for path in model.floats):
            yield from _spellings(weights)


def _is_statistic(path: Path) -> bool:
    is_collection = len(path) > 1 and path[0] in conventions.STATISTICS
    is_running_value = name_of(path[-1:]) in conventions.STATISTIC_LEAVES
    return is_collection or conventions.FLAX_STATISTICS in path or is_running_value


def name_apart(branch: Branch, other: Branch) -> str:
    """A branch's path, below the branches that hold both it and the other."""
    return name_of(branch.path[len(common_prefix([branch.path, other.path])) :])


def shared_words(first: Branch, second: Branch) -> set[str]:
    words = conventions.words_in(name_apart(first, second))
    return (words & conventions.words_in(name_apart(second, first))) - conventions.WEIGHT_WORDS


def nearest(copy: Branch, models: Iterable[Branch]) -> list[Branch]:
    """Of a generator and a discriminator, or of two critics, a copy belongs to the nearer one.

    That goes by the branches that hold both, then by the words in both, then by the usual name.
    """

    def nearness(model: Branch) -> tuple[int, int, bool]:
        has_usual_name = any(key in conventions.WEIGHTS for key in model.path)
        ancestors = common_prefix([copy.path, model.path])
        return len(ancestors), len(shared_words(copy, model)), has_usual_name

    scores = {model: nearness(model) for model in models}
    return [model for model, score in scores.items() if score == max(scores.values())]


def stand_ins(copy: Branch, weights: Branch) -> dict[Path, Path]:
    """For each stored leaf of the weights, the stored leaf of the copy that stands for it."""
    raw = weights.arrays
    return {
        raw[path].stored_path: array.stored_path
        for path, array in copy.arrays.items()
        if path in raw and raw[path].leaf.shape == array.leaf.shape
    }


def distance(copy: Branch, weights: Branch) -> float:
    """How far a copy lies from the weights, relative to their norm."""
    raw = weights.arrays
    return relative_distance((x.leaf, raw[path].leaf) for path, x in copy.floats.items())
