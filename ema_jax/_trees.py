"""Leaves by path: naming them, and pairing an average's leaves with the weights'.

Trees are compared by path, not by container type. So a `FrozenDict` matches a dict, and a leaf in a
Flax wrapper (`nn.Partitioned`, `nnx.Variable`) matches the same leaf in another wrapper or in none.

A placeholder is the `None` or `optax.MaskedNode()` that stands where a tree leaves weights out.
"""

import functools
import math
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.core import Tracer

from ema_jax._chains import entries_of
from ema_jax._paths import WRAPPER_KEY, Path, PyTree, name_of, prefixes, some_names


def is_placeholder(node: Any) -> bool:
    """Whether this stands where an average leaves weights out."""
    return node is None or isinstance(node, optax.MaskedNode)


def is_tree_leaf(node: Any) -> bool:
    """Whether JAX takes this for a leaf. A placeholder is an empty container, and so no leaf."""
    return jax.tree_util.all_leaves([node])


def is_flax_wrapper(node: Any) -> bool:
    """Whether this is a wrapper in memory. Duck-typed, so that NNX stays unimported."""
    kind = type(jax.typeof(node) if isinstance(node, Tracer) else node)  # hijax's are traced whole.
    return hasattr(kind, "unbox") or hasattr(kind, "get_metadata")


def unwrapped(node: Any) -> Any:
    """What a wrapper holds, in memory or as stored. Any other node is returned as it is."""
    # A layer whose one weight is called `value` looks the same as a stored wrapper.
    has_wrapper_key = isinstance(node, Mapping) and node.keys() == {WRAPPER_KEY}
    if has_wrapper_key and is_tree_leaf(node[WRAPPER_KEY]):
        return node[WRAPPER_KEY]
    if is_flax_wrapper(node) and not is_tree_leaf(node):
        contents = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
        return unwrapped(contents[0])
    return _value_of(node)


def _value_of(leaf: Any) -> Any:
    """What a mutable leaf holds now: a `jax.Ref`, or an NNX variable with `hijax=True`."""
    if is_flax_wrapper(leaf):
        leaf = leaf.get_value()
    return leaf[...] if isinstance(leaf, jax.Ref) else leaf


def children(node: Any) -> tuple[list[tuple[str, Any]], Any]:
    """A node's direct children with their keys, and the structure that holds them."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [(jax.tree_util.keystr(key, simple=True), child) for key, child in pairs], structure


@entries_of.register(object)
def _entries_of_pytree(node: Any) -> dict[str, Any] | None:
    """Lets the walk over optimizer states, which imports no JAX, open any other pytree."""
    return None if is_tree_leaf(node) else dict(children(node)[0])


def map_leaves(
    function: Callable[[Path, Any], Any],
    tree: PyTree,
    prefix: Path = (),
    is_leaf: Callable[[Any], bool] = is_placeholder,
) -> PyTree:
    """Maps `function(path, leaf)` over leaves and placeholders.

    Flax's wrappers stay in the result, and add nothing to a path. A mutable leaf is read, and
    the result has what `function` gives in its place.
    """

    def visit(keys: Any, node: Any) -> Any:
        path = (*prefix, *(jax.tree_util.keystr((key,), simple=True) for key in keys))
        if not is_flax_wrapper(node) or is_tree_leaf(node):
            return function(path, _value_of(node))
        contents, wrapper = children(node)
        mapped = [map_leaves(function, child, path, is_leaf) for _, child in contents]
        return wrapper.unflatten(mapped)

    return jax.tree.map_with_path(visit, tree, is_leaf=lambda x: is_leaf(x) or is_flax_wrapper(x))


def by_path(tree: PyTree, *, placeholders: bool = False) -> dict[Path, Any]:
    """The leaves by path, in flattening order, and with `placeholders` those too."""
    leaves: dict[Path, Any] = {}

    def collect(path: Path, leaf: Any) -> Any:
        if placeholders or not is_placeholder(leaf):
            leaves[path] = leaf
        return leaf

    map_leaves(collect, tree)
    return leaves


def pair_up(
    kept: PyTree, params: PyTree, noun: str = "average", any_shape: Container[Path] = ()
) -> dict[Path, tuple[Any, Any]]:
    """`(leaf of kept, leaf of params)` by path. `kept` is an average, or what errors call `noun`.

    Raises unless the two agree in paths and shapes, apart from the placeholders in `kept`, and
    the shapes at the paths in `any_shape`.
    """
    held = by_path(kept, placeholders=True)
    live = by_path(params)
    pairs = {}
    for path, leaf in held.items():
        if is_placeholder(leaf):
            continue
        if path not in live or (jnp.shape(leaf) != jnp.shape(live[path]) and path not in any_shape):
            raise _leaf_error(path, held, live, noun)
        pairs[path] = (leaf, live[path])
    for path in live:
        # A placeholder may stand for a whole subtree.
        if path not in held and held.keys().isdisjoint(prefixes(path)):
            raise ValueError(
                f"The weights have the leaf {name_of(path)!r}, but the {noun} does not. "
                f"Pass the tree that the {noun} was made from, or make a new {noun}."
            )
    return pairs


def _leaf_error(path: Path, held: dict[Path, Any], live: dict[Path, Any], noun: str) -> ValueError:
    """The error for a leaf of `held` that the `live` weights lack, or have in another shape."""
    if wrapper := _rearranging_wrapper(path, held, live):
        return ValueError(
            f"The {noun} is of the weights as {wrapper} rearranges them. Put it outside: "
            "optax.chain(wrapped_optimizer, ema_jax.ema(...))."
        )
    if path not in live:
        return ValueError(
            f"The {noun} has the leaf {name_of(path)!r}, but the weights do not: they have "
            f"{some_names(live.keys() - held.keys() or live)}. "
            f"Pass the tree that the {noun} was made from."
        )
    return ValueError(
        f"The leaf {name_of(path)!r} has shape {jnp.shape(held[path])} in the {noun} and "
        f"{jnp.shape(live[path])} in the weights. Pass weights of the same model; outside "
        "pmap, replicate both or neither."
    )


def _rearranging_wrapper(path: Path, held: dict[Path, Any], live: dict[Path, Any]) -> str | None:
    """The optax wrapper, if any, that showed the transform other weights than the model's."""
    if path[-1:] in (("real",), ("imaginary",)) and path[:-1] in live:
        return "optax.contrib.split_real_and_imaginary"
    total_size = sum(math.prod(getattr(leaf, "shape", (0,))) for leaf in live.values())
    if not path and jnp.shape(held[path]) == (total_size,):
        return "optax.flatten"
    return None


def join_parts(parts: list[PyTree], clash: Exception) -> PyTree:
    """One tree from parts that fill each other's placeholders, as `optax.partition` makes them.

    Raises `clash` if two parts hold the same leaf.
    """

    def join_two(first: PyTree, second: PyTree) -> PyTree:
        if is_placeholder(first):
            return second
        if is_placeholder(second):
            return first
        first_children, structure = children(first)
        second_children, second_structure = children(second)
        if is_tree_leaf(first) or structure != second_structure:
            raise clash
        pairs = zip(first_children, second_children, strict=True)
        return structure.unflatten(join_two(left, right) for (_, left), (_, right) in pairs)

    return functools.reduce(join_two, parts)
