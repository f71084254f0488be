"""A fine-tune that builds its optimizer on random weights, and loads the real ones afterwards.

Warnings are errors here, so a test that expects none also shows that there is none.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ema_jax
from tests.reference import float64_average, train

RANDOM = {"w": jnp.array([0.3, -0.2, 0.1])}
LOADED = {"w": jnp.array([1.0, 2.0, 3.0])}
GRADS = {"w": jnp.ones(3)}
OPTIMIZERS = [nnx.Optimizer, ema_jax.nnx.Optimizer]


def chain(**options):
    return optax.chain(optax.adam(0.1), ema_jax.ema(0.9, dynamic=False, **options))


def loaded_state(tx, **options):
    state = ema_jax.TrainState.create(apply_fn=None, params=RANDOM, tx=tx, **options)
    return state.replace(params=LOADED)


def new_model(seed):
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
    model.layers[1].mean[...] += seed
    return model


def loaded_model(kind, tx, **options):
    model = new_model(0)
    optimizer = kind(model, tx, wrt=nnx.Param, **options)
    nnx.update(model, nnx.state(new_model(1)))
    return model, optimizer


def kernel(model):
    return np.array(model.layers[0].kernel[...])


@pytest.mark.parametrize("options", [{}, {"dtype": jnp.bfloat16}])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_rounded_weights_are_not_other_weights(options, dtype):
    params = {"w": RANDOM["w"].astype(dtype)}
    averaged = ema_jax.ema_params(chain(**options).init(RANDOM), params)
    np.testing.assert_allclose(np.float32(averaged["w"]), RANDOM["w"], rtol=0.01)


def test_set_ema_averages_from_the_loaded_weights():
    tx = chain()
    opt_state = ema_jax.set_ema(tx.init(RANDOM), LOADED, step=0)
    chex.assert_trees_all_equal(ema_jax.ema_params(opt_state, LOADED), LOADED)
    history, opt_state = train(tx, LOADED, 5, opt_state)
    expected = float64_average(LOADED["w"], [each["w"] for each in history], [0.9] * 5)[-1]
    np.testing.assert_allclose(ema_jax.ema_params(opt_state, history[-1])["w"], expected, rtol=1e-6)


@pytest.mark.parametrize("mini_steps", [1, 3])
def test_start_step_averages_from_the_first_step(mini_steps):
    tx = chain(start_step=1)
    if mini_steps > 1:
        tx = optax.MultiSteps(tx, mini_steps).gradient_transformation()
    state, history = loaded_state(tx), []
    for _ in range(5):
        for _ in range(mini_steps):
            state = state.apply_gradients(grads=GRADS)
        history.append(state.params["w"])
    expected = float64_average(history[0], history[1:], [0.9] * 4)[-1]
    np.testing.assert_allclose(state.ema_params["w"], expected, rtol=1e-6)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_restart_averages_from_the_loaded_model(kind):
    model, optimizer = loaded_model(kind, chain())
    ema_jax.nnx.restart(model, optimizer, step=0)
    averaged = ema_jax.nnx.ema_model(model, optimizer)
    chex.assert_trees_all_equal(nnx.state(averaged), nnx.state(new_model(1)))

    history = [kernel(model)]
    for _ in range(5):
        optimizer.update(model, jax.tree.map(jnp.cos, nnx.state(model, nnx.Param)))
        history.append(kernel(model))
    expected = float64_average(history[0], history[1:], [0.9] * 5)[-1]
    np.testing.assert_allclose(kernel(ema_jax.nnx.ema_model(model, optimizer)), expected, atol=1e-6)


def test_restart_takes_one_average_of_several():
    tx = optax.named_chain(
        ("adam", optax.adam(0.1)), ("fast", ema_jax.ema(0.5)), ("slow", ema_jax.ema(0.9))
    )
    model, optimizer = loaded_model(ema_jax.nnx.Optimizer, tx, ema_name="slow")
    ema_jax.nnx.restart(model, optimizer, step=7, name="fast")
    params = nnx.state(model, nnx.Param)
    scalars = ema_jax.metrics(optimizer.opt_state, params, name="fast")
    assert (scalars["ema/step"], scalars["ema/distance"]) == (7, 0)
    slow = ema_jax.nnx.ema_model(model, optimizer)
    chex.assert_trees_all_equal(nnx.state(slow), nnx.state(new_model(0)))  # Its statistics too.


def test_restart_refuses_swapped_arguments():
    model, optimizer = loaded_model(nnx.Optimizer, chain())
    with pytest.raises(TypeError, match="must be an nnx.Optimizer, but is a Sequential"):
        ema_jax.nnx.restart(optimizer, model, step=0)
