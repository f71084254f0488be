"""Trains a small flow-matching model on two spirals, and chooses its average after training.

    python examples/flow_matching.py FOLDER

It prints how far the samples of the raw weights, and of each average, lie from the data.
"""

import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import ema_jax
from ema_jax import posthoc

STEPS = 6000
SAVE_EVERY = 200
BATCH = 256
SAMPLES = 32_768
EULER_STEPS = 24

MLP = nn.Sequential([*(f for _ in range(3) for f in (nn.Dense(128), nn.silu)), nn.Dense(2)])


def spirals(key: jax.Array, count: int) -> jax.Array:
    turn_key, side_key, noise_key = jax.random.split(key, 3)
    angle = 3 * jnp.pi * jnp.sqrt(jax.random.uniform(turn_key, (count, 1)))
    points = angle / 4.5 * jnp.hstack([jnp.cos(angle), jnp.sin(angle)])
    side = jax.random.rademacher(side_key, (count, 1))
    return side * points + 0.04 * jax.random.normal(noise_key, (count, 2))


def velocity(params: Any, x: jax.Array, t: jax.Array) -> Any:
    waves = jnp.hstack([x, 2 * x, 4 * x, 3 * t, 6 * t])
    return MLP.apply(params, jnp.hstack([x, t, jnp.sin(waves), jnp.cos(waves)]))


def loss(params: Any, key: jax.Array) -> jax.Array:
    """On the straight path from noise to a data point, predict that path's velocity."""
    data_key, noise_key, time_key = jax.random.split(key, 3)
    data, noise = spirals(data_key, BATCH), jax.random.normal(noise_key, (BATCH, 2))
    t = jax.random.uniform(time_key, (BATCH, 1))
    return ((velocity(params, (1 - t) * noise + t * data, t) - (data - noise)) ** 2).mean()


def train(
    tx: optax.GradientTransformation, seed: int, save: Callable[[Any], Any] = lambda _: None
) -> tuple[Any, Any]:
    """The last weights, and the optimizer's state, which holds the averages."""

    def step(carry: Any, key: jax.Array) -> tuple[Any, None]:
        params, opt_state = carry
        updates, opt_state = tx.update(jax.grad(loss)(params, key), opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), None

    init_key, data_key = jax.random.split(jax.random.key(seed))
    params = MLP.init(init_key, jnp.zeros((1, 19)))  # As wide as `velocity` makes its input.
    opt_state = tx.init(params)
    for keys in jax.random.split(data_key, (STEPS // SAVE_EVERY, SAVE_EVERY)):
        (params, opt_state), _ = jax.lax.scan(step, (params, opt_state), keys)
        save(opt_state)
    return params, opt_state


@jax.jit
def sample(params: Any, key: jax.Array) -> jax.Array:
    def euler(x: jax.Array, t: jax.Array) -> tuple[jax.Array, None]:
        return x + velocity(params, x, jnp.full((SAMPLES, 1), t)) / EULER_STEPS, None

    times = (jnp.arange(EULER_STEPS) + 0.5) / EULER_STEPS
    return jax.lax.scan(euler, jax.random.normal(key, (SAMPLES, 2)), times)[0]


def distance(points: Any, others: Any) -> float:
    """The sliced Wasserstein distance between two samples, times 1,000."""
    angles = np.linspace(0, np.pi, 64, endpoint=False)
    directions = np.stack([np.cos(angles), np.sin(angles)])
    first, second = (np.sort(np.asarray(x) @ directions, axis=0) for x in (points, others))
    return 1000 * float(np.sqrt(np.mean((first - second) ** 2)))


def score(params: Any, seed: int = 0) -> float:
    noise_key, data_key = jax.random.split(jax.random.key(1000 + seed))
    return distance(sample(params, noise_key), spirals(data_key, SAMPLES))


def main(folder: str) -> None:
    with posthoc.Tracker(folder) as tracker:
        tx = optax.chain(optax.adam(3e-3), ema_jax.ema(0.999), tracker.transform)
        params, opt_state = train(tx, seed=0, save=tracker.save)
    best = posthoc.sweep(folder, "auto", score, like=params).best
    models = {
        "raw weights": params,
        "ema(0.999)": ema_jax.ema_params(opt_state, params),
        str(best): posthoc.rebuild(folder, best, like=params).params,
    }
    for name, weights in models.items():  # With other samples than those that chose.
        print(f"{name}: {score(weights, seed=1):.1f}")


if __name__ == "__main__":
    main(sys.argv[1])
