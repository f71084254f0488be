"""Pytrees and train states as safetensors files."""

import contextlib
import os
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from ema_jax._atomic import PathLike, replacing
from ema_jax._paths import PyTree
from ema_jax._placement import placed_like, to_numpy
from ema_jax._train_state import TrainState
from ema_jax.checkpoint._safetensors import Model, open_model, write
from ema_jax.checkpoint._trees import flattened, nested, shaped_like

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
    return _read(open_model(path), like)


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
    steps = averaged.metadata[averaged.path]
    if steps != original.metadata[original.path] or not steps.keys() >= {"step", "ema_step"}:
        raise ValueError(
            f"{averaged.path} and {original.path} are not one exported pair: their steps are "
            "missing or differ. Use checkpoint.load and state.set_ema."
        )
    variables = _read(original, state.variables)
    collections = {name: variables.pop(name) for name in state.collections}
    return state.replace(
        step=placed_like(np.int32(steps["step"]), state.step),
        params=variables if len(variables) > 1 else variables["params"],  # fp8 has two parts.
        collections=collections,
    ).set_ema(_read(averaged, state.variables), step=int(steps["ema_step"]))


def write_together(files: dict[PathLike, dict[str, np.ndarray]], metadata: dict[str, str]) -> None:
    """No file is replaced until all are written."""
    try:
        if jax.process_index() == 0:
            with contextlib.ExitStack() as stack:
                for path, arrays in files.items():
                    write(stack.enter_context(replacing(path)), arrays, metadata)
    finally:
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("ema_jax.checkpoint")


def _pair(prefix: PathLike) -> list[PathLike]:
    return [f"{os.fspath(prefix)}.{kind}.safetensors" for kind in ("ema", "original")]


def _read(model: Model, like: PyTree) -> PyTree:
    arrays = {key: tensor.read() for key, tensor in model.tensors.items()}
    if like is None:
        return nested({tuple(key.split("/")): array for key, array in arrays.items()})
    return shaped_like(arrays, like, model.path)
