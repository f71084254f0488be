"""Finding an average in an optimizer state."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ema_jax._base import Path, PyTree, children, name_of, warn
from ema_jax._optax._order import Verdict, chain_entries, holds, judge
from ema_jax._state import (
    ParamsEmaState,
    SwitchEmaState,
    TrailState,
    has_fields,
    is_average,
    is_trail,
    typed,
)

# The fields of optax's wrappers, which in a plain dict would pass for a named_chain's names.
_NOT_NAMES = {"inner_state", "inner_states", "inner_opt_state", "opt_state", "fast_state"}
_NOT_NAMES |= {"base_optimizer_state", *SwitchEmaState._fields}


class Found(NamedTuple):
    """An average's state, or under `optax.partition` one part of it."""

    path: Path
    names: Path  # The named_chain entries that hold it, outermost first.
    state: ParamsEmaState  # Its fields are as they were stored: in NNX, boxed.
    verdict: Verdict
    trail: TrailState | None  # That of its Tracker, if it is one's.


def averages_in(node: PyTree, path: Path = ()) -> Iterator[Found]:
    """Every average in a tree."""
    if is_average(node):
        yield Found(path, (), typed(ParamsEmaState, node), Verdict(), None)
    elif holds(node, is_average):
        entries = children(node)[0]
        has_names = isinstance(node, Mapping) and path[-1:] != ("inner_states",)
        has_names &= isinstance(node, collections.OrderedDict) or not chain_entries(node)
        trail = next((typed(TrailState, child) for _, child in entries if is_trail(child)), None)
        for key, child in entries:
            for found in averages_in(child, (*path, key)):
                is_name = has_names and key not in _NOT_NAMES
                yield found._replace(
                    names=(key, *found.names) if is_name else found.names,
                    verdict=judge(node, key, found.state.ema_params) | found.verdict,
                    trail=found.trail or trail,
                )


def named(found: list[Found], name: str | None) -> list[Found]:
    """Those that answer to `name`."""
    if name is None:
        return found
    return [part for part in found if name in part.path or name == name_of(part.names)]


def several(found: list[Found]) -> ValueError:
    names = dict.fromkeys(repr(name_of(part.names)) if part.names else "unnamed" for part in found)
    return ValueError(
        f"The optimizer state holds several averages ({', '.join(names)}). Choose one with "
        "`name=`, or a TrainState's `ema_name=`. Names come from optax.named_chain."
    )


def check_places(found: list[Found]) -> None:
    """Refuses a misplaced average, and warns of one that may be."""
    for part in found:
        if part.verdict.misplaced:
            raise ValueError(
                f"The average is misplaced: {part.verdict.misplaced}. If this is not a chain "
                "(say, your own tuple of states), pass check_order=False."
            )
    for doubt in dict.fromkeys(part.verdict.doubt for part in found if part.verdict.doubt):
        warn(f"The average may be wrong: {doubt}. If it is as you mean it, pass check_order=False.")


def find(opt_state: PyTree, name: str | None, check_order: bool) -> list[Found]:
    """The parts of the one average that is meant. Raises if there is none, or it is misplaced."""
    everything = list(averages_in(opt_state))
    if not everything:
        hint = ""
        if holds(opt_state, lambda node: has_fields(node, "count", "ema")):
            hint = " It holds the state of optax.ema, which averages the updates, not the weights."
        raise ValueError(
            f"The optimizer state holds no average of the weights.{hint} Use "
            "`tx = optax.chain(optimizer, ema_jax.ema(...))` and initialise it with `tx.init` "
            "or, in a run that has begun, with ema_jax.migrate."
        )
    found = named(everything, name)
    if not found:
        names = sorted({name_of(part.names) for part in everything if part.names})
        raise ValueError(
            f"No average is named {name!r}. The names, from optax.named_chain, are {names}."
        )
    if name is None:  # A Tracker's averages step back for the run's own.
        found = [part for part in found if not part.trail] or found
    if len({part.names for part in found}) > 1:
        raise several(found)
    if check_order:
        check_places(found)
    return found
