"""The one pass that labels a checkpoint's leaves.

It finds the optimizers, cuts the rest into candidates for models, pairs stored averages with those,
and judges what is left over. The rules are in docs/rules.md.
"""

import dataclasses
import functools
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from _ema_jax import conventions
from _ema_jax.chains import Found, states_in
from _ema_jax.formats.base import Stored
from _ema_jax.formats.keras import OpenedKeras
from _ema_jax.layout.branches import (
    Branch,
    Mirrors,
    distance,
    is_named_weights,
    name_apart,
    nearest,
    stand_ins,
)
from _ema_jax.layout.choosing import ModelChooser
from _ema_jax.layout.keras import (
    KERAS_AVERAGE,
    keras_training_state,
    named_average,
    numbered_average,
)
from _ema_jax.layout.labels import NEAR, Copy, Group, Layout, Reason
from _ema_jax.layout.optimizers import Mirror, find_optimizers, mirrors_in
from _ema_jax.paths import Path, name_of

_MOST_SINGLE_ARRAYS = 8  # More of them, side by side and labelled alike, make one group.
_INCLUDE_OR_EXCLUDE = "Settle it with --include or --exclude, or in Python `include=` or `mask=`."


def label(stored: Stored) -> Layout:
    """Reads no values, but for samples of what may be a copy of the weights in an optimizer."""
    return _Labeller(stored).layout()


