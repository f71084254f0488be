"""Carrying the optimizer's arrays from an old state into a new one, whatever their averages.

The old state may be typed, or the plain dicts and lists that Orbax and msgpack restore. Chains may
be nested or named differently in the two, so each is compared as a flat list of its stages' states.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import result_type

from ema_jax._chains import chain_entries, holds, is_average, only_averages
from ema_jax._devices.placement import is_committed, is_concrete, scalar_beside
from ema_jax._dtypes import is_key_data, is_narrow, wrapped_key
from ema_jax._paths import Path, PyTree, name_of
from ema_jax._trees import by_path, children, is_flax_wrapper, is_tree_leaf, unwrapped

_NodeTest: TypeAlias = Callable[[Any], bool]


class _Part(NamedTuple):
    """A node of a state, with its path."""

    path: Path
    node: Any


def is_averages_only(node: Any) -> bool:
    """Whether this is the state of averages alone, and so none of the optimizer's."""
    return only_averages(node, or_switches=True)


def carry_optimizer_arrays(old: PyTree, new: PyTree, params: PyTree) -> dict[Path, Any]:
    """For each array of `new` outside its averages, which may be a shape, the array of `old`."""
    weights = by_path(params)
    some_placed_weight = next(filter(is_committed, weights.values()), None)
    arrays = {}
    for new_leaf, old_leaf in _matching_leaves(old, new):
        own_weights = _weights_of(new_leaf, weights)
        array = _check_dtype(new_leaf, old_leaf, own_weights)
        arrays[new_leaf.path] = _place_beside_weights(array, own_weights, some_placed_weight)
    return arrays


def _matching_leaves(old: PyTree, new: PyTree) -> Iterator[tuple[_Part, _Part]]:
    """Each of the optimizer's leaves in `new`, with that of `old`. Raises where the two differ."""
    keys_in_new = set(_key_sets(new))

    def is_old_named_chain(node: Any) -> bool:
        # Restored without a target, a named_chain is a dict of states unlike any node of `new`.
        return _is_dict_of_states(node) and frozenset(_optimizer_children(node)) not in keys_in_new

    def match(path: Path, old: Any, new: Any) -> Iterator[tuple[_Part, _Part]]:
        new_parts = _stages(path, new, _is_new_named_chain)
        old_parts = _stages(path, old, is_old_named_chain)
        if _is_unordered(old, is_old_named_chain) or _is_unordered(new, _is_new_named_chain):
            old_parts = _reorder_stages(new_parts, old_parts)
        for new_part, old_part in itertools.zip_longest(new_parts, old_parts):
            if new_part is None or old_part is None or not _are_alike(new_part.node, old_part.node):
                raise _mismatch_error(new_part, old_part)
            if is_tree_leaf(new_part.node):
                yield new_part, old_part
                continue
            old_entries = _optimizer_children(old_part.node)
            for key, child in _optimizer_children(new_part.node).items():
                yield from match((*new_part.path, key), old_entries[key], child)

    return match((), old, new)


def _has_optimizer_arrays(node: Any) -> bool:
    leaves = jax.tree.leaves(node, is_leaf=is_averages_only)
    return any(not is_averages_only(leaf) for leaf in leaves)


def _optimizer_children(node: Any) -> dict[str, Any]:
    """The children that hold an array of the optimizer's own."""
    if is_tree_leaf(node):
        return {}
    entries, _ = children(node)
    return {key: child for key, child in entries if _has_optimizer_arrays(child)}


def _key_sets(node: Any) -> Iterator[frozenset[str]]:
    """The keys of each node of a new state, apart from its chains."""
    entries = _optimizer_children(node)
    if chain_entries(node) is None and not _is_new_named_chain(node):
        yield frozenset(entries)
    for child in entries.values():
        yield from _key_sets(child)


def _is_dict_of_states(node: Any) -> bool:
    """Whether this is a plain dict with no array directly in it, as a named_chain's state is."""
    if type(node) is not dict or chain_entries(node):
        return False
    return not any(is_tree_leaf(unwrapped(child)) for child in _optimizer_children(node).values())


def _is_new_named_chain(node: Any) -> bool:
    """Whether this is a named_chain's state as a plain dict, with an average in it."""
    # optax 0.2.4 keeps that state in a plain dict. Later releases use an OrderedDict.
    return _is_dict_of_states(node) and holds(node, is_average)


def _is_unordered(node: Any, is_named_chain: _NodeTest) -> bool:
    """Whether this chain, or one nested in it, is a plain dict, which JAX sorts by key."""
    if is_named_chain(node):
        return True
    stages = chain_entries(node) or {}
    return any(_is_unordered(stage, is_named_chain) for stage in stages.values())


def _stages(path: Path, node: Any, is_named_chain: _NodeTest) -> list[_Part]:
    """The optimizer's states in a chain, however it is nested. Any other node is its one stage."""
    if not _has_optimizer_arrays(node):
        return []
    if is_flax_wrapper(node):
        node = unwrapped(node)
    entries = _optimizer_children(node) if is_named_chain(node) else chain_entries(node)
    if entries is None:
        return [_Part(path, node)]
    stages = []
    for key, child in entries.items():
        stages += _stages((*path, key), child, is_named_chain)
    return stages


