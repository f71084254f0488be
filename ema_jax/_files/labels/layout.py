"""The facts about one checkpoint. They hold no request, and no values."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ema_jax._chains import Found
from ema_jax._files.labels.branches import Branch
from ema_jax._paths import Path

Role: TypeAlias = Literal["weights", "statistics", "average", "optimizer", "other", "unknown"]


class Reason(NamedTuple):
    rule: str
    basis: Literal["flag", "convention", "structure", "default"] = "convention"

    def __str__(self) -> str:
        return f"{self.rule} ({self.basis})"


@dataclasses.dataclass(eq=False)
class Group:
    """Leaves that are decided together. Every leaf of a checkpoint is in exactly one group.

    Attributes:
        branch: The subtree that holds them. A smaller group may lie within it.
        role: What they are. An average refuses "unknown" ones, unless a flag settles them.
        why: The evidence for that.
        is_averaged: Whether its floating leaves are summed, and not copied from the last input.
        of: The weights that it belongs to.
        arrays: Its leaves.
    """

    branch: Branch
    role: Role
    why: Reason
    is_averaged: bool
    of: Branch | None
    arrays: list[Branch] = dataclasses.field(repr=False)

    @property
    def floats(self) -> list[Branch]:
        return [array for array in self.arrays if array.leaf.dtype.is_floating]


@dataclasses.dataclass(eq=False)
class Copy:
    """A stored average of some weights.

    Attributes:
        branch: Where it lies.
        weights: The branch that it mirrors, if the checkpoint has that.
        stand_ins: For each stored leaf of those weights, the copy's stored leaf.
        statistics: The same for their statistics, where those are averaged apart.
        states: If `ema` keeps it, that state, or its parts under `optax.partition`.
        parts: The branches of those parts.
    """

    branch: Branch
    weights: Branch | None
    stand_ins: dict[Path, Path]
    statistics: dict[Path, Path] = dataclasses.field(default_factory=dict)
    states: Sequence[Found] = ()
    parts: Sequence[Branch] = ()

    @property
    def name(self) -> str:
        return self.branch.name

    @property
    def arrays(self) -> dict[Path, Branch]:
        """Its leaves, by their keys within the weights."""
        return {x: y for part in self.parts or [self.branch] for x, y in part.spelled().items()}

    @property
    def is_snapshot(self) -> bool:
        """Whether it is one of a `posthoc.Tracker`'s averages."""
        return any(state.trail for state in self.states)


@dataclasses.dataclass(eq=False)
class Layout:
    """What a checkpoint holds. The rules fill it in, and the first claim on a leaf stands.

    Attributes:
        root: Its tree.
        is_train_state: False if it is all one model.
        models: The branches that are raw weights.
        groups: What each leaf is.
        group_of: Each stored leaf's group.
        averages: The stored averages. One that may be of several models is listed for each.
        masters: For each leaf of a master copy, the weights' leaf that it must go on matching.
        residuals: For a leaf of a compensated average, the leaf that holds what rounding lost.
    """

    root: Branch
    is_train_state: bool = False
    models: list[Branch] = dataclasses.field(default_factory=list)
    groups: list[Group] = dataclasses.field(default_factory=list)
    group_of: dict[Path, Group] = dataclasses.field(default_factory=dict)
    averages: list[Copy] = dataclasses.field(default_factory=list)
    masters: dict[Path, Path] = dataclasses.field(default_factory=dict)
    residuals: dict[Path, Path] = dataclasses.field(default_factory=dict)

    def claim(
        self,
        branch: Branch,
        role: Role,
        why: Reason,
        *,
        is_averaged: bool | None = None,
        of: Branch | None = None,
        arrays: Iterable[Branch] | None = None,
    ) -> None:
        """Makes a group of a branch's leaves, or of these `arrays` in it, that are still free."""
        free = self.unclaimed(branch.arrays if arrays is None else arrays)
        if is_averaged is None:
            is_averaged = role in ("weights", "statistics", "average")
        if free:
            self.groups.append(Group(branch, role, why, is_averaged, of, free))
            self.group_of |= {array.stored_path: self.groups[-1] for array in free}

    def unclaimed(self, arrays: Iterable[Branch]) -> list[Branch]:
        return [array for array in arrays if array.stored_path not in self.group_of]

    @functools.cached_property
    def averaged(self) -> set[Path]:
        """The stored leaves that an average of whole checkpoints sums."""
        return {x.stored_path for group in self.groups if group.is_averaged for x in group.floats}

    @functools.cached_property
    def step_counters(self) -> list[Path]:
        """The stored leaves, at or near the top, in which a trainer counts its steps."""
        named = (x for x in self.root.arrays if x.key == "step" and x.is_counter)
        return [x.stored_path for x in named if x.name.count("/") < 2]