class _Labeller:
    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._root = Branch.of(stored)
        self._mirrors = Mirrors(self._root)
        self._optimizers = find_optimizers(self._root, self._mirrors)
        self._holding_optimizers = {
            x for each in self._optimizers for x in (each, *each.ancestors())
        }
        self._moments = {
            optimizer: list(mirrors_in(optimizer, self._mirrors, self._optimizers))
            for optimizer in self._optimizers
        }
        self._trained = {
            weights.arrays[path]
            for found in self._moments.values()
            for mirror in found
            for weights in mirror.weights
            for path in mirror.branch.floats
        }
        self._candidates = list(self._cut(self._root))

        # A leaf belongs to the first group that claims it, so the smaller groups come first.
        self._groups: list[Group] = []
        self._claimed: set[Branch] = set()
        self._averages: list[Copy] = []
        self._masters: list[Copy] = []
        self._residuals: dict[Path, Path] = {}
        self._hidden: set[Path] = set()

    def layout(self) -> Layout:
        self._label_own_averages()
        self._label_own_statistics()
        self._label_keras()
        self._label_copies_in_optimizers()
        self._label_other_averages()
        self._label_other_statistics()
        self._label_optimizers()
        self._label_candidates()
        order = {node: index for index, node in enumerate(self._root.descendants())}
        chooser = ModelChooser(self._optimizers)
        return Layout(
            root=self._root,
            groups=sorted(self._groups, key=lambda group: order[group.branch]),
            averages=self._averages,
            masters=self._masters,
            residuals=self._residuals,
            model=chooser.weights_in(self._root),
            raw_model=chooser.weights_in(self._root, raw=True),
            hidden=self._hidden,
            mirrors=self._mirrors,
            doubts=list(self._doubts()),
        )

    def _add(self, group: Group, arrays: Iterable[Branch] | None = None) -> None:
        group.arrays = self._unclaimed(group.branch.arrays.values() if arrays is None else arrays)
        if group.arrays:
            self._claimed.update(group.arrays)
            self._groups.append(group)

    def _unclaimed(self, arrays: Iterable[Branch]) -> list[Branch]:
        return [array for array in arrays if array not in self._claimed]

    def _cut(self, node: Branch) -> Iterator[Branch]:
        """The largest branches that hold no training state, and not several known things."""
        if node in self._optimizers:
            return
        if node.children and node.leaf is None and self._is_container(node):
            for child in node.children.values():
                yield from self._cut(child)
        else:
            yield node

    def _is_container(self, node: Branch) -> bool:
        if isinstance(node.part, OpenedKeras):
            return False
        if node.is_folder or node in self._holding_optimizers:
            return True
        weights = node.subtrees(conventions.WEIGHTS, conventions.OTHER_WEIGHTS)
        if is_named_weights(node):  # A layer within may count steps of its own.
            return bool(weights) and node.has_step
        if node.holds_step:
            return True
        subtrees = (key for key, child in node.children.items() if child.children)
        return bool(node.part and (weights or any(map(conventions.names_an_average, subtrees))))

    def _is_statistics(self, branch: Branch) -> bool:
        has_its_name = branch.key in conventions.STATISTICS or branch.key in conventions.COLLECTIONS
        siblings = branch.parent.children.values() if branch.parent else ()
        return has_its_name and bool(branch.children) and any(map(is_named_weights, siblings))

    def _is_trained(self, branch: Branch) -> bool:
        return bool(self._trained) and not self._trained.isdisjoint(branch.arrays.values())

    def _is_surely_weights(self, branch: Branch) -> bool:
        return is_named_weights(branch) or self._is_trained(branch)

    def _nearest_outside_optimizers(self, copy: Branch) -> list[Branch]:
        """What a copy mirrors, even if a mask left some of it out."""
        found = [
            each
            for each in self._mirrors.holding(copy.floats)
            if not any(map(each.lies_in, self._optimizers))
            and not conventions.names_an_average(name_apart(each, copy))
            and (copy.children or is_named_weights(each))
        ]
        return nearest(copy, found)

    def _label_own_averages(self) -> None:
        """The states of `ema`. One average may have several, under `optax.partition`."""
        parts: dict[Path, list[Found]] = {}
        for state in _states_of_ema(self._stored):
            parts.setdefault(state.names, []).append(state)
        by_path = {node.path: node for node in self._root.descendants()} if parts else {}
        for states in parts.values():
            pairs = [(state, by_path.get((*state.path, "ema_params"))) for state in states]
            branches = [branch for _, branch in pairs if branch is not None]
            paths = [path for branch in branches for path in branch.arrays]
            if len(set(paths)) == len(paths):
                self._label_own_average(branches, states)
            else:  # They overlap, so they are several averages that have no names.
                for state, branch in pairs:
                    self._label_own_average([branch] if branch else [], [state])

    def _label_own_average(self, branches: list[Branch], states: list[Found]) -> None:
        if not branches:
            return
        arrays = {path: array for branch in branches for path, array in branch.arrays.items()}
        largest = max(branches, key=lambda branch: len(branch.floats))
        models = self._nearest_outside_optimizers(largest)
        for weights in models or [None]:
            average = Copy(branches[0], weights, {}, arrays, states)
            if weights is not None:
                for branch in branches:
                    average.stand_ins |= stand_ins(branch, weights)
            self._averages.append(average)

        of = models[0] if models else None
        for branch in branches:
            if any(state.trail for state in states):
                reason = Reason(
                    "a Tracker's, which must go on matching its snapshots", "convention"
                )
                self._add(Group(branch, "average", reason, "none", of))
                continue
            self._add(
                Group(branch, "average", Reason("the state of ema_jax.ema", "convention"), of=of)
            )
            if branch.parent and (residual := branch.parent.children.get("ema_residual")):
                self._residuals |= stand_ins(residual, branch)

    def _label_keras(self) -> None:
        for node in self._candidates:
            if isinstance(node.part, OpenedKeras):
                state = list(keras_training_state(node))
                hidden = {array for group in state for array in group.branch.arrays.values()}
                self._hidden |= {array.stored_path for array in hidden}
                weights = set(node.arrays.values()) - hidden
                for group in state:
                    if group.role == "optimizer":
                        self._add_keras_average(numbered_average(group.branch, node, weights))
                    self._add(group)
            elif is_named_weights(node) and node.parent and node.parent.has("optimizer_variables"):
                optimizer = node.parent.children["optimizer_variables"]
                self._add_keras_average(named_average(optimizer, node))

    def _add_keras_average(self, average: Copy | None) -> None:
        if average is not None:
            self._averages.append(average)
            group = Group(average.branch, "average", KERAS_AVERAGE, of=average.weights)
            self._add(group, average.arrays.values())

    def _label_copies_in_optimizers(self) -> None:
        """A resumed run would overwrite the averaged weights with a copy that was left as it is."""
        for optimizer, found in self._moments.items():
            for mirror in found:
                if not mirror.is_moment and self._unclaimed(mirror.branch.floats.values()):
                    self._label_copy(mirror, name_of(mirror.branch.path[len(optimizer.path) :]))

    def _label_copy(self, mirror: Mirror, name: str) -> None:
        branch = mirror.branch
        models = [x for x in mirror.weights if is_named_weights(x) or x in self._raw_candidates]
        words = conventions.words_in(name)
        if not models or words & conventions.GRADIENT_WORDS:
            return
        if conventions.names_an_average(name) and words & conventions.WEIGHT_WORDS:
            reason = Reason("mirrors the weights, and is named as their average", "structure")
            if branch.key == "ema_params":
                reason = Reason("'ema_params' is the average in Kauldron", "convention")
            self._add_average(branch, models, reason)
            return

        gap, weights = min(((distance(branch, x), x) for x in models), key=operator.itemgetter(0))
        if conventions.names_an_average(name) and gap < NEAR:
            doubt = (
                f"{branch.name!r} lies in an optimizer, and is taken for an average of "
                f"{weights.name!r} by its name and its values. {_INCLUDE_OR_EXCLUDE}"
            )
            self._add_average(branch, models, Reason("is named as an average", "guess"), doubt)
        elif gap <= _rounding_of(weights):
            self._masters.append(Copy(branch, weights, stand_ins(branch, weights), branch.arrays))
            reason = Reason("a master copy: it equals the weights", "structure")
            self._add(Group(branch, "weights", reason, of=weights))
        elif gap < NEAR:
            doubt = (
                f"{branch.name!r} is copied from the last input as optimizer state, but it lies "
                f"near {weights.name!r}, as a copy of the weights would. {_INCLUDE_OR_EXCLUDE}"
            )
            reason = Reason("lies in an optimizer", "guess")
            self._add(Group(branch, "optimizer", reason, "none", weights, doubt))

    def _add_average(
        self, branch: Branch, models: list[Branch], why: Reason, doubt: str | None = None
    ) -> None:
        for weights in models:
            average = Copy(branch, weights, stand_ins(branch, weights), branch.arrays, doubt=doubt)
            if branch.parent and conventions.OPTAX_EMA.library(branch.parent.children):
                average.doubt = (
                    f"{branch.name!r} is the state of optax.ema, which starts from zero. Early in "
                    "a run it is too small, by the factor 1 - decay**count."
                )
            self._averages.append(average)
        self._add(Group(branch, "average", why, of=models[0], doubt=doubt))

    def _named_counterparts(self, models: Iterable[Branch]) -> dict[Branch, list[Branch]]:
        """The counterparts that are named as averages, each with the nearest of these models."""
        found: dict[Branch, list[Branch]] = {}
        for model in models:
            for copy, weights in self._mirrors.counterparts(model):
                if conventions.names_an_average(name_apart(copy, weights)) and self._is_apart(copy):
                    found.setdefault(copy, []).append(weights)
        return {copy: nearest(copy, weights) for copy, weights in found.items()}

    def _is_apart(self, copy: Branch) -> bool:
        """Whether it lies in no optimizer, and is no layer of a model."""
        if any(map(copy.lies_in, self._optimizers)):
            return False
        around = (x for x in copy.ancestors() if x in self._raw_candidates)
        return not any(map(self._is_surely_weights, around))

    @functools.cached_property
    def _raw_candidates(self) -> set[Branch]:
        return {x for x in self._candidates if not conventions.names_an_average(x.name)}

    def _label_other_averages(self) -> None:
        # A model file may have many thousands of arrays, and then this need not look at them.
        subtrees = (node for node in self._root.descendants() if node.children)
        keys = {node.key for node in (*subtrees, *self._candidates)}
        if not any(map(conventions.names_an_average, keys)):
            return
        models = [
            x for x in self._candidates if x in self._raw_candidates and self._may_be_a_model(x)
        ]
        reason = Reason("mirrors the weights, and is named as an average", "structure")
        for copy, weights in self._named_counterparts(models).items():
            if self._unclaimed(copy.floats.values()):
                self._add_average(copy, weights, reason)

    def _may_be_a_model(self, branch: Branch) -> bool:
        """One layer among others is no model, so `ema_norm` is not the average of `norm`."""
        if self._is_statistics(branch):
            return False
        if self._is_surely_weights(branch) or branch.part:
            return True
        if not branch.children:
            return False
        is_one_layer = not any(child.children for child in branch.children.values())
        siblings = [x for x in self._candidates if x.parent is branch.parent and x.children]
        return not is_one_layer or len(siblings) <= 2

    def _label_own_statistics(self) -> None:
        """Those of `TrainState` and `nnx.Optimizer`, which may lack some of the collections."""
        holders = {node for average in self._averages for node in average.branch.ancestors()}
        for holder in holders:
            if branch := holder.children.get("ema_collections"):
                owners = [each for each in self._averages if each.branch.lies_in(holder)]
                found = {branch: self._nearest_outside_optimizers(branch)}
                if not found[branch]:
                    found = {
                        x: self._nearest_outside_optimizers(x) for x in branch.children.values()
                    }
                raw = {copy: statistics[0] for copy, statistics in found.items() if statistics}
                for copy, statistics in raw.items():
                    for average in owners:
                        average.stand_ins = stand_ins(copy, statistics) | average.stand_ins
                reason = Reason("ema_jax's averaged statistics", "convention")
                self._add(Group(branch, "average", reason, of=next(iter(raw.values()), None)))

    def _label_other_statistics(self) -> None:
        """Those that are kept apart, as `ema_batch_stats` is beside `ema_params`."""
        models = {average.weights for average in self._averages if average.weights}
        found = self._named_counterparts(self._all_statistics()) if models else {}
        reason = Reason("mirrors the statistics, and is named as an average", "structure")
        for copy, (raw, *_) in found.items():
            if not self._unclaimed(copy.floats.values()):
                continue
            self._add(Group(copy, "average", reason, of=raw))
            # They go with the nearest average of the weights that lie beside those statistics.
            owners = [each for each in self._averages if each.weights in nearest(raw, models)]
            branches = nearest(copy, [each.branch for each in owners])
            for average in owners:
                if average.branch in branches:
                    average.stand_ins = stand_ins(copy, raw) | average.stand_ins

    def _all_statistics(self) -> Iterator[Branch]:
        """Each branch of statistics, and each collection within one."""
        for candidate in self._candidates:
            if candidate in self._raw_candidates:
                branches = candidate, *candidate.children.values()
                for branch in filter(self._is_statistics, branches):
                    yield branch
                    yield from branch.subtrees(conventions.STATISTICS)

    def _label_optimizers(self) -> None:
        for branch, reason in self._optimizers.items():
            group = Group(branch, "optimizer", reason, "none")
            group.of = next((mirror.weights[0] for mirror in self._moments[branch]), None)
            if reason.basis == "guess":
                group.doubt = (
                    f"{branch.name!r} is copied from the last input, since it {reason.rule}. If "
                    f"it holds weights, they are not averaged. {_INCLUDE_OR_EXCLUDE}"
                )
            self._add(group)

    def _label_candidates(self) -> None:
        sure = [
            x for x in self._candidates if x in self._raw_candidates and self._is_surely_weights(x)
        ]
        counterparts = {copy for model in sure for copy, _ in self._mirrors.counterparts(model)}
        singles: dict[tuple[Any, ...], list[Group]] = {}
        for branch in self._candidates:
            group = self._judge(branch, counterparts)
            if branch.children:
                self._add(group)
            else:
                alike = branch.parent, group.role, group.why, group.treatment
                singles.setdefault(alike, []).append(group)
        for (parent, *_), groups in singles.items():
            if len(groups) > _MOST_SINGLE_ARRAYS:
                self._add(dataclasses.replace(groups[0], branch=parent), (x.branch for x in groups))
            else:
                for group in groups:
                    self._add(group)

    def _judge(self, branch: Branch, counterparts: Collection[Branch]) -> Group:
        """What a candidate is, as far as no average has claimed it."""
        floats = self._unclaimed(branch.floats.values())
        parent = branch.parent
        if not floats:
            return Group(branch, "other", Reason("holds no floating array", "structure"))
        if is_named_weights(branch):
            names = conventions.WEIGHTS
            if branch.key not in names:
                names = conventions.OTHER_WEIGHTS
            rule = f"{branch.key!r} is the weights in {names.library(branch.key)}"
            return Group(branch, "weights", Reason(rule, "convention"))
        if self._is_trained(branch):
            return Group(branch, "weights", Reason("an optimizer mirrors it", "structure"))
        if branch.part and branch.is_one_model:
            reason = Reason(f"a {branch.part.format.name} file is one model", "convention")
            return Group(branch, "weights", reason)
        if self._is_statistics(branch) and parent:
            weights = next(filter(is_named_weights, parent.children.values()))
            reason = Reason(f"{branch.key!r} beside the weights is their statistics", "convention")
            return Group(branch, "statistics", reason, of=weights)
        if branch.key in conventions.METRICS:
            return Group(branch, "other", Reason("Keras's metrics", "convention"), "none")

        in_train_state = parent in self._train_states
        has_arrays = not all(array.is_scalar for array in floats)
        mirroring = {
            x for copy in counterparts if copy.lies_in(branch) for x in copy.floats.values()
        }
        if mirroring and all(array in mirroring for array in floats):
            return Group(branch, "other", Reason("mirrors the weights", "structure"))
        is_partly_claimed = not self._claimed.isdisjoint(branch.arrays.values())
        if not has_arrays and (in_train_state or is_partly_claimed):
            return Group(branch, "other", Reason("scalars of a train state", "structure"), "none")
        if not self._is_beside_known_weights(branch):
            return Group(branch, "weights", Reason("is not known to be training state", "default"))
        if mirroring and all(array in mirroring or array.is_scalar for array in floats):
            return Group(branch, "other", Reason("mirrors the weights", "structure"), "arrays")

        what = "Its arrays are averaged, and its scalars copied" if has_arrays else "It is averaged"
        doubt = (
            f"{branch.name!r} lies in a train state, and is neither its weights nor an optimizer. "
            f"{what}. That suits a second network, but not a replay buffer or a trainer's notes. "
            f"{_INCLUDE_OR_EXCLUDE}"
        )
        reason = Reason("unknown part of a train state", "guess")
        return Group(branch, "other", reason, "arrays" if has_arrays else "all", doubt=doubt)

    @functools.cached_property
    def _train_states(self) -> set[Branch]:
        """The branches with a step or an optimizer directly in them."""
        parents = {branch.parent for branch in self._candidates if branch.parent}
        return {x for x in parents if x.has_step} | {x.parent for x in self._optimizers if x.parent}

    def _is_beside_known_weights(self, branch: Branch) -> bool:
        """Whether its checkpoint is of a training run, and shows which its weights are."""
        # A file that is meant for one model is judged alone, whatever lies beside it.
        scope = next((x for x in branch.ancestors() if x.is_one_model), self._root)
        return scope in self._scopes_with_weights

    @functools.cached_property
    def _scopes_with_weights(self) -> set[Branch]:
        known = [x for x in self._candidates if self._is_surely_weights(x) or x.is_one_model]
        around = {ancestor for branch in known for ancestor in branch.ancestors()}
        return {x for x in around if x in self._holding_optimizers or x.holds_step}

    def _doubts(self) -> Iterator[str]:
        states = (node for optimizer in self._optimizers for node in optimizer.descendants())
        if any(conventions.SCHEDULE_FREE.library(node.children) for node in states):
            yield (
                "was trained with optax's schedule_free, so its weights are the point where "
                "gradients are taken, not the one to evaluate. That one is an average already: "
                "restore the last state, and call optax.contrib.schedule_free_eval_params."
            )


def _states_of_ema(stored: Stored) -> list[Found]:
    holders = [
        part
        for part in stored.walk()
        if not part.stored.parts and any("ema_step" in path for path in part.stored.leaves)
    ]
    found = []
    for part in holders:
        for state in states_in(part.stored.tree(), part.prefix):
            # The name of an item tells averages apart only if several items have some.
            names = (part.name, *state.names) if len(holders) > 1 else state.names
            found.append(state._replace(names=names))
    return found


def _rounding_of(weights: Branch) -> float:
    """How far a wider copy may be from the weights that were rounded from it."""
    bits = {1: 3, 2: 7}
    return 2.0 ** -min(bits.get(x.leaf.dtype.itemsize, 22) for x in weights.floats.values())
