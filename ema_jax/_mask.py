"""Choosing which leaves to average."""

import dataclasses
from collections.abc import Callable, Container, Iterable

import jax
import jax.numpy as jnp
import optax

from ema_jax._arguments import INJECTED
from ema_jax._paths import Path, PyTree, matching, name_of, prefixes, some_names
from ema_jax._trees import by_path, is_placeholder, map_leaves


@dataclasses.dataclass(frozen=True)
class Selection:
    """What `select` returns: a function from the weights to a tree of bools."""

    patterns: tuple[str, ...]
    exclude: tuple[str, ...]

    def __call__(self, tree: PyTree) -> PyTree:
        is_step = isinstance(tree, jax.Array) and tree.shape == () and tree.dtype == jnp.int32
        if is_step:
            raise ValueError(f"`mask` was called with a step, not with the weights. {INJECTED}")
        paths = by_path(tree, placeholders=True).keys()
        chosen = matching(paths, self.patterns) - matching(paths, self.exclude)
        return mask_from_paths(chosen, tree)


def mask_from_paths(chosen: Container[Path], tree: PyTree) -> PyTree:
    """A bool for each leaf of `tree`: whether its path is among those chosen."""

    def flag(path: Path, leaf: object) -> object:
        return leaf if is_placeholder(leaf) else path in chosen

    return map_leaves(flag, tree)


def select(*patterns: str, exclude: str | Iterable[str] = ()) -> Callable[[PyTree], PyTree]:
    """A `mask` from globs over paths joined with `/`.

    `*` also crosses `/`, and a pattern that names a subtree takes all of it. With no patterns,
    all that is not excluded is taken. A pattern that matches nothing is an error.

    Examples:
        >>> select("encoder/*", exclude="*/bias")({"encoder": {"kernel": 0, "bias": 0}, "head": 0})
        {'encoder': {'bias': False, 'kernel': True}, 'head': False}
    """
    exclude = (exclude,) if isinstance(exclude, str) else tuple(exclude)
    for pattern in (*patterns, *exclude):
        if not isinstance(pattern, str):
            raise TypeError(f"A pattern must be a string, not {pattern!r}: use select('a', 'b').")
    return Selection(patterns or ("*",), exclude)


def apply_mask(mask: PyTree, params: PyTree) -> PyTree:
    """`params`, with `optax.MaskedNode()` for each leaf that `mask` leaves out."""
    if mask is None or not jax.tree.leaves(params):
        return params
    # An Equinox module of bools is callable too, but is a tree of flags.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    flags = by_path(mask)
    unused = set(flags)

    def keep(path: Path, leaf: object) -> object:
        # One flag may stand for a whole subtree.
        prefix = next((prefix for prefix in prefixes(path) if prefix in flags), None)
        unused.discard(prefix)
        if is_placeholder(leaf):
            return leaf
        if prefix is None or isinstance(flags[prefix], str):
            raise ValueError(
                f"`mask` has no bool for the leaf {name_of(path)!r}. Give a tree of bools shaped "
                "like the weights (or a prefix of them), or globs through ema_jax.select(...)."
            )
        return leaf if flags[prefix] else optax.MaskedNode()

    masked = map_leaves(keep, params)
    if unused:
        raise ValueError(f"`mask` has {some_names(unused)}, but the weights do not. Remove it.")
    return masked
