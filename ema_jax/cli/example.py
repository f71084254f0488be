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
EVALUATIONS = 80  # About how many times a run is scored.


class CNN(nn.Module):
    axis: str | None = None  # The pmap axis that BatchNorm pools over.

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x[..., None]
        for width in (5, 3, 3):
            x = nn.Conv(24, (width,), strides=2)(x)
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9, axis_name=self.axis)(x)
            x = nn.relu(x)
        return nn.Dense(10)(x.reshape(len(x), -1))


def train_step(state: ema_jax.TrainState, x: Any, y: Any, axis: str | None) -> ema_jax.TrainState:
    def loss(params: Any) -> tuple[jax.Array, Any]:
        variables = {**state.variables, "params": params}
        logits, mutated = state.apply_fn(variables, x, train=True, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), mutated

    grads, mutated = jax.grad(loss, has_aux=True)(state.params)
    if axis:
        grads = jax.lax.pmean(grads, axis)
    return state.apply_gradients(grads=grads, collections=mutated)


@jax.jit
def accuracies(state: ema_jax.TrainState, x: Any, y: Any) -> list[jax.Array]:
    """Of the raw weights and of their average, in percent."""

    def accuracy(variables: Any) -> jax.Array:
        predictions = state.apply_fn(variables, x).argmax(-1)
        return 100 * (predictions == y).mean()

    # Nothing is swapped: to use the average, pass its variables to the model.
    return [accuracy(state.variables), accuracy(state.ema_variables)]


def create_state(model: CNN, example: Any, tx: Any, seed: int) -> ema_jax.TrainState:
    variables = model.init(jax.random.key(seed), example)
    return ema_jax.TrainState.create(
        apply_fn=model.apply,
        params=variables["params"],
        collections={"batch_stats": variables["batch_stats"]},
        tx=tx,
    )


def train(
    data: dict[str, Any], optimizer: Any, average: Any, steps: int, seed: int
) -> dict[int, list[float]]:
    """The raw and the averaged test accuracy, by step. With several devices, it uses pmap."""
    device_count = math.gcd(BATCH, jax.local_device_count())  # It must divide the batch.
    axis = "batch" if device_count > 1 else None
    state = create_state(CNN(axis), data["x"][:1], optax.chain(optimizer, average), seed)

    step = functools.partial(train_step, axis=axis)
    if axis:
        devices = jax.local_devices()[:device_count]
        step = jax.pmap(step, axis, devices=devices, donate_argnums=0)
        state = jax_utils.replicate(state, devices)
        batch_shape = (device_count, BATCH // device_count)
    else:
        step = jax.jit(step, donate_argnums=0)
        batch_shape = (BATCH,)

    rng = np.random.default_rng(seed)
    evaluate_every = max(steps // EVALUATIONS, 1)
    history = {}
    for done in trange(1, steps + 1, desc="Training", mininterval=1):
        rows = rng.integers(len(data["x"]), size=batch_shape)
        state = step(state, data["x"][rows], data["y"][rows])
        if done % evaluate_every == 0 or done == steps:
            one_copy = jax_utils.unreplicate(state) if axis else state
            scores = accuracies(one_copy, data["x_test"], data["y_test"])
            history[done] = [float(score) for score in scores]
    return history


def sgd(learning_rate: optax.ScalarOrSchedule = 0.05) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(learning_rate, momentum=0.9))
