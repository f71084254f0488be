"""Pytrees and train states as safetensors files."""

import os
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ema_jax._base import PyTree, placed_like, to_numpy, wait_for_processes
from ema_jax._storage import PathLike, flattened, open_model, read_tree, replacing, write_file
from ema_jax._train_state import TrainState

State = TypeVar("State", bound=TrainState)


def save(path: PathLike, tree: PyTree) -> None:
    """Writes a pytree as plain safetensors, keyed by its paths joined with `/`.

    The write is atomic. With several processes, all call this and the first writes.
    """
    write_together({path: flattened(tree)}, {})


def load(path: PathLike, like: PyTree = None) -> PyTree:
    """Reads a safetensors file, a sharded model's index, or a folder that holds one model.

    Args:
        path: What to read.
        like: A tree of arrays, or from `jax.eval_shape`, whose structure, dtypes and sharding the
            result takes. Without it, the result is nested dicts of NumPy arrays.
    """
    return read_tree(open_model(path).source, like)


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
    if jnp.ndim(state.step):
        raise ValueError("This state is replicated. Pass flax.jax_utils.unreplicate(state).")
    steps = {"step": state.step, "ema_step": state._ema_state().ema_step}
    trees = map(flattened, (state.ema_variables, state.variables))
    metadata = {name: str(to_numpy(step)) for name, step in steps.items()}
    write_together(dict(zip(_pair(prefix), trees, strict=True)), metadata)


def resume(prefix: PathLike, state: State) -> State:
    """`state` with the variables, the average and the step of an exported pair.

    The pair holds nothing of the optimizer, so its moments and counts stay those of `state`.
    """
    averaged, original = map(open_model, _pair(prefix))
    steps = averaged.metadata
    if steps != original.metadata or not steps.keys() >= {"step", "ema_step"}:
        raise ValueError(
            f"{averaged.source.path} and {original.source.path} are not one exported pair: their "
            "steps are missing or differ. Use checkpoint.load and state.set_ema."
        )
    variables = read_tree(original.source, state.variables)
    collections = {name: variables.pop(name) for name in state.collections}
    return state.replace(
        step=placed_like(np.int32(steps["step"]), state.step),
        params=variables if len(variables) > 1 else variables["params"],  # fp8 has two parts.
        collections=collections,
    ).set_ema(read_tree(averaged.source, state.variables), step=int(steps["ema_step"]))


def write_together(files: dict[PathLike, dict[str, np.ndarray]], metadata: dict[str, str]) -> None:
    """No file is replaced until all are written."""
    try:
        if jax.process_index() == 0:
            with replacing(*files) as drafts:
                for draft, arrays in zip(drafts, files.values(), strict=True):
                    write_file(draft, arrays, metadata)
    finally:
        wait_for_processes("written")


def _pair(prefix: PathLike) -> list[PathLike]:
    return [f"{os.fspath(prefix)}.{kind}.safetensors" for kind in ("ema", "original")]
