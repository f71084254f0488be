"""Reading a mix into a pytree, and listing a pytree as a source."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from ema_jax._arguments import array_leaf
from ema_jax._devices.placement import placed_like, to_numpy
from ema_jax._dtypes import is_key, wrapped_key
from ema_jax._files.mix.leaves import Leaf, leaf_of
from ema_jax._files.mix.mix import Mix, Source
from ema_jax._files.mix.slices import Slice, index_of, intersection, shape_of, size_of, whole
from ema_jax._paths import Path, PyTree, name_of, nested
from ema_jax._trees import is_placeholder, map_leaves
from ema_jax.checkpoint._like import matched, shard_slice, sharding_of

_Shards: TypeAlias = dict[Path, dict[Slice, np.ndarray]]


def in_memory(tree: PyTree) -> dict[Path, Leaf]:
    """A tree's leaves, brought to the host."""
    leaves: dict[Path, Leaf] = {}
    names: set[str] = set()

    def collect(path: Path, leaf: Any) -> Any:
        if is_placeholder(leaf):
            return leaf
        if name_of(path) in names:
            raise ValueError(f"Two paths give the key {name_of(path)!r}. Rename one of them.")
        names.add(name_of(path))
        leaves[path] = leaf_of(to_numpy(array_leaf(path, leaf)))
        return leaf

    map_leaves(collect, tree)
    return leaves


def read_tree(source: Source, like: PyTree) -> PyTree:
    """A source's leaves, as `read_trees` shapes them."""
    return next(read_trees(Mix([source], copied=source.leaves), like))


def read_trees(mix: Mix, like: PyTree) -> Iterator[PyTree]:
    """Each row's result, from one reading.

    It is nested dicts, or has the structure, dtypes and sharding of `like`, which also gives the
    masked leaves. Of a sharded leaf, only this process's shards are read.
    """
    regions = wanted_regions(mix, like)
    rows = [_empty_shards(mix, regions) for _ in mix.rows]

    def store(path: Path, piece: Slice, results: list[np.ndarray]) -> None:
        for shard in regions[path]:
            common = intersection(shard, piece)
            if size_of(common):
                for shards, result in zip(rows, results, strict=True):
                    target = shards[path][shard].view(result.dtype)
                    target[index_of(common, shard)] = result[index_of(common, piece)]

    mix.progress.total = mix.bytes_in(regions)
    with mix.progress.shown("Reading"):
        mix.run(regions, store)
    mix.check_unchanged()
    mix.check_not_diverged()
    while rows:  # Each row's arrays are freed once the caller has done with its tree.
        yield _tree(mix, rows.pop(0), like)


def wanted_regions(mix: Mix, like: PyTree) -> dict[Path, list[Slice]]:
    """The slices of each leaf that this process holds under the sharding of `like`."""
    regions = {path: [whole(array_type.shape)] for path, array_type in mix.types.items()}
    for stored, leaf in matched(mix, like).values():
        sharding = sharding_of(leaf)
        if sharding is not None:
            shape = mix.types[stored].shape
            indexes = sharding.addressable_devices_indices_map(shape).values()
            regions[stored] = list(dict.fromkeys(shard_slice(index, shape) for index in indexes))
    return {path: slices for path, slices in regions.items() if slices}


def _empty_shards(mix: Mix, regions: dict[Path, list[Slice]]) -> _Shards:
    return {
        path: {shard: np.empty(shape_of(shard), mix.types[path].dtype.numpy) for shard in shards}
        for path, shards in regions.items()
    }


def _tree(mix: Mix, shards: _Shards, like: PyTree) -> PyTree:
    if like is None:
        leaves = {
            path: shards[path][whole(array_type.shape)] for path, array_type in mix.types.items()
        }
        return nested({**dict.fromkeys(mix.last.masked), **leaves})
    wanted = matched(mix, like)

    def fill(path: Path, leaf: Any) -> Any:
        if path not in wanted:
            return leaf
        stored, _ = wanted[path]
        shape = mix.types[stored].shape
        sharding = sharding_of(leaf)
        if sharding is None:
            return _like_leaf(shards[stored][whole(shape)], leaf)
        dtype = jax.dtypes.result_type(leaf)

        def shard(index: Any) -> np.ndarray:
            return shards[stored][shard_slice(index, shape)].astype(dtype, copy=False)

        return placed_like(jax.make_array_from_callback(shape, sharding, shard), leaf)

    return map_leaves(fill, like)


def _like_leaf(array: Any, like: Any) -> Any:
    if isinstance(like, np.ndarray | np.generic):
        return array.astype(like.dtype, copy=False)
    if isinstance(like, int | float | complex):
        return array.astype(type(like)).item()
    if is_key(like):
        array = wrapped_key(array, like)
    return placed_like(array, like)
