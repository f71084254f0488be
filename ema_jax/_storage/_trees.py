"""The sink that makes a pytree, and its inverse."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from ema_jax._base import (
    ARRAY_TYPES,
    Path,
    PyTree,
    array_leaf,
    by_path,
    is_averaged,
    is_box,
    is_hole,
    map_leaves,
    name_of,
    placed_like,
    some_names,
    to_numpy,
    wrapped_key,
)
from ema_jax._storage._boxes import Box, Shape, index_of, shape_of, whole
from ema_jax._storage._mix import Mix, Region
from ema_jax._storage._source import Source, nested

_OTHER_TREE = (
    "Pass a tree of the same weights, such as `state.params`, or choose a part with `item`. An "
    "export holds all variables, and load_ema gives the weights alone unless collections=True."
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


def read_tree(source: Source, like: PyTree) -> PyTree:
    """A source's leaves, as `read_trees` shapes them."""
    return next(read_trees(Mix([source]), like))


def read_trees(mix: Mix, like: PyTree) -> Iterator[PyTree]:
    """Each row's result, from one reading.

    It is nested dicts, or has the structure, dtypes and sharding of `like`, which fills the holes.
    Of a sharded leaf, only this process's shards are read.
    """
    wanted = {} if like is None else _matched(mix, like)
    shardings = {stored: _sharding(leaf) for stored, leaf in wanted.values()}
    parts: dict[Region, list[np.ndarray]] = {}
    for path, layout in mix.layouts.items():
        sharding = shardings.get(path)
        indexes = sharding and sharding.addressable_devices_indices_map(layout.shape).values()
        for box in {_box(x, layout.shape) for x in indexes} if indexes else [whole(layout.shape)]:
            parts[path, box] = [np.empty(shape_of(box), layout.dtype) for _ in range(mix.count)]

    def store(path: Path, region: Box, box: Box, results: list[np.ndarray]) -> None:
        for part, result in zip(parts[path, region], results, strict=True):
            part[index_of(box, region)] = result

    mix.run(list(parts), store)
    for _ in range(mix.count):
        yield _tree(mix, {region: rows.pop(0) for region, rows in parts.items()}, like, wanted)


def _tree(mix: Mix, parts: dict[Region, Any], like: PyTree, wanted: dict[Path, Any]) -> PyTree:
    if like is None:
        leaves = {path: array for (path, _), array in parts.items()}
        return nested({**dict.fromkeys(mix.last.holes), **leaves})

    def fill(path: Path, leaf: Any) -> Any:
        if path not in wanted:
            return leaf
        stored = wanted[path][0]
        shape = mix.layouts[stored].shape
        if (sharding := _sharding(leaf)) is None:
            return _like_leaf(parts[stored, whole(shape)], leaf)
        dtype = jax.dtypes.result_type(leaf)
        array = jax.make_array_from_callback(
            shape, sharding, lambda x: parts[stored, _box(x, shape)].astype(dtype, copy=False)
        )
        return placed_like(array, leaf)

    return map_leaves(fill, like)


def _matched(mix: Mix, like: PyTree) -> dict[Path, tuple[Path, Any]]:
    """For each leaf of `like` that is stored, its path there and itself. Refuses another tree."""
    source, names = mix.last, {name_of(path): path for path in mix.layouts}
    data = {path: leaf for path, leaf in by_path(like).items() if _is_data(leaf)}
    wanted = {}
    for path, leaf in data.items():
        # An array that is alone under 'value' was taken to be in a Flax box.
        keys = [name_of(path), *([name_of(path[:-1])] if path[-1:] == ("value",) else [])]
        if stored := [names[key] for key in keys if key in names]:
            wanted[path] = stored[0], leaf
    lacking = [path for path in data if path not in wanted]
    if extra := mix.layouts.keys() - {stored for stored, _ in wanted.values()}:
        raise ValueError(
            f"{source.path} has {some_names(extra)}, but `like` does not: it has "
            f"{some_names(lacking or data)}. {_OTHER_TREE}"
        )
    holes = set(map(name_of, source.holes))
    if source.is_trained_part:
        holes |= set(map(name_of, _in_other_variables(like, wanted)))
    for path in lacking:
        left_out = any(name_of(path[:n]) in holes for n in range(len(path) + 1))
        if not left_out or isinstance(data[path], jax.ShapeDtypeStruct):
            fix = "It was masked: pass real weights." if left_out else _OTHER_TREE
            raise ValueError(
                f"`like` has the leaf {name_of(path)!r}, but {source.path} does not. {fix}"
            )
    for path, (stored, leaf) in wanted.items():
        held, like = mix.layouts[stored], _as_stored(leaf)
        kinds = {(is_averaged(x.dtype), x.dtype.kind == "c") for x in (held, like)}
        if held.shape != like.shape or len(kinds) > 1:
            raise ValueError(
                f"The leaf {name_of(path)!r} in {source.path} is {held.dtype}{list(held.shape)}, "
                f"but `like` has {like.dtype}{list(like.shape)}. Pass a tree of the same model."
            )
    return wanted


def _in_other_variables(like: PyTree, stored: Collection[Path]) -> list[Path]:
    """The paths of NNX's variables of a type that is not stored, such as RNG state."""
    kinds: dict[Path, type] = {}

    def collect(keys: Any, node: Any) -> None:
        if is_box(node):
            kinds[tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)] = type(node)

    jax.tree.map_with_path(collect, like, is_leaf=is_box)
    trained = {kind for path, kind in kinds.items() if path in stored}
    return [path for path, kind in kinds.items() if kind not in trained]


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, (*ARRAY_TYPES, jax.ShapeDtypeStruct))


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_stored(leaf: Any) -> Any:
    if _is_key(leaf):
        return jax.eval_shape(jax.random.key_data, leaf)
    return leaf if hasattr(leaf, "dtype") else np.asarray(leaf)


def _sharding(leaf: Any) -> Any:
    """The sharding of a leaf that is read shard by shard, or None."""
    sharding = (
        None if isinstance(leaf, Tracer) or _is_key(leaf) else getattr(leaf, "sharding", None)
    )
    return sharding if sharding is not None and len(sharding.device_set) > 1 else None


def _box(index: Any, shape: Shape) -> Box:
    return tuple(range(size)[part] for size, part in zip(shape, index, strict=True))


def _like_leaf(array: Any, like: Any) -> Any:
    if isinstance(like, np.ndarray | np.generic):
        return array.astype(like.dtype, copy=False)
    if isinstance(like, int | float | complex):
        return array.astype(type(like)).item()
    return placed_like(wrapped_key(array, like) if _is_key(like) else array, like)
