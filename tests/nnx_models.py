"""A small NNX model with statistics, dropout, LoRA and a tied weight."""

import jax
import numpy as np
import optax
from flax import nnx

import ema_jax
from tests.checkpoints import saved
from tests.models import X


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.last = nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)
        self.last.kernel = self.first.kernel

    def __call__(self, x):
        return self.last(self.dropout(self.norm(self.first(x))))


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer):
    grads = nnx.grad(lambda m: ((m(X) - X) ** 2).mean(), argnums=nnx.DiffState(0, optimizer.wrt))
    optimizer.update(model, grads(model))


def sgd_ema(**options):
    return optax.chain(optax.sgd(0.1), ema_jax.ema(**options))


def values(model, kind=(nnx.Param, nnx.BatchStat)):
    return jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(model, kind)))


def train_and_save(folder):
    """Saves two steps, as `a` and `b`. Gives the model, the last tree, and each step's values."""
    model, history = Model(), []
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    for name in "ab":
        train_step(model, optimizer)
        history.append(values(model))
        tree = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
        saved(folder / name, tree)
    return model, tree, history
