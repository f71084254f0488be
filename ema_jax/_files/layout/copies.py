"""Labelling the copies of the weights: stored averages, their statistics, and master copies."""

import dataclasses
import operator
from collections.abc import Iterable, Iterator

from ema_jax._chains import Found, states_in
from ema_jax._files import conventions
from ema_jax._files.formats.base import Stored
from ema_jax._files.formats.keras import OpenedKeras
from ema_jax._files.layout.branches import (
    Branch,
    distance,
    is_named_weights,
    name_apart,
    nearest,
    stand_ins,
)
from ema_jax._files.layout.keras import (
    KERAS_AVERAGE,
    keras_training_state,
    named_average,
    numbered_average,
)
from ema_jax._files.layout.labels import NEAR, Copy, Group, Reason
from ema_jax._files.layout.optimizers import Mirror
from ema_jax._files.layout.survey import Survey
from ema_jax._files.layout.suspects import INCLUDE_OR_EXCLUDE, doubt_of_optax_ema, lies_in_optax_ema
from ema_jax._paths import Path, name_of


class Copies:
    """Claims those leaves in the survey. The attributes are those of a `Layout`."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self.averages: list[Copy] = []
        self.masters: dict[Path, Path] = {}
        self.residuals: dict[Path, Path] = {}
        self.hidden: set[Path] = set()

    def label(self) -> None:
        """The surest come first."""
        self._label_own_averages()
        self._label_own_statistics()
        self._label_keras()
        self._label_copies_in_optimizers()
        self._label_other_averages()
        self._label_other_statistics()
        self._label_other_masters()

    def _label_own_averages(self) -> None:
        """The states of `ema`. One average may have several, under `optax.partition`."""
        parts: dict[Path, list[Found]] = {}
        for state in _states_of_ema(self._survey.stored):
            parts.setdefault(state.names, []).append(state)
        by_path = {node.path: node for node in self._survey.root.descendants()} if parts else {}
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
            self.averages.append(average)

        of = models[0] if models else None
        for branch in branches:
            if any(state.trail for state in states):
                reason = Reason(
                    "a Tracker's, which must go on matching its snapshots", "convention"
                )
                self._survey.add(Group(branch, "average", reason, "none", of))
                continue
            self._survey.add(
                Group(branch, "average", Reason("the state of ema_jax.ema", "convention"), of=of)
            )
            if branch.parent and (residual := branch.parent.children.get("ema_residual")):
                self.residuals |= stand_ins(residual, branch)

    def _nearest_outside_optimizers(self, copy: Branch) -> list[Branch]:
        """What a copy mirrors, even if a mask left some of it out."""
        found = [
            each
            for each in self._survey.mirrors.holding(copy.floats)
            if not any(map(each.lies_in, self._survey.optimizers))
            and not conventions.names_an_average(name_apart(each, copy))
            and (copy.children or is_named_weights(each))
        ]
        return nearest(copy, found)

    def _label_own_statistics(self) -> None:
        """Those of `TrainState` and `nnx.Optimizer`, which may lack some of the collections."""
        holders = {node for average in self.averages for node in average.branch.ancestors()}
        for holder in holders:
            if branch := holder.children.get("ema_collections"):
                owners = [each for each in self.averages if each.branch.lies_in(holder)]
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
                self._survey.add(
                    Group(branch, "average", reason, of=next(iter(raw.values()), None))
                )

    def _label_keras(self) -> None:
        for node in self._survey.candidates:
            if isinstance(node.part, OpenedKeras):
                state = list(keras_training_state(node))
                hidden = {array for group in state for array in group.branch.arrays.values()}
                self.hidden |= {array.stored_path for array in hidden}
                weights = set(node.arrays.values()) - hidden
                for group in state:
                    if group.role == "optimizer":
                        self._add_keras_average(numbered_average(group, node, weights))
                    self._survey.add(group)
            elif is_named_weights(node) and node.parent:
                optimizer = node.parent.children.get(conventions.KERAS_OPTIMIZER_VARIABLES)
                if optimizer is not None:
                    self._add_keras_average(named_average(optimizer, node))

    def _add_keras_average(self, average: Copy | None) -> None:
        if average is not None:
            self.averages.append(average)
            group = Group(average.branch, "average", KERAS_AVERAGE, of=average.weights)
            self._survey.add(group, average.arrays.values())

    def _label_copies_in_optimizers(self) -> None:
        """A resumed run would overwrite the averaged weights with a copy that was left as it is."""
        for optimizer, found in self._survey.moments.items():
            for mirror in found:
                if not mirror.is_moment and self._survey.unclaimed(mirror.branch.floats.values()):
                    self._label_copy(mirror, name_of(mirror.branch.path[len(optimizer.path) :]))

    def _label_copy(self, mirror: Mirror, name: str) -> None:
        branch = mirror.branch
        models = [
            x for x in mirror.weights if is_named_weights(x) or x in self._survey.raw_candidates
        ]
        words = conventions.words_in(name)
        if not models or conventions.names_a_gradient(name):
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
                f"{weights.name!r} by its name and its values. {INCLUDE_OR_EXCLUDE}"
            )
            self._add_average(branch, models, Reason("is named as an average", "guess"), doubt)
        elif gap <= _rounding_of(weights):
            self._add_master(branch, weights)
        elif gap < NEAR:
            doubt = (
                f"{branch.name!r} is copied from the last input as optimizer state, but it lies "
                f"near {weights.name!r}, as a copy of the weights would. {INCLUDE_OR_EXCLUDE}"
            )
            reason = Reason("lies in an optimizer", "guess")
            self._survey.add(Group(branch, "optimizer", reason, "none", weights, doubt))

    def _add_master(self, branch: Branch, weights: Branch) -> None:
        self.masters |= {copy: raw for raw, copy in stand_ins(branch, weights).items()}
        reason = Reason("a master copy: it equals the weights", "structure")
        self._survey.add(Group(branch, "weights", reason, of=weights))

    def _add_average(
        self, branch: Branch, models: list[Branch], why: Reason, doubt: str | None = None
    ) -> None:
        for weights in models:
            average = dataclasses.replace(Copy.of(branch, weights), doubt=doubt)
            if lies_in_optax_ema(branch):
                average.doubt = (
                    f"{branch.name!r} is the state of optax.ema, which starts from zero. Early in "
                    "a run it is too small, by the factor 1 - decay**count."
                )
            self.averages.append(average)
        doubt = doubt or doubt_of_optax_ema(branch, self._survey.mirrors)
        self._survey.add(Group(branch, "average", why, of=models[0], doubt=doubt))

    def _named_counterparts(self, models: Iterable[Branch]) -> dict[Branch, list[Branch]]:
        """The counterparts that are named as averages, each with the nearest of these models."""
        found: dict[Branch, list[Branch]] = {}
        for model in models:
            for copy, weights in self._survey.mirrors.counterparts(model):
                if conventions.names_an_average(name_apart(copy, weights)) and self._is_apart(copy):
                    found.setdefault(copy, []).append(weights)
        return {copy: nearest(copy, weights) for copy, weights in found.items()}

    def _is_apart(self, copy: Branch) -> bool:
        """Whether it lies in no optimizer, and is no layer of a model."""
        if any(map(copy.lies_in, self._survey.optimizers)):
            return False
        around = (x for x in copy.ancestors() if x in self._survey.raw_candidates)
        return not any(map(self._survey.is_surely_weights, around))

    def _label_other_averages(self) -> None:
        # A model file may have many thousands of arrays, and then this need not look at them.
        subtrees = (node for node in self._survey.root.descendants() if node.children)
        keys = {node.key for node in (*subtrees, *self._survey.candidates)}
        if not any(map(conventions.names_an_average, keys)):
            return
        models = [
            x
            for x in self._survey.candidates
            if x in self._survey.raw_candidates and self._may_be_a_model(x)
        ]
        reason = Reason("mirrors the weights, and is named as an average", "structure")
        for copy, weights in self._named_counterparts(models).items():
            if self._survey.unclaimed(copy.floats.values()):
                self._add_average(copy, weights, reason)

    def _may_be_a_model(self, branch: Branch) -> bool:
        """One layer among others is no model, so `ema_norm` is not the average of `norm`."""
        if self._survey.is_statistics(branch):
            return False
        if self._survey.is_surely_weights(branch) or branch.part:
            return True
        if not branch.children:
            return False
        is_one_layer = not any(child.children for child in branch.children.values())
        siblings = [x for x in self._survey.candidates if x.parent is branch.parent and x.children]
        return not is_one_layer or len(siblings) <= 2

    def _label_other_statistics(self) -> None:
        """Those that are kept apart, as `ema_batch_stats` is beside `ema_params`."""
        models = {average.weights for average in self.averages if average.weights}
        found = self._named_counterparts(self._all_statistics()) if models else {}
        reason = Reason("mirrors the statistics, and is named as an average", "structure")
        for copy, (raw, *_) in found.items():
            if not self._survey.unclaimed(copy.floats.values()):
                continue
            self._survey.add(Group(copy, "average", reason, of=raw))
            # They go with the nearest average of the weights that lie beside those statistics.
            owners = [each for each in self.averages if each.weights in nearest(raw, models)]
            branches = nearest(copy, [each.branch for each in owners])
            for average in owners:
                if average.branch in branches:
                    average.stand_ins = stand_ins(copy, raw) | average.stand_ins

    def _all_statistics(self) -> Iterator[Branch]:
        """Each branch of statistics, and each collection within one."""
        for candidate in self._survey.candidates:
            if candidate in self._survey.raw_candidates:
                branches = candidate, *candidate.children.values()
                for branch in filter(self._survey.is_statistics, branches):
                    yield branch
                    yield from branch.subtrees(conventions.STATISTICS)

    def _label_other_masters(self) -> None:
        """A target network may equal the weights too, but is no wider than they are."""
        for copy, weights in self._survey.counterparts.items():
            rounding = _rounding_of(weights)
            is_free = self._survey.unclaimed(copy.floats.values())
            if is_free and _rounding_of(copy) < rounding and distance(copy, weights) <= rounding:
                self._add_master(copy, weights)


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
