"""Which average of an old state each average of a new state continues."""

import dataclasses
import itertools
from typing import Any

import jax

from _ema_jax.chains import Found
from _ema_jax.paths import Path, PyTree, name_of, unwrapped_path
from ema_jax._base import by_path, to_numpy
from ema_jax._optax._find import averages_in
from ema_jax._state import TrailState


@dataclasses.dataclass(eq=False)
class Average:
    """One average, which `optax.partition` and `masked` may have cut into parts."""

    names: Path
    trail: TrailState | None  # Its Tracker's checksums. None if it belongs to no Tracker.
    parts: list[Found]
    is_kauldrons: bool = False

    @property
    def is_trackers(self) -> bool:
        return self.trail is not None

    def leaves(self, field: str = "ema_params") -> dict[Path, Any]:
        """The leaves under one field of the state, from all parts."""
        leaves: dict[Path, Any] = {}
        for part in self.parts:
            leaves |= by_path(getattr(part.state, field))
        return leaves

    def counter(self, field: str) -> Any:
        """A scalar field of the state, or None if its option is off."""
        return next(iter(self.leaves(field).values()), None)

    def __str__(self) -> str:
        return repr(name_of(self.names)) if self.names else "the unnamed average"


def whole_averages(state: PyTree) -> list[Average]:
    """The averages in a state. Parts with the same names and no leaf in common are one average."""
    averages: list[Average] = []
    for part in averages_in(state):
        paths = by_path(part.state.ema_params).keys()
        for average in averages:
            if average.names == part.names and paths.isdisjoint(average.leaves()):
                average.parts.append(part)
                break
        else:
            averages.append(Average(part.names, part.trail, [part]))
    return averages


def matched(olds: list[Average], news: list[Average]) -> dict[Average, Average]:
    """The old average of each new one that has one. The rules are tried from the strictest."""
    olds = sorted(olds, key=lambda old: old.is_kauldrons)  # Our own come first.
    unnamed_olds = [old for old in olds if not old.names]
    unnamed_news = [new for new in news if not new.names]
    kauldrons = [old for old in olds if old.is_kauldrons]

    def have_the_same_names(old: Average, new: Average) -> bool:
        return old.names == new.names

    def have_the_same_last_name(old: Average, new: Average) -> bool:
        return old.names[-1:] == new.names[-1:]  # Its chain was wrapped in another.

    def one_is_the_only_unnamed(old: Average, new: Average) -> bool:
        return unnamed_olds == [old] or unnamed_news == [new]

    def old_is_the_only_kauldron_stage(old: Average, new: Average) -> bool:
        return kauldrons == [old]

    rules = (
        have_the_same_names,
        have_the_same_last_name,
        one_is_the_only_unnamed,
        old_is_the_only_kauldron_stage,
    )
    matches: dict[Average, Average] = {}
    for rule, new, old in itertools.product(rules, news, olds):
        are_free = new not in matches and old not in matches.values()
        if are_free and rule(old, new) and _may_continue(old, new):
            matches[new] = old
    return matches


def _may_continue(old: Average, new: Average) -> bool:
    """A Tracker's average goes on only with the same schedules, and no leaf that it never saw."""
    if old.trail is None or new.trail is None:
        return old.is_trackers == new.is_trackers
    if _schedules_checksum(old.trail) != _schedules_checksum(new.trail):
        return False
    stored = old.leaves().keys()
    seen = stored | set(map(unwrapped_path, stored))
    return new.leaves().keys() <= seen


def _schedules_checksum(trail: TrailState) -> Any:
    return to_numpy(jax.tree.leaves(trail.ema_trail_schedules)[0])
