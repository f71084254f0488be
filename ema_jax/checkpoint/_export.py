"""Pytrees and train states as safetensors files."""

import os
from typing import Any, TypeVar

import numpy as np

from ema_jax._base import PyTree, in_first_process, to_numpy
from ema_jax._storage import (
    PathLike,
    check_is_file,
    file_prefix,
    flattened,
    open_model,
    read_tree,
    replacing,
    write_file,
)
from ema_jax._train_state import TrainState
from ema_jax.checkpoint._adapters import adapted
from ema_jax.checkpoint._inputs import as_far_as

State = TypeVar("State", bound=TrainState | tuple[Any, Any])


def save(path: PathLike, tree: PyTree) -> None:
    """Writes a pytree as plain safetensors, keyed by its paths joined with `/`.

    The write is atomic. With several processes, all call this and the first writes.
    """
    _write_together({path: flattened(tree)}, {})


def load(path: PathLike, like: PyTree = None) -> PyTree:
    """Reads one model, in any format that `average` takes.

    Args:
        path: What to read.
        like: A tree of arrays, or from `jax.eval_shape`, whose structure, dtypes and sharding the
            result takes. Without it, the result is nested dicts of NumPy arrays.
    """
    return read_tree(as_far_as(like, open_model(path)), like)


def export(prefix: PathLike, state: TrainState | tuple[Any, Any]) -> None:
    """Writes `<prefix>.ema.safetensors` and `<prefix>.original.safetensors`.

    They hold all the variables, averaged and raw, in the model's dtypes. Their metadata has `step`,
    and the average's own `ema_step`.

    Args:
        prefix: The start of the two names.
        state: An `ema_jax.TrainState`, or NNX's `(model, optimizer)`.
    """
    paths, run = _pair(file_prefix(prefix)), adapted(state)
    metadata = {name: str(to_numpy(step)) for name, step in run.steps().items()}
    trees = map(flattened, (run.averaged(), run.variables))
    _write_together(dict(zip(paths, trees, strict=True)), metadata)


def resume(prefix: PathLike, state: State) -> State:
    """`state` with the variables, the average and the step of an exported pair.

    NNX's `(model, optimizer)` are updated in place, and returned. The pair holds nothing of the
    optimizer, so its moments and counts stay those of `state`.
    """
    run, (averaged, original) = adapted(state), map(open_model, _pair(prefix))
    steps = averaged.metadata
    if steps != original.metadata or not steps.keys() >= {"step", "ema_step"}:
        raise ValueError(
            f"{averaged.path} and {original.path} are not one exported pair: their "
            "steps are missing or differ. Use checkpoint.load and state.set_ema."
        )
    trees = read_tree(original, run.variables), read_tree(averaged, run.variables)
    return run.resumed(*trees, int(steps["step"]), int(steps["ema_step"]))


def _write_together(files: dict[PathLike, dict[str, np.ndarray]], metadata: dict[str, str]) -> None:
    """No file is replaced until all are written."""
    for path in files:
        check_is_file(path)

    def write() -> None:
        with replacing(*files) as drafts:
            for draft, arrays in zip(drafts, files.values(), strict=True):
                write_file(draft, arrays, metadata)

    in_first_process(write)


def _pair(prefix: PathLike) -> list[PathLike]:
    return [f"{os.fspath(prefix)}.{kind}.safetensors" for kind in ("ema", "original")]
