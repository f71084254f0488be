"""Pytrees and train states as safetensors files."""

import os
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from ema_jax._base import PyTree, in_first_process, placed_like, to_numpy
from ema_jax._storage import (
    PathLike,
    check_is_file,
    flattened,
    names_a_folder,
    open_model,
    read_tree,
    replacing,
    write_file,
)
from ema_jax._train_state import TrainState
from ema_jax.checkpoint._inputs import as_far_as

State = TypeVar("State", bound=TrainState)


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


def export(prefix: PathLike, state: TrainState) -> None:
    """Writes `<prefix>.ema.safetensors` and `<prefix>.original.safetensors`.

    They hold `state.ema_variables` and `state.variables`, in the model's dtypes. Their metadata
    has `step`, and the average's own `ema_step`.
    """
    if not isinstance(state, TrainState):
        raise TypeError(
            f"export takes an ema_jax.TrainState, not {type(state)}. "
            "For any other tree of weights, use checkpoint.save."
        )
    if names_a_folder(prefix) or os.path.basename(prefix) in ("", ".", ".."):
        raise ValueError(
            f"The prefix {os.fspath(prefix)!r} is a folder, so the files would be hidden. "
            "Add a name, as in 'folder/model'."
        )
    if jnp.ndim(state.step):
        raise ValueError("This state is replicated. Pass flax.jax_utils.unreplicate(state).")
    steps = {"step": state.step, "ema_step": state._ema_state().ema_step}
    trees = map(flattened, (state.ema_variables, state.variables))
    metadata = {name: str(to_numpy(step)) for name, step in steps.items()}
    _write_together(dict(zip(_pair(prefix), trees, strict=True)), metadata)


def resume(prefix: PathLike, state: State) -> State:
    """`state` with the variables, the average and the step of an exported pair.

    The pair holds nothing of the optimizer, so its moments and counts stay those of `state`.
    """
    averaged, original = map(open_model, _pair(prefix))
    steps = averaged.metadata
    if steps != original.metadata or not steps.keys() >= {"step", "ema_step"}:
        raise ValueError(
            f"{averaged.path} and {original.path} are not one exported pair: their "
            "steps are missing or differ. Use checkpoint.load and state.set_ema."
        )
    variables = read_tree(original, state.variables)
    collections = {name: variables.pop(name) for name in state.collections}
    return state.replace(
        step=placed_like(np.int32(steps["step"]), state.step),
        params=variables if len(variables) > 1 else variables["params"],  # fp8 has two parts.
        collections=collections,
    ).set_ema(read_tree(averaged, state.variables), step=int(steps["ema_step"]))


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