def _reorder_stages(new_parts: list[_Part], old_parts: list[_Part]) -> list[_Part]:
    """Orders the stages of a chain that has lost its order: by their names, or by their fields."""
    remaining = list(old_parts)
    ordered = []
    for path, node in new_parts:
        alike = [index for index, old in enumerate(remaining) if _are_alike(node, old.node)]
        same_name = []
        for index in alike:
            old_path = remaining[index].path
            if path[-len(old_path) :] == old_path:  # The new chain may be nested more deeply.
                same_name.append(index)
        # Stages that hold only counters are interchangeable.
        has_moments = any(leaf.ndim for leaf in jax.tree.leaves(node))
        if not same_name and len(alike) > 1 and has_moments:
            raise ValueError(
                f"Several parts of the old state fit {name_of(path)!r}, and their order is lost. "
                "Keep the names of the old named_chain."
            )
        if candidates := same_name or alike:
            ordered.append(remaining.pop(candidates[0]))
    return ordered + remaining


def _are_alike(new: Any, old: Any) -> bool:
    """Whether two leaves have the same shape, or two nodes the same type and keys."""
    if is_tree_leaf(new):
        old = unwrapped(old)
        return is_tree_leaf(old) and (np.shape(old) == new.shape or is_key_data(old, new))
    if hasattr(new, "_fields") and hasattr(old, "_fields") and type(new) is not type(old):
        return False
    return _optimizer_children(new).keys() == _optimizer_children(old).keys()


def _weights_of(leaf: _Part, weights: dict[Path, Any]) -> Any:
    """The weights that this leaf is a moment of: its path ends in theirs. None for a counter."""
    for start in range(len(leaf.path) + 1):
        candidate = weights.get(leaf.path[start:])
        if candidate is not None and jnp.shape(candidate) == leaf.node.shape:
            return candidate
    return None


def _check_dtype(new: _Part, old: _Part, own_weights: Any) -> Any:
    """The old leaf as an array. Raises unless the new optimizer could hold its dtype."""
    array = unwrapped(old.node)
    dtype = new.node.dtype
    if is_key_data(array, new.node):
        array = wrapped_key(array, new.node)
    if isinstance(array, int | float):
        return np.asarray(array, dtype)
    # The moments of 16-bit weights begin in 16 bits, and widen if the gradients are wider.
    may_widen = own_weights is not None and is_narrow(dtype) and dtype == result_type(own_weights)
    if result_type(array) != dtype and not may_widen:
        raise _mismatch_error(new, old)
    return array


def _place_beside_weights(array: Any, own_weights: Any, some_placed_weight: Any) -> Any:
    """Places an array beside the weights, so that the train step does not compile again.

    One that is on their mesh already stays as it is. Otherwise a moment is sharded like its
    weights, and anything else is replicated.
    """
    if some_placed_weight is None:  # The weights are on the default device.
        return array if isinstance(array, jax.Array) else jnp.asarray(array)
    neighbour = own_weights if is_committed(own_weights) else some_placed_weight
    if is_concrete(array) and _mesh_of(array) == _mesh_of(neighbour):
        return array
    if neighbour is own_weights:
        return jax.device_put(array, own_weights.sharding)
    return scalar_beside(neighbour, array, result_type(array))


def _mesh_of(array: Any) -> Any:
    """Its mesh or, if it has none, its devices."""
    return getattr(array.sharding, "mesh", array.sharding.device_set)


def _is_replicated_counter(new: _Part | None, old: _Part | None) -> bool:
    """Whether `new` is a scalar integer, and `old` a vector of them."""
    if new is None or old is None or not (is_tree_leaf(new.node) and is_tree_leaf(old.node)):
        return False
    is_counter = new.node.shape == () and jnp.issubdtype(new.node.dtype, jnp.integer)
    return is_counter and np.ndim(old.node) == 1 and result_type(old.node) == new.node.dtype


def _mismatch_error(new: _Part | None, old: _Part | None) -> ValueError:
    if _is_replicated_counter(new, old):
        return ValueError(
            f"The old state is replicated, as for pmap: it has {_describe(old)}. Pass the state "
            "and the weights through flax.jax_utils.unreplicate, and replicate the result."
        )
    return ValueError(
        f"The optimizers differ: the old state has {_describe(old)}, where `tx` has "
        f"{_describe(new)}. Only the averages may change: keep the optimizer and the model."
    )


def _describe(part: _Part | None) -> str:
    if part is None:
        return "nothing more"
    node = unwrapped(part.node)
    if is_tree_leaf(node):
        return f"{result_type(node)}{list(np.shape(node))} at {name_of(part.path)!r}"
    keys = ", ".join(_optimizer_children(node))
    return f"{type(node).__name__}({keys}) at {name_of(part.path)!r}"
