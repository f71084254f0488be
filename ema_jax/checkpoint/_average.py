"""The mean of saved models, one tensor at a time."""

import os
import pathlib
import shutil
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from ema_jax._atomic import PathLike, replacing
from ema_jax._blend import is_averaged
from ema_jax._paths import PyTree
from ema_jax.checkpoint._safetensors import Model, open_model, write
from ema_jax.checkpoint._trees import nested


def average(paths: Iterable[PathLike], weights: Sequence[float] | None = None) -> PyTree:
    """The mean of safetensors models, as `load` would return it.

    Sums are in float64, and dtypes are kept. Integers and bools come from the last model. Memory
    does not grow with the number of models.

    Args:
        paths: Files, sharded models' indexes, or folders that hold one model each.
        weights: How much each counts, if not equally. They are scaled to sum to 1.
    """
    models, shares = _opened(paths, weights)
    keys = tqdm(models[-1].tensors, "Averaging", unit="tensor", disable=None, leave=False)
    return nested({tuple(key.split("/")): _mean(models, shares, key) for key in keys})


def write_average(
    paths: Iterable[PathLike], weights: Sequence[float] | None, output: pathlib.Path
) -> None:
    """Writes the mean with the last model's metadata and, unless `output` is a file, its shards."""
    models, shares = _opened(paths, weights)
    last = models[-1]
    inputs = {file for model in models for file in (model.path, *model.metadata)}
    if output.exists() and any(output.samefile(p) for file in inputs for p in (file, file.parent)):
        raise ValueError(f"The output {output} is also an input. Choose another name.")
    as_shards = last.is_sharded and output.suffix != ".safetensors"
    if output.is_dir() and (not as_shards or any(output.iterdir())):
        raise ValueError(f"The output {output} is a folder that exists. Choose another name.")

    bar = tqdm(None, "Averaging", len(last.tensors), unit="tensor", leave=False)

    def means(keys: Iterable[str]) -> dict[str, np.ndarray]:
        arrays = {}
        for key in keys:
            arrays[key] = _mean(models, shares, key)
            bar.update()
        return arrays

    with bar, replacing(output) as draft:
        if not as_shards:
            metadata = {key: text for each in last.metadata.values() for key, text in each.items()}
            return write(draft, means(last.tensors), metadata)
        draft.mkdir()
        shutil.copyfile(last.path, draft / last.path.name)
        for shard, metadata in last.metadata.items():
            keys = [key for key, tensor in last.tensors.items() if tensor.file == shard]
            write(draft / shard.name, means(keys), metadata)


def _opened(
    paths: Iterable[PathLike], weights: Sequence[float] | None
) -> tuple[list[Model], np.ndarray]:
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
    first = models[0]
    for model in models[1:]:
        for key in sorted(first.tensors.keys() | model.tensors.keys()):
            kinds = [_described(each, key) for each in (first, model)]
            if kinds[0] != kinds[1]:
                raise ValueError(
                    f"{key!r} is {kinds[0]} in {first.path} but {kinds[1]} in {model.path}. "
                    "Average checkpoints of one model, and give a sharded one by its index."
                )
    return models, shares / shares.sum()


def _described(model: Model, key: str) -> str:
    tensor = model.tensors.get(key)
    return "missing" if tensor is None else f"{tensor.dtype}{list(tensor.shape)}"


def _mean(models: list[Model], shares: np.ndarray, key: str) -> np.ndarray:
    last = models[-1].tensors[key]
    if not is_averaged(last.dtype):
        return last.read()
    total = np.zeros(last.shape, np.complex128 if jnp.iscomplexobj(last) else np.float64)
    finite: dict[pathlib.Path, int] = {}
    for model, share in zip(models, shares, strict=True):
        if share:  # Zero times a constant infinity would be NaN.
            tensor = model.tensors[key].read()
            finite[model.path] = int(np.count_nonzero(np.isfinite(tensor)))
            total += np.multiply(tensor, share, dtype=total.dtype)
    if len(set(finite.values())) > 1:
        raise ValueError(
            f"{key!r} has NaN or infinite values in {min(finite, key=finite.__getitem__)} that "
            "another input lacks, as after a diverged run. Leave that model out."
        )
    return total.astype(last.dtype)
