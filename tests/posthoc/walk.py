"""A random walk that stands for a run, and its true averages."""

import numpy as np

from ema_jax.schedules import step_weights

STEPS = 160


WALK = np.random.default_rng(0).normal(size=(STEPS, 500)).astype(np.float32)


PATH = np.vstack([np.zeros(500), WALK.cumsum(0, np.float64)])


def miss(rebuilt, target, step=STEPS):
    true = step_weights(target, step) @ PATH[: step + 1]
    return np.linalg.norm(rebuilt["w"] - true) / np.linalg.norm(true - PATH[step])
