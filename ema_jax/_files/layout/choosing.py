"""Which branches make up the one model of a checkpoint, where the user has named none."""

from collections.abc import Callable, Collection
from typing import TypeAlias

from ema_jax._files import conventions
from ema_jax._files.layout.branches import MAIN, Branch, is_named_weights
from ema_jax._files.layout.labels import Choice


class ModelChooser:
    def __init__(self, optimizers: Collection[Branch], holding: Collection[Branch]) -> None:
        """`holding` is the optimizers, and the branches that hold one."""
        self._optimizers = optimizers
        self._holding = holding

    def weights_in(self, node: Branch, *, raw: bool = False) -> Choice | None:
        """A model as it is; of a train state its weights, or its variables if it has statistics.

        None, if that is ambiguous. The `raw` weights are those beside the optimizer, where a
        trainer saves its average under the usual name and the train state apart, as openpi does.
        """
        if node.is_one_model:
            return {(): node}
        if node.is_folder and MAIN in node.children:
            return self.weights_in(node.children[MAIN], raw=raw)
        # Each further way counts only where those before leave it unclear.
        for named in (_usual_subtrees, _other_subtrees, _single_arrays):
            choice = self._weights_named(named, node, raw)
            if choice is not None:
                return choice
        parts = [
            part
            for part in node.children.values()
            if part not in self._optimizers and not conventions.names_an_average(part.key)
        ]
        return self.weights_in(parts[0], raw=raw) if node.is_folder and len(parts) == 1 else None

    def _weights_named(self, named: "_Named", node: Branch, raw: bool) -> Choice | None:
        weights = named(node)
        states = [child for child in node.children.values() if self._is_train_state(named, child)]
        has_step = node.has(conventions.TRAIN_STEP)
        shows_training = node in self._holding or bool(weights and has_step)
        if not (shows_training or states or node.is_folder):
            return {(): node}  # {"encoder": ..., "decoder": ...}

        has_own_weights = len(weights) == 1 and weights[0] not in states
        is_state_itself = has_step or any(x in self._optimizers for x in node.children.values())
        yields_to_state = raw and len(states) == 1 and not is_state_itself
        if has_own_weights and not yields_to_state:
            return with_statistics(weights[0], self._holding)  # {"params": ..., "opt_state": ...}
        if len(states) == 1 and len(weights) < 2:
            return self._weights_named(named, states[0], raw)  # {"state": {"params": ...}}
        if len(node.children) == 1 and not shows_training:
            return self.weights_in(*node.children.values(), raw=raw)  # A folder of one part.
        return None

    def _is_train_state(self, named: "_Named", node: Branch) -> bool:
        """Whether this is, or holds, weights with a step or an optimizer beside them."""
        if not node.children or node in self._optimizers:
            return False
        if named(node) and (node.has(conventions.TRAIN_STEP) or node in self._holding):
            return True
        return any(self._is_train_state(named, child) for child in node.children.values())


_Named: TypeAlias = Callable[[Branch], list[Branch]]  # The children that are named as weights.


def _usual_subtrees(node: Branch) -> list[Branch]:
    return node.subtrees(conventions.WEIGHTS)


def _other_subtrees(node: Branch) -> list[Branch]:
    return node.subtrees(conventions.OTHER_WEIGHTS)


def _single_arrays(node: Branch) -> list[Branch]:
    return [x for x in node.children.values() if x.leaf is not None and is_named_weights(x)]


def with_statistics(weights: Branch, holding_optimizers: Collection[Branch] = ()) -> Choice:
    """The weights alone or, if statistics lie beside them, all of those variables."""
    state = weights.parent
    assert state is not None
    statistics = state.subtrees(conventions.STATISTICS)
    beside = [branch for branch in statistics if branch not in holding_optimizers]
    for holder in state.subtrees(conventions.COLLECTIONS):
        beside += holder.children.values()
    if not beside:
        return {(): weights}
    return {(branch.key,): branch for branch in (weights, *beside)}
