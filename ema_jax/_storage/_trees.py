"""The sink that makes a pytree, and its inverse."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from ema_jax._base import (
    ARRAY_TYPES,
    Path,
    PyTree,
    array_leaf,
    by_path,
    is_averaged,
    is_hole,
    map_leaves,
    name_of,
    path_of,
    placed_like,
    some_names,
    to_numpy,
    wrapped_key,
)
from ema_jax._storage._source import Source

_OTHER_TREE = (
    "Pass a tree like the one that was saved. An export holds all variables, and load_ema gives "
    "the weights alone unless collections=True."
)


def flattened(tree: PyTree) -> dict[str, np.ndarray]:
    """The leaves on the host, by their paths joined with `/`."""
    arrays: dict[str, np.ndarray] = {}

    def collect(path: Path, leaf: Any) -> Any:
        if is_hole(leaf):
            return leaf
        if name_of(path) in arrays:
            raise ValueError(f"Two paths give the key {name_of(path)!r}. Rename one of them.")
        arrays[name_of(path)] = to_numpy(array_leaf(path, leaf))
        return leaf

    map_leaves(collect, tree)
    return arrays


def _nested(leaves: Mapping[Path, Any]) -> PyTree:
    """Dicts within dicts."""
    if leaves.keys() in ({()}, {("",)}):
        return next(iter(leaves.values()))
    for path in leaves:
        if any(path[:n] in leaves for n in range(len(path))):
            raise ValueError(
                f"The key {name_of(path)!r} lies under another key that is an array, so they "
                "cannot be nested. Load them with `like=`."
            )
    return traverse_util.unflatten_dict(dict(leaves))


def read_tree(source: Source, like: PyTree) -> PyTree:
    """A source's leaves, as `to_tree` shapes them."""
    return to_tree({path: leaf.read() for path, leaf in source.leaves.items()}, source, like)


def to_tree(leaves: Mapping[Path, np.ndarray], source: Source, like: PyTree) -> PyTree:
    """Nested dicts, or the structure, dtypes and sharding of `like`, which fills the holes."""
    if like is None:
        return _nested({**dict.fromkeys(source.holes), **leaves})
    arrays = {name_of(path): array for path, array in leaves.items()}
    holes = set(map(name_of, source.holes))
    wanted = {name_of(path) for path, leaf in by_path(like).items() if _is_data(leaf)}
    if extra := arrays.keys() - wanted:
        raise ValueError(
            f"{source.path} has {some_names(map(path_of, extra))}, but `like` does not: it has "
            f"{some_names(map(path_of, wanted - arrays.keys() or wanted))}. " + _OTHER_TREE
        )

    def fill(path: Path, leaf: Any) -> Any:
        if name_of(path) in arrays and not is_hole(leaf):
            return _like_leaf(arrays[name_of(path)], leaf, f"{name_of(path)!r} in {source.path}")
        left_out = any(name_of(path[:n]) in holes for n in range(len(path) + 1))
        if not _is_data(leaf) or (left_out and not isinstance(leaf, jax.ShapeDtypeStruct)):
            return leaf
        fix = "It was masked: pass real weights." if left_out else _OTHER_TREE
        raise ValueError(
            f"`like` has the leaf {name_of(path)!r}, but {source.path} does not. {fix}"
        )

    return map_leaves(fill, like)


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, (*ARRAY_TYPES, jax.ShapeDtypeStruct))


def _like_leaf(array: Any, like: Any, label: str) -> Any:
    if isinstance(like, int | float | complex):
        return _like_leaf(array, np.asarray(like), label).item()
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        array = wrapped_key(array, like)
    kinds = {(is_averaged(x.dtype), jnp.iscomplexobj(x)) for x in (array, like)}
    if array.shape != like.shape or len(kinds) > 1:
        raise ValueError(
            f"The leaf {label} is {array.dtype}{list(array.shape)}, but `like` has "
            f"{like.dtype}{list(like.shape)}. Pass a tree of the same model."
        )
    if isinstance(like, np.ndarray | np.generic):
        return array.astype(like.dtype)
    return placed_like(array, like)
