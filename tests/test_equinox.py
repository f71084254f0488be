import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import ema_jax
from tests.reference import float64_average, train, warm_decays


@pytest.mark.parametrize("trained", [eqx.is_array, eqx.is_inexact_array])
def test_a_bfloat16_convolution(trained):
    conv = eqx.nn.Conv1d(2, 2, 3, dtype=jnp.bfloat16, key=jax.random.key(0))
    model = eqx.nn.Sequential([conv, eqx.nn.Lambda(jax.nn.tanh)])
    x, tx = jnp.ones((2, 8), jnp.bfloat16), optax.chain(optax.adam(0.1), ema_jax.ema())

    @eqx.filter_jit
    def step(model, opt_state):
        grads = eqx.filter_grad(lambda m: m(x).sum())(model)
        updates, opt_state = tx.update(grads, opt_state, eqx.filter(model, trained))
        return eqx.apply_updates(model, updates), opt_state

    opt_state, history = tx.init(eqx.filter(model, trained)), []
    for _ in range(3):
        model, opt_state = step(model, opt_state)
        history.append(model[0].weight)
    expected = float64_average(conv.weight, history, warm_decays(0.999, 3))[-1]
    chex.assert_trees_all_close(ema_jax.ema_params(opt_state)[0].weight, expected, atol=1e-6)
    averaged = ema_jax.ema_params(opt_state, model)  # The whole model, functions and all.
    assert averaged(x).dtype == jnp.bfloat16
    chex.assert_trees_all_equal(averaged[0].weight, expected.astype(jnp.bfloat16))


def test_an_unfiltered_model_names_the_fix():
    with pytest.raises(TypeError, match="'activation'.*eqx.filter"):
        ema_jax.ema_init(eqx.nn.MLP(1, 1, 1, 1, key=jax.random.key(0)))


def test_haiku_style_dicts():
    params = {"mlp/~/linear_0": {"w": jnp.zeros(2)}, "mlp/~/linear_1": {"w": jnp.zeros(2)}}
    tx = optax.chain(optax.sgd(1.0), ema_jax.ema(mask=ema_jax.select("mlp/~/linear_0")))
    (params,), opt_state = train(tx, params, 1)
    average = ema_jax.ema_params(opt_state, params)
    assert [layer["w"][0] for layer in average.values()] == pytest.approx([-0.9, -1])
