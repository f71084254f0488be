"""Restarting an average, whole or in part."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ema_jax
from tests.models import make_state, trained
from tests.reference import float64_average, train

RANDOM = {"w": jnp.array([0.3, -0.2, 0.1])}
LOADED = {"w": jnp.array([1.0, 2.0, 3.0])}
GRADS = {"w": jnp.ones(3)}
OPTIMIZERS = [nnx.Optimizer, ema_jax.nnx.Optimizer]


def chain(**options):
    return optax.chain(optax.adam(0.1), ema_jax.ema(0.9, dynamic=False, **options))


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


def test_set_ema_averages_from_the_loaded_weights():
    tx = chain()
    opt_state = ema_jax.set_ema(tx.init(RANDOM), LOADED, step=0)
    chex.assert_trees_all_equal(ema_jax.ema_params(opt_state, LOADED), LOADED)
    history, opt_state = train(tx, LOADED, 5, opt_state)
    expected = float64_average(LOADED["w"], [each["w"] for each in history], [0.9] * 5)[-1]
    np.testing.assert_allclose(ema_jax.ema_params(opt_state, history[-1])["w"], expected, rtol=1e-6)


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
    assert ema_jax.metrics(optimizer.opt_state, params, name="slow")["ema/step"] == 0
    assert not optimizer.ema_collections["layers"][1]["mean"][...].any()  # They follow 'slow'.


def test_restart_refuses_swapped_arguments():
    model, optimizer = loaded_model(nnx.Optimizer, chain())
    with pytest.raises(TypeError, match="must be an nnx.Optimizer, but is a Sequential"):
        ema_jax.nnx.restart(optimizer, model, step=0)


@pytest.mark.parametrize("options", [{}, {"compensated": True}, {"offload": True}], ids=str)
@pytest.mark.parametrize("classes", [3, 5])
def test_a_mask_restarts_a_new_head_and_the_count_goes_on(options, classes):
    tx = chain(**options)
    history, old = train(tx, {"body": RANDOM["w"], "head": RANDOM["w"]}, 4)
    params = {"body": history[-1]["body"], "head": jnp.full(classes, 9.0)}
    state = ema_jax.set_ema(old, params, mask=ema_jax.select("head"))[1]
    assert state.ema_step == 4
    expected = {"body": old[1].ema_params["body"], "head": params["head"]}
    chex.assert_trees_all_equal(*jax.device_get((state.ema_params, expected)))
    state = ema_jax.ema(0.9, dynamic=False, **options).update(params, state, params)[1]
    np.testing.assert_allclose(state.ema_params["head"], 9.9)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_before_the_first_update_a_mask_restarts_every_leaf(wrap):
    state, params = chain().init({"body": 0.0, "head": 0.0}), {"body": 1.0, "head": 2.0}
    restart = wrap(lambda state: ema_jax.set_ema(state, params, mask=ema_jax.select("head")))
    assert ema_jax.ema_params(restart(state)) == params
    with pytest.raises(TypeError, match="needs `step`"):
        ema_jax.set_ema(state, params)


@pytest.mark.parametrize("layer", ["BatchNorm_0", "Dense_1"])
def test_a_masked_layer_restarts_with_its_statistics(layer):
    old = trained(make_state(), 3)
    state = old.set_ema(old.variables, mask=ema_jax.select(layer))
    for collection, layers in state.ema_variables.items():
        for name, values in layers.items():
            source = old.variables if name == layer else old.ema_variables
            chex.assert_trees_all_equal(values, source[collection][name])
