"""The paths of leaves: their names, globs over those, and nesting them in dicts."""

import fnmatch
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from ema_jax._text import some_of

PyTree: TypeAlias = Any
Path: TypeAlias = tuple[str, ...]

# `nn.Partitioned` and `nnx.Variable` are pytrees with the one child `value`. So a checkpoint has
# `{"value": array}` where the wrapper was. See
# https://github.com/google/flax/blob/main/flax/nnx/variablelib.py and `flax/core/meta.py`.
WRAPPER_KEY = "value"


def name_of(path: Path) -> str:
    """A leaf's one name: in errors, in masks and in files. A key may hold `/`, as Haiku's do."""
    return "/".join(path)


def path_of(name: str) -> Path:
    """A path that has this name."""
    return tuple(name.split("/"))


def prefixes(path: Path) -> list[Path]:
    """The paths from the root's, `()`, down to `path` itself."""
    return [path[:length] for length in range(len(path) + 1)]


def lies_in(path: Path, prefix: Path) -> bool:
    return path[: len(prefix)] == prefix


def common_prefix(paths: Collection[Path]) -> Path:
    pairs = zip(min(paths), max(paths), strict=False)
    return tuple(key for key, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def some_names(paths: Iterable[Path]) -> str:
    """A few paths, for an error."""
    return some_of(sorted(repr(name_of(path)) for path in paths)) or "no leaves"


class NoMatch(ValueError):
    """A glob matches no leaf."""


def matching(paths: Collection[Path], patterns: Iterable[str]) -> set[Path]:
    """The paths that some glob matches, or matches a subtree above. Each must match a path."""
    names = {path: name_of(path) for path in paths}
    found: set[Path] = set()
    for pattern in patterns:
        regex = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '/*')}")
        hits = {path for path, name in names.items() if regex.match(name)}
        if paths and not hits:
            raise NoMatch(
                f"The pattern {pattern!r} matches no leaf. "
                f"Patterns match from the start of paths such as {some_names(paths)}."
            )
        found |= hits
    return found


def unwrapped_path(path: Path) -> Path:
    """`path` without the key that Flax's wrapper adds. Any other path is returned as it is."""
    if path[-1:] == (WRAPPER_KEY,):
        return path[:-1]
    return path


def without_wrappers(paths: Collection[Path]) -> dict[Path, Path]:
    """Maps each plain path to the stored one. A `value` with siblings is a weight, and stays."""
    arrays_under = Counter(path[:length] for path in paths for length in range(1, len(path)))
    plain = {}
    for path in paths:
        shorter = unwrapped_path(path)
        plain[shorter if arrays_under[shorter] == 1 else path] = path
    return plain


def nested(leaves: Mapping[Path, Any]) -> PyTree:
    """Puts the leaves in dicts within dicts."""
    if leaves.keys() in ({()}, {("",)}):
        return next(iter(leaves.values()))
    tree: dict[str, Any] = {}
    for path, leaf in leaves.items():
        if any(prefix in leaves for prefix in prefixes(path)[:-1]):
            raise ValueError(
                f"The key {name_of(path)!r} lies under another key that is an array, so they "
                "cannot be nested. Load them with `like=`."
            )
        node = tree
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = leaf
    return tree


def flattened(tree: PyTree, prefix: Path = ()) -> dict[Path, Any]:
    """What lies in some dicts and lists, by path."""
    if isinstance(tree, list | tuple):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {prefix: tree}
    leaves = {}
    for key, child in tree.items():
        leaves |= flattened(child, (*prefix, str(key)))
    return leaves
