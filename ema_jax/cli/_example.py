"""The training behind `ema-jax demo`. It uses the public API alone, so copy it freely."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import jax_utils
from tqdm import trange

import ema_jax

BATCH = 32


class CNN(nn.Module):
    axis: str | None = None  # The pmap axis that BatchNorm pools over.

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x[..., None]
        for width in (5, 3, 3):
            x = nn.Conv(24, (width,), strides=2)(x)
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9, axis_name=self.axis)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def train_step(state: ema_jax.TrainState, x: Any, y: Any, axis: str | None) -> ema_jax.TrainState:
    def loss(params: Any) -> tuple[jax.Array, Any]:
        variables = {**state.variables, "params": params}
        logits, mutated = state.apply_fn(variables, x, train=True, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), mutated

    grads, mutated = jax.grad(loss, has_aux=True)(state.params)
    grads = jax.lax.pmean(grads, axis) if axis else grads
    return state.apply_gradients(grads=grads, collections=mutated)


@jax.jit
def accuracies(state: ema_jax.TrainState, x: Any, y: Any) -> list[jax.Array]:
    both = state.variables, state.ema_variables  # Swapping is choosing a tree.
    return [100 * (state.apply_fn(variables, x).argmax(-1) == y).mean() for variables in both]


def train(
    data: dict[str, Any], optimizer: Any, average: Any, steps: int, seed: int
) -> dict[int, list[float]]:
    """The raw and the averaged test accuracy, by step."""
    devices = jax.local_devices()[: math.gcd(BATCH, jax.local_device_count())]
    axis = "batch" if len(devices) > 1 else None
    model = CNN(axis)
    variables = model.init(jax.random.key(seed), data["x"][:1])
    state = ema_jax.TrainState.create(
        apply_fn=model.apply,
        params=variables["params"],
        collections={"batch_stats": variables["batch_stats"]},
        tx=optax.chain(optimizer, average),
    )
    step = functools.partial(train_step, axis=axis)
    if axis:
        step = jax.pmap(step, axis, devices=devices, donate_argnums=0)
        state = jax_utils.replicate(state, devices)
    else:
        step = jax.jit(step, donate_argnums=0)

    rng, history = np.random.default_rng(seed), {}
    for done in trange(1, steps + 1, desc="Training", mininterval=1):
        rows = rng.integers(len(data["x"]), size=(len(devices), BATCH // len(devices)))
        rows = rows if axis else rows[0]
        state = step(state, data["x"][rows], data["y"][rows])
        if done % max(steps // 80, 1) == 0 or done == steps:
            single = jax_utils.unreplicate(state) if axis else state
            history[done] = list(map(float, accuracies(single, data["x_test"], data["y_test"])))
    return history


def sgd(learning_rate: optax.ScalarOrSchedule = 0.05) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(learning_rate, momentum=0.9))
