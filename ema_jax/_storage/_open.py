"""Opening a model, whatever its format."""

import dataclasses
import re
from typing import Any

import jax

from ema_jax._base import PyTree, by_path, name_of, path_of
from ema_jax._optax import averages_in
from ema_jax._storage._folders import model_file, model_files
from ema_jax._storage._location import Location, PathLike, is_remote, location
from ema_jax._storage._msgpack import is_msgpack, msgpack_tree
from ema_jax._storage._orbax import COMMIT_FILE, is_orbax, orbax_items, orbax_tree
from ema_jax._storage._safetensors import is_index_file, open_index, open_safetensors
from ema_jax._storage._source import Source
from ema_jax._storage._steps import finished_steps
from ema_jax._storage._weights import choices, subtree, unboxed, weights_in


def open_model(path: PathLike, item: str | None = None) -> Source:
    """Lists the weights in a file, an index, a model folder or an Orbax checkpoint."""
    path = location(path)
    if path.is_dir() and not model_files(path):
        if is_orbax(path):
            return _from_tree(path, *_orbax(path), item)
        if steps := list(finished_steps(path)):
            raise ValueError(
                f"{path} is a run, with checkpoints at steps {steps[0]} to {steps[-1]}. Choose "
                "some with --last, or from checkpoint.steps(...)."
            )
    file = model_file(path) if path.is_dir() else path
    if not is_index_file(file) and is_msgpack(file):
        return _from_tree(file, msgpack_tree(file), False, item)
    source = open_index(file) if is_index_file(file) else open_safetensors(file)
    if item is None:
        return source
    prefix = path_of(item.strip("/"))
    leaves = {p[len(prefix) :]: x for p, x in source.leaves.items() if p[: len(prefix)] == prefix}
    if not leaves:
        raise _no_item(file, item, sorted({key[0] for key in source.leaves if len(key) > 1}))
    shards = {
        shard: [key[len(prefix) :] for key in keys if key[: len(prefix)] == prefix]
        for shard, keys in source.shards.items()
    }
    return dataclasses.replace(source, leaves=leaves, shards={k: x for k, x in shards.items() if x})


def stored_tree(path: Location) -> PyTree:
    """All of an Orbax or msgpack checkpoint. None for a safetensors model."""
    if path.is_dir():
        return _orbax(path)[0] if is_orbax(path) else None
    return msgpack_tree(path) if not is_index_file(path) and is_msgpack(path) else None


def _orbax(path: Location) -> tuple[PyTree, bool]:
    """The tree, and whether its entries are the items of a `Composite`."""
    if is_remote(path) and not (path / COMMIT_FILE).exists():
        raise ValueError(f"{path} has no {COMMIT_FILE}, so it is unfinished. Use another step.")
    if (path.parent / "posthoc.json").exists():
        raise ValueError(f"{path} is a Tracker's snapshot. Use posthoc.rebuild on its folder.")
    items = orbax_items(path)
    if items == [path]:
        return orbax_tree(path), False
    return {item.name: orbax_tree(item) for item in items}, True


def _from_tree(path: Location, tree: Any, are_items: bool, item: str | None) -> Source:
    if are_items and tree.keys() == {"default"}:  # Orbax's name for an item that has none.
        tree, are_items = tree["default"], False
        item = item and re.sub("^default(/|$)", "", item)
    chosen = weights_in(tree, are_items=are_items) if item is None else subtree(tree, item)
    if not jax.tree.leaves(chosen):
        averages = [name_of((*found.path, "ema_params")) for found in averages_in(tree)]
        raise _no_item(path, item, choices(tree) + averages)
    return Source(path, unboxed(by_path(chosen)), tree=chosen)


def _no_item(path: Location, item: str | None, found: list[str]) -> ValueError:
    problem = (
        f"{path} has no item {item!r}" if item else f"It is unclear where the weights in {path} are"
    )
    listed = ", ".join(map(repr, found[:20])) or "none"
    return ValueError(f"{problem}. Choose with --item or `item=`. The choices are: {listed}.")
