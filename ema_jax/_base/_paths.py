"""Leaves by path: naming them, and pairing an average's leaves with the weights'.

Trees are compared by path, not by container type, so a `FrozenDict` matches a dict, and a boxed
leaf (`nn.Partitioned`, `nnx.Variable`) matches the same leaf in another box or in none.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

PyTree: TypeAlias = Any
Path: TypeAlias = tuple[str, ...]


def is_hole(node: Any) -> bool:
    """Whether this stands where an average leaves weights out."""
    return node is None or isinstance(node, optax.MaskedNode)


def is_box(node: Any) -> bool:
    """Whether this is a Flax wrapper of one array. Duck-typed, so that NNX stays unimported."""
    return hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")


def name_of(path: Path) -> str:
    """A leaf's one name: in errors, in masks and in files. A key may hold `/`, as Haiku's do."""
    return "/".join(path)


def path_of(name: str) -> Path:
    """A path that has this name."""
    return tuple(name.split("/"))


def children(node: Any) -> tuple[list[tuple[str, Any]], Any]:
    """A node's direct children with their keys, and the structure that holds them."""
    # JAX asks about the root first, and is told to open it. Whatever it meets next is a leaf.
    answers = itertools.chain([False], itertools.repeat(True))
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(answers))
    return [(jax.tree_util.keystr(key, simple=True), child) for key, child in pairs], structure


def nodes_along(tree: PyTree, path: Path) -> list[Any]:
    """The tree, then each node on the way down to `path`."""
    return list(itertools.accumulate(path, lambda x, key: dict(children(x)[0])[key], initial=tree))


def map_leaves(
    function: Callable[[Path, Any], Any],
    tree: PyTree,
    prefix: Path = (),
    is_leaf: Callable[[Any], bool] = is_hole,
) -> PyTree:
    """Maps `function(path, leaf)` over leaves and holes. Boxes stay, and add nothing to a path."""

    def visit(keys: Any, node: Any) -> Any:
        path = (*prefix, *(jax.tree_util.keystr((key,), simple=True) for key in keys))
        if not is_box(node):
            return function(path, node)
        contents, box = children(node)
        return box.unflatten(map_leaves(function, child, path, is_leaf) for _, child in contents)

    return jax.tree.map_with_path(visit, tree, is_leaf=lambda x: is_leaf(x) or is_box(x))


def by_path(tree: PyTree, *, holes: bool = False) -> dict[Path, Any]:
    """The leaves by path, in flattening order."""
    leaves: dict[Path, Any] = {}

    def collect(path: Path, leaf: Any) -> Any:
        if holes or not is_hole(leaf):
            leaves[path] = leaf
        return leaf

    map_leaves(collect, tree)
    return leaves


def pair_up(kept: PyTree, params: PyTree, noun: str = "average") -> dict[Path, tuple[Any, Any]]:
    """`(kept leaf, params' leaf)` by path, for each leaf that is kept. Errors call `kept` `noun`.

    Raises unless the two agree in paths and shapes, apart from the holes in `kept`.
    """
    held, live = by_path(kept, holes=True), by_path(params)
    pairs = {}
    for path, leaf in held.items():
        if is_hole(leaf):
            continue
        if path not in live or jnp.shape(leaf) != jnp.shape(live[path]):
            _refuse_rearranged(path, held, live, noun)
        if path not in live:
            raise ValueError(
                f"The {noun} has the leaf {name_of(path)!r}, but the weights do not: they have "
                f"{some_names(live.keys() - held.keys() or live)}. "
                f"Pass the tree that the {noun} was made from."
            )
        if jnp.shape(leaf) != jnp.shape(live[path]):
            raise ValueError(
                f"The leaf {name_of(path)!r} has shape {jnp.shape(leaf)} in the {noun} and "
                f"{jnp.shape(live[path])} in the weights. Pass weights of the same model; outside "
                "pmap, replicate both or neither."
            )
        pairs[path] = leaf, live[path]
    for path in live:
        if not any(path[:n] in held for n in range(len(path), -1, -1)):
            raise ValueError(
                f"The weights have the leaf {name_of(path)!r}, but the {noun} does not. "
                f"Pass the tree that the {noun} was made from, or make a new {noun}."
            )
    return pairs


def _refuse_rearranged(path: Path, held: dict[Path, Any], live: dict[Path, Any], noun: str) -> None:
    """Names the optax wrapper that showed the transform other weights than the model's."""
    size = sum(math.prod(getattr(leaf, "shape", (0,))) for leaf in live.values())
    if path[-1:] in (("real",), ("imaginary",)) and path[:-1] in live:
        wrapper = "optax.contrib.split_real_and_imaginary"
    elif not path and jnp.shape(held[path]) == (size,):
        wrapper = "optax.flatten"
    else:
        return
    raise ValueError(
        f"The {noun} is of the weights as {wrapper} rearranges them. Put it outside: "
        "optax.chain(wrapped_optimizer, ema_jax.ema(...))."
    )


def some_names(paths: Iterable[Path]) -> str:
    """A few paths, for an error."""
    names = sorted(repr(name_of(path)) for path in paths)
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "") if names else "no leaves"


def join(first: PyTree, second: PyTree, clash: Exception) -> PyTree:
    """Fills one tree's holes from the other. Raises `clash` if both hold some leaf."""
    if is_hole(first) or is_hole(second):
        return second if is_hole(first) else first
    (left, structure), (right, other) = children(first), children(second)
    if jax.tree_util.all_leaves([first]) or structure != other:
        raise clash
    return structure.unflatten(
        join(a, b, clash) for (_, a), (_, b) in zip(left, right, strict=True)
    )
