"""Finding the states of `ema` in an optimizer's state, and judging their places in its chain.

The same walk serves a live state and a stored one. A stored state has no types, so optax's wrappers
are known by their states' field names. A wrapper from another library is not known, and passes.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ema_jax._paths import Path, PyTree, name_of

_LAST = (
    "another transform follows it in the chain, so it averages weights that the model never has. "
    "Put it last: optax.chain(optimizer, ema_jax.ema(...))"
)
# The fields in which optax's wrappers keep the state of the transform that they wrap.
WRAPPED_STATES = frozenset(
    {"base_optimizer_state", "fast_state", "inner_opt_state", "inner_state", "inner_states"}
    | {"opt_state"}
)
# The fields under which a wrapper keeps a transform whose updates are not the step that is taken.
_NOT_THE_STEP = {
    "fast_state": "optax.lookahead",
    "base_optimizer_state": "schedule_free, mechanize or galore",
    "adv_state": "the adversarial optimizer of sam",
    "measure_states": "optax.monitor",
}


@functools.singledispatch
def entries_of(node: Any) -> dict[str, Any] | None:
    """A container's children, or None for a leaf. `_trees` registers JAX's other containers."""
    return None


@entries_of.register(dict)
@entries_of.register(collections.OrderedDict)
def _entries_of_dict(node: dict[Any, Any]) -> dict[str, Any]:
    keys = node if isinstance(node, collections.OrderedDict) else sorted(node)  # As JAX has them.
    return {str(key): node[key] for key in keys}


@entries_of.register(list)
@entries_of.register(tuple)
@entries_of.register(type(None))
def _entries_of_sequence(node: Any) -> dict[str, Any]:
    return dict(fields(node)) or {str(index): child for index, child in enumerate(node or ())}


def fields(node: Any) -> Mapping[str, Any]:
    """A state's fields, whether it is a NamedTuple or a dict."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))  # pyright: ignore
    return node if isinstance(node, Mapping) else {}


def has_fields(node: Any, *names: str) -> bool:
    """Whether this is a state with at least these fields."""
    return fields(node).keys() >= set(names)


def is_average(node: Any) -> bool:
    return has_fields(node, "ema_step", "ema_params")


def is_switch(node: Any) -> bool:
    return has_fields(node, "ema_switch")


def is_trail(node: Any) -> bool:
    return has_fields(node, "ema_trail", "ema_trail_step", "ema_trail_schedules")


def holds(node: Any, matches: Callable[[Any], bool]) -> bool:
    """Whether this node, or any node under it, matches."""
    return matches(node) or any(holds(child, matches) for child in _children(node))


def _children(node: Any) -> Iterable[Any]:
    return (entries_of(node) or {}).values()


class Found(NamedTuple):
    """An average's state, or under `optax.partition` one part of it."""

    path: Path
    names: Path  # The named_chain entries that hold it, outermost first.
    state: Any  # Its fields are as they were stored: in NNX, in Flax's wrappers.
    misplaced: str | None  # What is wrong with its place in its chain, if anything.
    trail: Any  # Its Tracker's checksums. None if it belongs to no Tracker.


def states_in(node: PyTree, path: Path = ()) -> Iterator[Found]:
    """Every state of `ema` in a tree."""
    if is_average(node):
        yield Found(path, (), node, None, None)
        return
    entries = entries_of(node) or {}
    for key, child in entries.items():
        for found in states_in(child, (*path, key)):
            names = found.names
            # In a plain dict, the fields of wrappers would pass for a named_chain's names.
            is_field = key in WRAPPED_STATES or key == "ema_switch"
            if _keys_are_names(node, path) and not is_field:
                names = (key, *names)
            problem = _judge(node, key, fields(found.state)["ema_params"]) or found.misplaced
            trail = found.trail or next(filter(is_trail, entries.values()), None)
            yield found._replace(names=names, misplaced=problem, trail=trail)


