"""Opening the models of one average, and checking that they agree."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp

from ema_jax._base import Path, PyTree, by_path, name_of
from ema_jax._storage import WEIGHTS, Leaf, PathLike, Source, fitted, open_model, tiles, whole

_TIED = re.compile(r"lm_head|embed|shared|decoder|wte|output")
_COMPARED_AT_ONCE = 1 << 22


def listed(paths: Iterable[PathLike]) -> list[PathLike]:
    if isinstance(paths, str | os.PathLike):
        raise TypeError(f"`paths` must be a list of paths, but is the one path {paths}.")
    if not (paths := list(paths.values() if isinstance(paths, Mapping) else paths)):
        raise ValueError("There is nothing to average. Give at least one file.")
    return paths


def open_models(paths: Iterable[PathLike], item: str | None, like: PyTree = None) -> list[Source]:
    return _tied([as_far_as(like, open_model(path, item)) for path in listed(paths)])


def as_far_as(like: PyTree, source: Source) -> Source:
    """Of a training state's variables, the weights alone if `like` has no more."""
    names = {name_of(path) for path in by_path(like)}
    for key in WEIGHTS if source.tree is not None else ():
        weights = {path[1:]: leaf for path, leaf in source.leaves.items() if path[:1] == (key,)}
        if weights and set(map(name_of, weights)) <= names:
            return Source(source.path, weights)
    leaves = {path: leaf for path, leaf in source.leaves.items() if name_of(path) in names}
    if hasattr(like, "flat_state") and len(leaves) == len(names):  # NNX's, under a filter.
        return Source(source.path, leaves)
    return source


def check_alike(sources: Sequence[Source], *, may_cast: bool = False) -> None:
    """Refuses models whose leaves differ in name, shape or dtype."""
    first, *others = sources
    for other in others:
        for path in sorted(first.leaves.keys() | other.leaves.keys()):
            pair = [each.leaves.get(path) for each in (first, other)]
            kinds = [f"{x.dtype}{list(x.shape)}" if x else "missing" for x in pair]
            if kinds[0] == kinds[1]:
                continue
            fix = "Average checkpoints of one model, and give a sharded one by its index."
            real = [x.shape for x in pair if x and jnp.issubdtype(x.dtype, jnp.floating)]
            if len(real) == 2 and real[0] == real[1]:
                fix = "Choose the result's type with --dtype or `dtype=`."
                if may_cast:
                    continue
            raise ValueError(
                f"{name_of(path)!r} is {kinds[0]} in {first.path} but {kinds[1]} in "
                f"{other.path}. {fix}"
            )


def are_equal(first: Leaf, second: Leaf) -> bool:
    """Whether two leaves hold the same bits."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    first, second = first.cached(), second.cached()
    boxes = tiles(whole(first.shape), fitted(first.shape, _COMPARED_AT_ONCE))
    return all(first.read(box).tobytes() == second.read(box).tobytes() for box in boxes)


def _tied(sources: list[Source]) -> list[Source]:
    """Gives a tied embedding its second name in the files that store it only once."""
    common = set.intersection(*(set(source.leaves) for source in sources))
    for path in sorted({path for source in sources for path in source.leaves} - common):
        holders = [source.leaves for source in sources if path in source.leaves]
        if not _TIED.search(name_of(path)) or len(holders[0][path].shape) != 2:
            continue
        twins = (other for other in sorted(common) if _TIED.search(name_of(other)))
        twin = next((x for x in twins if all(are_equal(h[path], h[x]) for h in holders)), None)
        if twin is not None:
            sources = [_with_alias(source, path, twin) for source in sources]
    return sources


def _with_alias(source: Source, path: Path, twin: Path) -> Source:
    if path in source.leaves:
        return source
    shards = {file: [*x, path] if twin in x else x for file, x in source.shards.items()}
    leaves = {**source.leaves, path: source.leaves[twin]}
    return dataclasses.replace(source, leaves=leaves, shards=shards, tree=None)
