"""A small real model, shared by the tests."""

import flax.linen as nn
import jax
import optax

import ema_jax

X = jax.random.normal(jax.random.key(0), (16, 4)) + 1


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(8)(x))
        return nn.Dense(4)(nn.relu(x))


NET = Net()


def make_state(tx=None, cls=ema_jax.TrainState, **options):
    variables = NET.init(jax.random.key(1), X)
    tx = optax.chain(optax.sgd(0.1), ema_jax.ema()) if tx is None else tx
    options.setdefault("collections", {"batch_stats": variables["batch_stats"]})
    return cls.create(apply_fn=NET.apply, params=variables["params"], tx=tx, **options)


def train_step(state, x=X):
    def loss(params):
        variables = {**state.variables, "params": params}
        y, mutated = state.apply_fn(variables, x, train=True, mutable=["batch_stats"])
        return ((y - x) ** 2).mean(), mutated

    grads, mutated = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, collections=mutated)


def trained(state, steps):
    step = jax.jit(train_step)
    for _ in range(steps):
        state = step(state)
    return state