def _keys_are_names(node: PyTree, path: Path) -> bool:
    """Whether this is a named_chain's state, or a dict of the user's own."""
    if not isinstance(node, Mapping):
        return False
    if path[-1:] == ("inner_states",):  # The labels of optax.partition name parts of one average.
        return False
    # A plain dict whose keys are indices is a stored tuple.
    return isinstance(node, collections.OrderedDict) or not chain_entries(node)


def with_name(found: list[Found], name: str | None) -> list[Found]:
    """The averages that answer to `name`: any key on their path, or all their names joined."""
    if name is None:
        return found
    return [part for part in found if name in part.path or name == name_of(part.names)]


def several(found: list[Found]) -> ValueError:
    """The error for a lookup that could mean more than one average."""
    names = dict.fromkeys(repr(name_of(part.names)) if part.names else "unnamed" for part in found)
    return ValueError(
        f"The optimizer state holds several averages ({', '.join(names)}). Choose one with "
        "`name=`, or a TrainState's `ema_name=`. Names come from optax.named_chain."
    )


def check_places(found: list[Found]) -> None:
    """Refuses a misplaced average."""
    for part in found:
        if part.misplaced:
            raise ValueError(
                f"The average is misplaced: {part.misplaced}. If it is as you mean it, or this is "
                "not a chain (say, your own tuple of states), pass check_order=False."
            )


def one_average(everything: list[Found], name: str | None, check_order: bool) -> list[Found]:
    """The parts of the one average that is meant. Raises if that is unclear, or it is misplaced."""
    found = with_name(everything, name)
    if not found:
        names = sorted({name_of(part.names) for part in everything if part.names})
        raise ValueError(
            f"No average is named {name!r}. The names, from optax.named_chain, are {names}."
        )
    if name is None:  # Prefer the run's own average to those of a Tracker.
        found = [part for part in found if not part.trail] or found
    if len({part.names for part in found}) > 1:
        raise several(found)
    if check_order:
        check_places(found)
    return found


def chain_entries(node: Any) -> dict[str, Any] | None:
    """The states of a chain, in order. None if this is no chain."""
    if type(node) in (tuple, list, collections.OrderedDict):
        return entries_of(node)
    # NNX and msgpack store a tuple as a dict by index. NNX leaves out what has no arrays.
    entries = {str(key): child for key, child in fields(node).items()}
    if not entries or not all(map(_is_chain_index, entries)):
        return None
    if any(has_fields(child, "opt_state") for child in entries.values()):  # Whole optimizers.
        return None
    length = max(map(int, entries)) + 1
    return {str(index): entries.get(str(index)) for index in range(length)}


def _is_chain_index(key: str) -> bool:
    """A longer number is more likely a step or an identifier."""
    return key.isdecimal() and len(key) < 5


def only_averages(node: Any, *, or_switches: bool = False) -> bool:
    """Whether this is the state of transforms that all leave the updates alone."""
    if entries_of(node) is None:
        return False
    known = fields(node)
    if is_average(node) or is_trail(node):
        return True
    if is_switch(node):
        return or_switches
    if "notfinite_count" in known or _is_conditional_mask(node):
        return False  # apply_if_finite and conditionally_mask zero the updates on some steps.
    if "inner_state" in known:
        return only_averages(known["inner_state"], or_switches=or_switches)
    node = known.get("inner_states", node)  # Those of optax.partition, in a dict.
    parts = chain_entries(node)
    if not parts and isinstance(node, dict):
        parts = node
    if not parts:
        return False
    return all(only_averages(part, or_switches=or_switches) for part in parts.values())


