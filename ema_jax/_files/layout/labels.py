"""The facts about one checkpoint. They hold no request, and no values."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ema_jax._chains import Found
from ema_jax._files import conventions
from ema_jax._files.layout.branches import Branch, Mirrors, stand_ins
from ema_jax._paths import Path

Role: TypeAlias = Literal["weights", "statistics", "average", "optimizer", "other"]

# Moments lie at least 0.8 of the weights' norm from them, and most averages much nearer.
NEAR = 0.5


class Reason(NamedTuple):
    """Why something was decided. The bases are in order of rank."""

    rule: str
    basis: Literal["flag", "convention", "structure", "guess", "default"]

    def __str__(self) -> str:
        return f"{self.rule} ({self.basis})"


@dataclasses.dataclass(eq=False)
class Group:
    """Leaves that are decided together. Every leaf of a checkpoint is in exactly one group.

    Attributes:
        branch: The subtree that holds them. A smaller group may lie within it.
        role: What they are.
        why: The evidence for that.
        treatment: Which floating leaves an average of whole checkpoints sums. With "arrays" the
            scalars are copied.
        of: The weights that it belongs to.
        doubt: What to warn of, if a guess decided its treatment and no flag has settled it.
        arrays: Its leaves.
    """

    branch: Branch
    role: Role
    why: Reason
    treatment: Literal["all", "arrays", "none"] = "all"
    of: Branch | None = None
    doubt: str | None = None
    arrays: list[Branch] = dataclasses.field(default_factory=list, repr=False)

    @property
    def floats(self) -> list[Branch]:
        return [array for array in self.arrays if array.leaf.dtype.is_floating]

    @property
    def averaged(self) -> list[Branch]:
        if self.treatment == "none":
            return []
        return [array for array in self.floats if self.treatment == "all" or not array.is_scalar]


@dataclasses.dataclass(eq=False)
class Copy:
    """A stored average of some weights.

    Attributes:
        branch: Where it lies.
        weights: The branch that it mirrors, if the checkpoint has that.
        stand_ins: For each stored leaf of those weights and their statistics, the copy's leaf.
        arrays: Its leaves, by their paths within the weights.
        states: If `ema` keeps it, that state, or its parts under `optax.partition`.
        doubt: What to warn of, if it is used as an average.
    """

    branch: Branch
    weights: Branch | None
    stand_ins: dict[Path, Path]
    arrays: dict[Path, Branch]
    states: Sequence[Found] = ()
    doubt: str | None = None

    @staticmethod
    def of(branch: Branch, weights: Branch) -> "Copy":
        return Copy(branch, weights, stand_ins(branch, weights), branch.arrays)

    @property
    def own_stand_ins(self) -> dict[Path, Path]:
        """Those of the weights alone, without statistics that are averaged elsewhere."""
        own = {array.stored_path for array in self.arrays.values()}
        return {raw: copy for raw, copy in self.stand_ins.items() if copy in own}

    @property
    def name(self) -> str:
        return self.branch.name

    @property
    def is_snapshot(self) -> bool:
        """Whether it is one of a `posthoc.Tracker`'s averages."""
        return any(state.trail for state in self.states)


class SideFile(NamedTuple):
    """An entry of a checkpoint's folder. Orbax's and zarr's own files are not listed."""

    name: str
    role: Literal["arrays", "config", "tokenizer", "resume", "duplicate", "unread", "step", "other"]
    why: Reason


# The branches that make up one model, by their paths in it. The weights come first.
Choice: TypeAlias = dict[Path, Branch]


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """What a checkpoint holds.

    Attributes:
        root: Its tree.
        groups: What each leaf is.
        averages: The stored averages. One that may be of several models is listed for each.
        masters: For each leaf of a master copy in an optimizer, the weights' leaf that it equals.
        residuals: For a leaf of a compensated average, the leaf that holds what rounding lost.
        model: What is taken where the user names no item. None, if that is unclear.
        raw_model: The same, but the trained weights where the usual name is an average's.
        hidden: Keras's training state, which is no part of a model although its file is one.
        mirrors: For a branch that the user names.
        doubts: About the checkpoint as a whole.
    """

    root: Branch
    groups: Sequence[Group]
    averages: Sequence[Copy]
    masters: Mapping[Path, Path]
    residuals: Mapping[Path, Path]
    model: Choice | None
    raw_model: Choice | None
    hidden: Collection[Path]
    mirrors: Mirrors
    doubts: Sequence[str]

    @functools.cached_property
    def group_of(self) -> dict[Path, Group]:
        """Each stored leaf's group."""
        return {array.stored_path: group for group in self.groups for array in group.arrays}

    @property
    def has_optimizer(self) -> bool:
        return any(group.role == "optimizer" for group in self.groups)

    @functools.cached_property
    def step_counters(self) -> list[Path]:
        """The stored leaves, at or near the top, in which a trainer counts its steps."""
        named = (x for x in self.root.arrays.values() if x.key == conventions.TRAIN_STEP)
        return [x.stored_path for x in named if x.is_counter and len(x.path) < 3]

    @functools.cached_property
    def averaged(self) -> set[Path]:
        """The stored leaves that an average of whole checkpoints sums."""
        return {array.stored_path for group in self.groups for array in group.averaged}
