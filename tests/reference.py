"""Independent float64 answers, and the loops that the tests share."""

import json
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType


def needs(package, version):
    """Skips a test under the lowest versions that we install beside."""
    pytest.importorskip(package, version)


def load_trace(name):
    return json.loads((pathlib.Path(__file__).parent / "traces" / f"{name}.json").read_text())


def float64_average(initial, trajectory, decays):
    """The textbook form, after each step."""
    average, history = np.asarray(initial, np.float64), []
    for weights, decay in zip(trajectory, decays, strict=True):
        average = decay * average + (1 - decay) * np.asarray(weights, np.float64)
        history.append(average)
    return np.array(history)


def warm_decays(cap, steps):
    return [min(cap, (1 + t) / (10 + t)) for t in range(steps)]


def stepper(tx):
    def step(params, opt_state, grads):
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    return step


def train(tx, params, steps, opt_state=None):
    """Descends on fixed gradients. Returns the weights after each step, and the last state."""
    opt_state = tx.init(params) if opt_state is None else opt_state
    step, history = jax.jit(stepper(tx)), []
    for _ in range(steps):
        params, opt_state = step(params, opt_state, jax.tree.map(jnp.cos, params))
        history.append(params)
    return history, opt_state


def small_params():
    return {"a": jnp.linspace(-1, 1, 8), "b": {"c": jnp.arange(12.0).reshape(4, 3) / 7}}


def cpu_mesh(shape=(4,), names=("data",), kind=AxisType.Auto):
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape), devices=devices)


def collectives(compiled):
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return re.findall(pattern, compiled.as_text())
