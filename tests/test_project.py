import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ema_jax
from tests.reference import float64_average, small_params, train, warm_decays


def test_the_average_sees_clipped_weights():
    clip = ema_jax.project(lambda params: optax.projections.projection_box(params, -0.01, 0.01))
    first = jnp.array([0.0, 0.005, -0.01])
    history, state = train(optax.chain(optax.adam(0.004), clip, ema_jax.ema()), first, 30)
    expected = np.maximum(np.float64(first) - 0.004 * np.arange(1, 31)[:, None], -0.01)
    np.testing.assert_allclose(history, expected, atol=1e-7)
    average = float64_average(first, expected, warm_decays(0.999, 30))[-1]
    np.testing.assert_allclose(ema_jax.ema_params(state), average, atol=1e-7)


def test_what_it_leaves_alone_keeps_its_bits():
    normalise = ema_jax.project(lambda p: {**p, "a": p["a"] / jnp.linalg.norm(p["a"])})
    params = small_params()
    given = jax.tree.map(lambda x: jnp.cos(x) / 1000, params)
    updates, _ = normalise.update(given, (), params)
    chex.assert_trees_all_equal(updates["b"], given["b"])
    assert jnp.linalg.norm(params["a"] + updates["a"]) == pytest.approx(1)


def test_frozen_and_integer_leaves_pass():
    params = {"w": jnp.ones(2, jnp.bfloat16), "frozen": jnp.ones(2), "n": jnp.int32(3)}
    tx = ema_jax.project(lambda p: jax.tree.map(lambda x: x * 0, p))
    updates, _ = tx.update({"w": params["w"], "frozen": None, "n": jnp.int32(1)}, (), params)
    chex.assert_trees_all_equal(updates, {"w": -params["w"], "frozen": None, "n": 1})


def test_bad_input():
    w = {"w": jnp.ones(2)}
    with pytest.raises(ValueError, match="'w' has shape"):
        ema_jax.project(lambda p: {"w": p["w"].sum()}).update(w, (), w)
    with pytest.raises(ValueError, match="needs the weights"):
        ema_jax.project(abs).update(w, ())
    with pytest.raises(ValueError, match="Put it last"):
        ema_jax.ema_params(optax.chain(ema_jax.ema(), ema_jax.project(abs)).init(w))
