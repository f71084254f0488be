"""Finding a model's weights in a training checkpoint."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax

from ema_jax._base import Path, PyTree, children, warn
from ema_jax._state import is_average
from ema_jax._storage._source import Leaf

WEIGHTS = "params", "model"
_STATISTICS = "batch_stats", "model_state", "state"
_OPTIMIZER = re.compile(r"(\w+_)?(opt_state|optimizer(_state)?|param_states)(_\w+)?")
_OTHER = re.compile(r"^opt|ema|rng|key|data|iter|metric|loss|scale|config|sched|extra|meta")
_TRAINING = {"step", "opt", "optim"}  # Beside the weights. Anywhere else they may be layers.


def weights_in(tree: PyTree, *, are_items: bool = False) -> PyTree:
    """A model as it is; of a training state its weights, or its variables if it has statistics.

    None, if that is ambiguous. The entries of a `Composite` checkpoint `are_items`.
    """
    entries = _entries(tree)
    keys = [key for key in WEIGHTS if key in entries and _entries(entries[key])]
    is_state = _holds_optimizer(tree) or bool(keys and entries.keys() & _TRAINING)
    if not (is_state or are_items or any(map(_is_state, entries.values()))):
        return tree
    if len(keys) == 1 and not _is_state(entries[keys[0]]):
        beside = {key: entries[key] for key in _STATISTICS if _entries(entries.get(key))}
        beside = {key: node for key, node in beside.items() if not _holds_optimizer(node)}
        beside |= _entries(entries.get("collections"))
        taken = {keys[0], "collections", *beside}
        rest = [
            key for key, node in entries.items() if key not in taken and _may_be_weights(key, node)
        ]
        if rest:
            warn(
                f"Only {keys[0]!r} is taken, and not {', '.join(map(repr, rest))} beside it. "
                "Say which part you mean with --item or `item=`."
            )
        return {keys[0]: entries[keys[0]], **beside} if beside else entries[keys[0]]
    states = [node for node in entries.values() if _is_state(node)]
    if len(states) == 1 and len(keys) < 2:
        return weights_in(states[0])
    return weights_in(*entries.values()) if len(entries) == 1 and not is_state else None


def subtree(tree: PyTree, item: str) -> PyTree:
    """What lies at a path joined with `/`, or None. A key may itself hold `/`, as Haiku's do."""
    if not (item := item.strip("/")):
        return tree
    entries = _entries(tree)
    if below := {
        key[len(item) + 1 :]: x for key, x in entries.items() if key.startswith(item + "/")
    }:
        return below
    inside = (subtree(x, item[len(key) :]) for key, x in entries.items() if _starts(item, key))
    return next((node for node in inside if node is not None), None)


def choices(tree: PyTree, prefix: str = "") -> list[str]:
    """The items that a user may have meant."""
    found = []
    for key, node in _entries(tree).items():
        if _is_state(node):
            found += choices(node, f"{prefix}{key}/")
        elif _entries(node) and not _OPTIMIZER.fullmatch(key):
            found += [prefix + key, *(f"{prefix}{key}/{x}" for x in WEIGHTS if x in _entries(node))]
    return found


def unboxed(leaves: dict[Path, Any]) -> dict[Path, Any]:
    """The array in a Flax box is stored under 'value', with nothing beside it."""
    under = Counter(path[:n] for path in leaves for n in range(1, len(path)))
    return {
        path[:-1] if path[-1:] == ("value",) and under[path[:-1]] == 1 else path: leaf
        for path, leaf in leaves.items()
    }


def _may_be_weights(key: str, node: Any) -> bool:
    return bool(_entries(node)) and not _holds_optimizer({key: node}) and not _OTHER.search(key)


def _starts(item: str, key: str) -> bool:
    return item == key or item.startswith(key + "/")


def _entries(node: Any) -> dict[str, Any]:
    """The children that hold arrays. A box has none."""
    if not isinstance(node, Mapping | list | tuple):
        return {}
    entries = {key: child for key, child in children(node)[0] if jax.tree.leaves(child)}
    return {} if entries.keys() == {"value"} and isinstance(entries["value"], Leaf) else entries


def _is_state(node: Any) -> bool:
    """Whether this is, or holds, weights with a step or an optimizer beside them."""
    entries = _entries(node)
    if any(_entries(entries.get(key)) for key in WEIGHTS) and (
        entries.keys() & _TRAINING or _holds_optimizer(node)
    ):
        return True
    return any(_is_state(x) for key, x in entries.items() if not _OPTIMIZER.fullmatch(key))


def _holds_optimizer(node: Any) -> bool:
    entries = _entries(node)
    if entries.keys() >= {"count", "nu"} or entries.keys() == {"trace"} or is_average(node):
        return True
    return any(_OPTIMIZER.fullmatch(key) or _holds_optimizer(x) for key, x in entries.items())
