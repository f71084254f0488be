"""What `export` and `resume` need of a run, in linen and in NNX."""

import importlib
from typing import Any

import numpy as np

from ema_jax._base import PyTree, placed_like, refuse_replicated
from ema_jax._optax import read_state
from ema_jax._train_state import TrainState


def adapted(state: Any) -> "_Linen | _Nnx":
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
        self.nnx = importlib.import_module("flax.nnx")  # Only here, since it is slow to import.
        self.ours = importlib.import_module("ema_jax.nnx")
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
