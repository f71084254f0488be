"""The mean of saved models, one tensor at a time."""

import os
import pathlib
import shutil
from collections.abc import Iterable, Sequence

import numpy as np
from tqdm import tqdm

from ema_jax._base import Path, PyTree, name_of
from ema_jax._storage import (
    Leaf,
    Mix,
    ModelFiles,
    PathLike,
    open_model,
    replacing,
    to_tree,
    write_file,
)


def average(paths: Iterable[PathLike], weights: Sequence[float] | None = None) -> PyTree:
    """The mean of safetensors models, as `load` would return it.

    Sums are in float64, and dtypes are kept. Integers and bools come from the last model. Memory
    does not grow with the number of models.

    Args:
        paths: Files, sharded models' indexes, or folders that hold one model each.
        weights: How much each counts, if not equally. They are scaled to sum to 1.
    """
    mix = _opened(paths, weights)[1]
    leaves = tqdm(mix.last.leaves, "Averaging", unit="tensor", disable=None, leave=False)
    return to_tree({path: mix.read(path)[0] for path in leaves}, mix.last, None)


def write_average(
    paths: Iterable[PathLike], weights: Sequence[float] | None, output: pathlib.Path
) -> None:
    """Writes the mean with the last model's metadata and, unless `output` is a file, its shards."""
    models, mix = _opened(paths, weights)
    last = models[-1]
    inputs = {file for model in models for file in (model.source.path, *model.shards)}
    if output.exists() and any(output.samefile(p) for file in inputs for p in (file, file.parent)):
        raise ValueError(f"The output {output} is also an input. Choose another name.")
    as_shards = last.source.path.suffix == ".json" and output.suffix != ".safetensors"
    if output.is_dir() and (not as_shards or any(output.iterdir())):
        raise ValueError(f"The output {output} is a folder that exists. Choose another name.")

    def means(leaves: Iterable[Path]) -> dict[str, np.ndarray]:
        bar = tqdm(leaves, "Averaging", unit="tensor", leave=False, disable=None)
        return {name_of(path): mix.read(path)[0] for path in bar}

    with replacing(output) as (draft,):
        if not as_shards:
            return write_file(draft, means(mix.last.leaves), last.metadata)
        draft.mkdir()
        shutil.copyfile(last.source.path, draft / last.source.path.name)
        for shard, leaves in last.shards.items():
            write_file(draft / shard.name, means(leaves), last.metadata)


def _opened(
    paths: Iterable[PathLike], weights: Sequence[float] | None
) -> tuple[list[ModelFiles], Mix]:
    """Checks everything before any tensor is read."""
    if isinstance(paths, str | os.PathLike):
        raise TypeError(f"`paths` must be a list of paths, but is the one path {paths}.")
    models = [open_model(path) for path in paths]
    if not models:
        raise ValueError("There is nothing to average. Give at least one file.")
    shares = np.ones(len(models)) if weights is None else np.asarray(weights, np.float64)
    if shares.shape != (len(models),) or (shares < 0).any() or not 0 < shares.sum() < np.inf:
        raise ValueError(
            f"The weights {shares.tolist()} do not suit {len(models)} models. "
            "Give each one finite weight of 0 or more, and not all 0."
        )
    first, *others = sources = [model.source for model in models]
    for other in others:
        for path in sorted(first.leaves.keys() | other.leaves.keys()):
            kinds = [_described(each.leaves.get(path)) for each in (first, other)]
            if kinds[0] != kinds[1]:
                raise ValueError(
                    f"{name_of(path)!r} is {kinds[0]} in {first.path} but {kinds[1]} in "
                    f"{other.path}. Average checkpoints of one model, and give a sharded one by "
                    "its index."
                )
    return models, Mix(sources, [shares / shares.sum()])


def _described(leaf: Leaf | None) -> str:
    return "missing" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"
