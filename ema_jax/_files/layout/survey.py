"""What labelling starts from: a checkpoint's optimizers, and the rest cut into candidates."""

import functools
from collections.abc import Iterable, Iterator

from ema_jax._files import conventions
from ema_jax._files.formats.base import Stored
from ema_jax._files.formats.keras import OpenedKeras
from ema_jax._files.layout.branches import Branch, Mirrors, is_named_weights
from ema_jax._files.layout.labels import Group
from ema_jax._files.layout.optimizers import find_optimizers, mirrors_in


class Survey:
    """One checkpoint while it is labelled. A leaf belongs to the first group that claims it.

    Attributes:
        optimizers: The branches that are optimizer state, each with the evidence.
        holding_optimizers: Those, and the branches that hold one.
        moments: For each optimizer, its branches that mirror some weights.
        candidates: The other branches, each of which may be a model.
        groups: The labels so far.
        claimed: The leaves of those groups.
    """

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.root = Branch.of(stored)
        self.mirrors = Mirrors(self.root)
        self.optimizers = find_optimizers(self.root, self.mirrors)
        self.holding_optimizers = {x for each in self.optimizers for x in (each, *each.ancestors())}
        self.moments = {
            optimizer: list(mirrors_in(optimizer, self.mirrors, self.optimizers))
            for optimizer in self.optimizers
        }
        self._trained = {
            weights.arrays[path]
            for found in self.moments.values()
            for mirror in found
            for weights in mirror.weights
            for path in mirror.branch.floats
        }
        self.candidates = list(self._cut(self.root))
        self.groups: list[Group] = []
        self.claimed: set[Branch] = set()

    def add(self, group: Group, arrays: Iterable[Branch] | None = None) -> None:
        group.arrays = self.unclaimed(group.branch.arrays.values() if arrays is None else arrays)
        if group.arrays:
            self.claimed.update(group.arrays)
            self.groups.append(group)

    def unclaimed(self, arrays: Iterable[Branch]) -> list[Branch]:
        return [array for array in arrays if array not in self.claimed]

    def _cut(self, node: Branch) -> Iterator[Branch]:
        """The largest branches that hold no training state, and not several known things."""
        if node in self.optimizers:
            return
        if node.children and node.leaf is None and self._is_container(node):
            for child in node.children.values():
                yield from self._cut(child)
        else:
            yield node

    def _is_container(self, node: Branch) -> bool:
        if isinstance(node.part, OpenedKeras):
            return False
        if node.is_folder or node in self.holding_optimizers:
            return True
        weights = node.subtrees(conventions.WEIGHTS, conventions.OTHER_WEIGHTS)
        if is_named_weights(node):  # A layer within may count steps of its own.
            return bool(weights) and node.has_step
        if node.holds_step:
            return True
        subtrees = (key for key, child in node.children.items() if child.children)
        return bool(node.part and (weights or any(map(conventions.names_an_average, subtrees))))

    def is_statistics(self, branch: Branch) -> bool:
        has_its_name = branch.key in conventions.STATISTICS or branch.key in conventions.COLLECTIONS
        siblings = branch.parent.children.values() if branch.parent else ()
        return has_its_name and bool(branch.children) and any(map(is_named_weights, siblings))

    def is_trained(self, branch: Branch) -> bool:
        return bool(self._trained) and not self._trained.isdisjoint(branch.arrays.values())

    def is_surely_weights(self, branch: Branch) -> bool:
        return is_named_weights(branch) or self.is_trained(branch)

    @functools.cached_property
    def raw_candidates(self) -> set[Branch]:
        return {x for x in self.candidates if not conventions.names_an_average(x.name)}

    @functools.cached_property
    def counterparts(self) -> dict[Branch, Branch]:
        """The branches that mirror what surely is weights, each with those weights."""
        sure = [
            x for x in self.candidates if x in self.raw_candidates and self.is_surely_weights(x)
        ]
        return dict(pair for model in sure for pair in self.mirrors.counterparts(model))

    @functools.cached_property
    def train_states(self) -> set[Branch]:
        """The branches with a step or an optimizer directly in them."""
        parents = {branch.parent for branch in self.candidates if branch.parent}
        with_steps = {parent for parent in parents if parent.has_step}
        return with_steps | {x.parent for x in self.optimizers if x.parent}

    @functools.cached_property
    def optimizers_of_unknown_scalars(self) -> dict[Branch | None, Branch]:
        """By their parents: those whose moments are scalars that no weights were found for."""
        found = {}
        for optimizer, mirrors in self.moments.items():
            moments = (x for x in optimizer.floats.values() if x.key in conventions.MOMENTS)
            if not mirrors and any(moment.is_scalar for moment in moments):
                found[optimizer.parent] = optimizer
        return found

    def is_beside_known_weights(self, branch: Branch) -> bool:
        """Whether its checkpoint is of a training run, and shows which its weights are."""
        # A file that is meant for one model is judged alone, whatever lies beside it.
        scope = next((x for x in branch.ancestors() if x.is_one_model), self.root)
        return scope in self._scopes_with_weights

    @functools.cached_property
    def _scopes_with_weights(self) -> set[Branch]:
        known = [x for x in self.candidates if self.is_surely_weights(x) or x.is_one_model]
        around = {ancestor for branch in known for ancestor in branch.ancestors()}
        return {
            x for x in around if x in self.holding_optimizers or x.holds_step or _counts_steps(x)
        }


def _counts_steps(branch: Branch) -> bool:
    """Whether it has a counter such as `env_steps`, whose name is no convention."""
    counters = (child for child in branch.children.values() if child.is_counter)
    return any(conventions.STEP_WORDS.fullmatch(counter.key) for counter in counters)
