"""Pytrees and train states as safetensors files."""

import importlib
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from ema_jax._arguments import refuse_replicated
from ema_jax._devices.placement import placed_like, to_numpy
from ema_jax._files.checkpoints import open_checkpoint
from ema_jax._files.mix.leaves import Leaf
from ema_jax._files.mix.mix import Mix, Source
from ema_jax._files.models import whole
from ema_jax._files.storage.locations import PathLike, file_prefix, location
from ema_jax._files.write import write_models
from ema_jax._lookup import read_state
from ema_jax._paths import Path, PyTree
from ema_jax._train_state import TrainState
from ema_jax.checkpoint._processes import JaxProcesses
from ema_jax.checkpoint._trees import in_memory, read_tree

State = TypeVar("State", bound=TrainState | tuple[Any, Any])


def save(path: PathLike, tree: PyTree) -> None:
    """Writes a pytree as plain safetensors, keyed by its paths joined with `/`.

    The write is atomic. With several processes, all call this and the first writes.
    """
    _save_files({path: in_memory(tree)}, {})


def export(prefix: PathLike, state: TrainState | tuple[Any, Any]) -> None:
    """Writes `<prefix>.ema.safetensors` and `<prefix>.original.safetensors`.

    They hold all the variables, averaged and raw, in the model's dtypes. Their metadata has `step`,
    and the average's own `ema_step`.

    Args:
        prefix: The start of the two names.
        state: An `ema_jax.TrainState`, or NNX's `(model, optimizer)`.
    """
    paths = _pair(file_prefix(prefix))
    run = _adapted(state)
    metadata = {name: str(to_numpy(step)) for name, step in run.steps().items()}
    trees = map(in_memory, (run.averaged(), run.variables))
    _save_files(dict(zip(paths, trees, strict=True)), metadata)


def resume(prefix: PathLike, state: State) -> State:
    """`state` with the variables, the average and the step of an exported pair.

    NNX's `(model, optimizer)` are updated in place, and returned. The pair holds nothing of the
    optimizer, so its moments and counts stay those of `state`.
    """
    run = _adapted(state)
    averaged, original = (whole(open_checkpoint(path)) for path in _pair(prefix))
    steps = averaged.metadata
    if steps != original.metadata or not steps.keys() >= {"step", "ema_step"}:
        raise ValueError(
            f"{averaged.path} and {original.path} are not one exported pair: their "
            "steps are missing or differ. Use checkpoint.load and state.set_ema."
        )
    variables = read_tree(original, run.variables)
    average = read_tree(averaged, run.variables)
    return run.resumed(variables, average, int(steps["step"]), int(steps["ema_step"]))


def _pair(prefix: PathLike) -> list[PathLike]:
    return [f"{os.fspath(prefix)}.{kind}.safetensors" for kind in ("ema", "original")]


def _save_files(files: Mapping[PathLike, Mapping[Path, Leaf]], metadata: Mapping[str, str]) -> None:
    mixes = {path: Mix([Source(location(path), x)], copied=x) for path, x in files.items()}
    JaxProcesses().in_first(lambda: write_models(mixes, metadata))


def _adapted(state: Any) -> "_Linen | _Nnx":
    if isinstance(state, TrainState):
        return _Linen(state)
    if isinstance(state, tuple | list) and len(state) == 2 and hasattr(state[1], "wrt"):
        return _Nnx(*state)
    raise TypeError(
        f"Expected an ema_jax.TrainState or NNX's (model, optimizer), not {type(state)}. "
        "For any other tree of weights, use checkpoint.save."
    )


class _Linen:
    def __init__(self, state: TrainState) -> None:
        refuse_replicated(state.step)
        self.state = state
        self.variables = state.variables

    def averaged(self) -> PyTree:
        return self.state.ema_variables

    def steps(self) -> dict[str, Any]:
        return {"step": self.state.step, "ema_step": self.state._ema_state().ema_step}

    def resumed(self, variables: PyTree, averaged: PyTree, step: int, ema_step: int) -> Any:
        collections = {name: variables.pop(name) for name in self.state.collections}
        return self.state.replace(
            step=placed_like(np.int32(step), self.state.step),
            params=variables if len(variables) > 1 else variables["params"],  # fp8 has two parts.
            collections=collections,
        ).set_ema(averaged, step=ema_step)


class _Nnx:
    def __init__(self, model: Any, optimizer: Any) -> None:
        self.ours = importlib.import_module("ema_jax.nnx")  # Only here, since it is slow to import.
        self.nnx = importlib.import_module("flax.nnx")
        self.model = model
        self.optimizer = optimizer
        self.variables = self.nnx.state(model)

    def averaged(self) -> PyTree:
        return self.nnx.state(self.ours.ema_model(self.model, self.optimizer, share=True))

    def steps(self) -> dict[str, Any]:
        state = read_state(
            self.optimizer.opt_state, getattr(self.optimizer, "ema_name", None), False
        )
        return {"step": self.optimizer.step[...], "ema_step": state.ema_step}

    def resumed(self, variables: PyTree, averaged: PyTree, step: int, ema_step: int) -> Any:
        model = self.model
        optimizer = self.optimizer
        self.ours.restart(
            self.nnx.merge(self.nnx.graphdef(model), averaged), optimizer, step=ema_step
        )
        self.nnx.update(model, variables)
        optimizer.step[...] = placed_like(np.uint32(step), optimizer.step[...])
        return model, optimizer