def _judge(parent: Any, key: str, average: PyTree) -> str | None:
    """What is wrong with the place of an `average` somewhere under this key of `parent`."""
    is_measure_of_the_step = key == "measure_states" and only_averages(fields(parent)[key])
    if key in _NOT_THE_STEP and not is_measure_of_the_step:
        return (
            f"it is inside {_NOT_THE_STEP[key]}, which changes the updates after it. "
            "Put it outside: optax.chain(wrapped_optimizer, ema_jax.ema(...))"
        )
    if _is_conditional(parent) and isinstance(parent, Mapping):
        return (
            "it is inside optax.conditionally_transform, so it is frozen while the weights move "
            "on, unless that is conditionally_mask, which is stored alike"
        )
    if _is_conditional(parent) and not _is_conditional_mask(parent):
        return (
            "it is inside optax.conditionally_transform, so it is frozen while the condition "
            "is false and the weights move on. Put it outside, and for a late start use "
            "ema(start_step=...)"
        )
    if (entries := chain_entries(parent)) is None:
        return None
    states = list(entries.values())
    place = list(entries).index(key)
    before = [state for state in states[:place] if not _is_masked_off(state, average)]
    after = [state for state in states[place + 1 :] if not _is_masked_off(state, average)]
    return _judge_after(after) or _judge_before(before)


def _judge_after(states: list[Any]) -> str | None:
    if not all(map(only_averages, states)):
        return _LAST
    # As a plain dict, conditionally_mask cannot be told from conditionally_transform.
    if holds(states, lambda node: _is_conditional(node) and isinstance(node, Mapping)):
        return f"if optax.conditionally_mask is in this chain, {_LAST}"
    return None


def _judge_before(states: list[Any]) -> str | None:
    if holds(states, lambda node: has_fields(node, "mini_step", "gradient_step")):
        return (
            "it follows optax.MultiSteps, so it would advance on every mini-step. Put it inside: "
            "optax.MultiSteps(optax.chain(optimizer, ema_jax.ema(...)), k)"
        )
    if holds(states, lambda node: has_fields(node, "count", "grad_acc")):
        return (
            "it follows optax.apply_every(k), so it advances on every mini-step and forgets "
            "k times too fast. Use optax.MultiSteps(optax.chain(optimizer, ema_jax.ema(...)), k, "
            "use_grad_mean=False), or ema(decay ** (1 / k), every=k) "
            "without this check"
        )
    if holds(states, _is_transparent_sam):
        return (
            "it follows optax.contrib.sam, so it takes in the adversarial points too. "
            "Put it inside: sam(optax.chain(optimizer, ema_jax.ema(...)), adv_optimizer)"
        )
    return None


def _is_transparent_sam(node: Any) -> bool:
    """In its opaque mode, sam keeps no cache and takes one true step for each call."""
    return has_fields(node, "adv_state") and fields(node).get("cache") is not None


def _is_conditional(node: Any) -> bool:
    """Whether this is the state of conditionally_mask or _transform, whose fields are the same."""
    return fields(node).keys() == {"step", "inner_state"}


def _is_conditional_mask(node: Any) -> bool:
    return type(node).__name__ == "ConditionallyMaskState"


def _is_masked_off(state: Any, average: PyTree) -> bool:
    """Whether this is the state of an `optax.masked` that leaves out every averaged leaf.

    The mask is not stored. It shows in the inner state's moments, as placeholders.
    """
    top = entries_of(average)
    if fields(state).keys() != {"inner_state"} or top is None:
        return False

    def moments_in(node: Any) -> Iterator[Any]:
        entries = entries_of(node) or {}
        if entries.keys() == top.keys():
            yield node
        else:
            for child in entries.values():
                yield from moments_in(child)

    moments = list(moments_in(fields(state)["inner_state"]))
    return bool(moments) and all(_leaves_out_all(moment, average) for moment in moments)


def _leaves_out_all(moment: PyTree, average: PyTree) -> bool:
    """Whether the moment has no array wherever the average has one."""
    if not _has_arrays(moment) or not _has_arrays(average):
        return True
    moments = entries_of(moment)
    averages = entries_of(average)
    if moments is None or averages is None:
        return False
    return all(_leaves_out_all(moments.get(key), child) for key, child in averages.items())


def _has_arrays(node: Any) -> bool:
    return holds(node, lambda each: entries_of(each) is None)
