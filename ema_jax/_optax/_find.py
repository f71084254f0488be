"""Finding an average in an optimizer state, and checking its place in the chain."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from ema_jax._base import Path, PyTree, children, name_of
from ema_jax._state import (
    ParamsEmaState,
    SwitchEmaState,
    fields,
    has_fields,
    is_average,
    is_switch,
    is_trail,
    typed,
)

# Fields that wrap a transform and add nothing: optax.masked, inject_hyperparams and partition.
_WRAPPING = ("inner_state", "inner_states")
_AROUND = {"fast_state": "optax.lookahead", "base_optimizer_state": "schedule_free or mechanize"}
_NOT_NAMES = {*_WRAPPING, *_AROUND, "inner_opt_state", *SwitchEmaState._fields, "opt_state"}


class Found(NamedTuple):
    """An average's state, or under `optax.partition` one part of it."""

    path: Path
    names: Path  # The named_chain entries that hold it, outermost first.
    state: ParamsEmaState  # Its fields are as they were stored: in NNX, boxed.
    misplaced: str | None


def _holds(node: Any, matches: Callable[[Any], bool]) -> bool:
    return any(map(matches, jax.tree.leaves(node, is_leaf=matches)))


def _is_chain(node: Any) -> bool:
    return type(node) in (tuple, list, collections.OrderedDict)


def _only_averages(node: Any) -> bool:
    """Whether this is the state of transforms that all leave the updates alone."""
    known = fields(node)
    if is_average(node) or is_trail(node):
        return True
    if "inner_state" in known and "notfinite_count" not in known:
        return _only_averages(known["inner_state"])
    if "inner_states" in known:
        node = known["inner_states"]
    if is_switch(node) or not (_is_chain(node) or isinstance(node, dict)):
        return False
    parts = [child for _, child in children(node)[0]]
    return bool(parts) and all(map(_only_averages, parts))


def _misplaced(before: list[Any], after: list[Any]) -> str | None:
    if not all(map(_only_averages, after)):
        return (
            "another transform follows it in the chain, so it averages weights that the model "
            "never has. Put it last: optax.chain(optimizer, ema_jax.ema(...))"
        )
    if _holds(before, lambda node: has_fields(node, "mini_step", "gradient_step")):
        return (
            "it follows optax.MultiSteps, so it would advance on every mini-step. Put it inside: "
            "optax.MultiSteps(optax.chain(optimizer, ema_jax.ema(...)), k)"
        )
    return None


def averages_in(
    node: PyTree, path: Path = (), names: Path = (), misplaced: str | None = None
) -> Iterator[Found]:
    """Every average in a tree."""
    if is_average(node):
        yield Found(path, names, typed(ParamsEmaState, node), misplaced)
    elif _holds(node, is_average):
        entries = children(node)[0]
        parts = [child for _, child in entries]
        has_names = isinstance(node, Mapping) and path[-1:] != ("inner_states",)
        for index, (key, child) in enumerate(entries):
            problem = misplaced
            if key in _AROUND:
                problem = (
                    f"it is inside {_AROUND[key]}, which changes the updates after it. "
                    "Put it outside: optax.chain(wrapped_optimizer, ema_jax.ema(...))"
                )
            elif _is_chain(node):
                problem = problem or _misplaced(parts[:index], parts[index + 1 :])
            named = has_names and key not in _NOT_NAMES
            yield from averages_in(child, (*path, key), (*names, key) if named else names, problem)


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


def refuse_misplaced(found: list[Found]) -> None:
    for part in found:
        if part.misplaced:
            raise ValueError(
                f"The average is misplaced: {part.misplaced}. If this is not a chain (say, your "
                "own tuple of states), pass check_order=False."
            )


def find(opt_state: PyTree, name: str | None, check_order: bool) -> list[Found]:
    """The parts of the one average that is meant. Raises if there is none, or it is misplaced."""
    everything = list(averages_in(opt_state))
    if not everything:
        hint = ""
        if _holds(opt_state, lambda node: has_fields(node, "count", "ema")):
            hint = " It holds the state of optax.ema, which averages the updates, not the weights."
        raise ValueError(
            f"The optimizer state holds no average of the weights.{hint} Use "
            "`tx = optax.chain(optimizer, ema_jax.ema(...))` and initialise it with `tx.init`."
        )
    found = named(everything, name)
    if not found:
        names = sorted({name_of(part.names) for part in everything if part.names})
        raise ValueError(
            f"No average is named {name!r}. The names, from optax.named_chain, are {names}."
        )
    if len({part.names for part in found}) > 1:
        raise several(found)
    if check_order:
        refuse_misplaced(found)
    return found
