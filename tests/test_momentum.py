import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ema_jax import ema, momentum
from tests.reference import load_trace, small_params, stepper, train


def gradient(params, recorded):
    if isinstance(recorded, list):
        return jnp.array(recorded)
    rows, values = jnp.array(recorded["indices"]), jnp.array(recorded["values"])
    return jax.grad(lambda table: (table[rows] * values).sum())(params)  # An embedding's.


@pytest.mark.parametrize("name", ["dense", "sparse", "decay-learning-rate"])
def test_trace(name):
    trace = load_trace(f"momentum-{name}")
    tx, params = optax.chain(momentum.sgd(**trace["config"]), ema()), jnp.array(trace["initial"])
    chex.clear_trace_counter()
    step, state = jax.jit(chex.assert_max_traces(stepper(tx), 1)), tx.init(params)
    for entry in trace["steps"]:
        if "decay_learning_rate_before" in entry:
            state = momentum.decay_learning_rate(state, entry["decay_learning_rate_before"])
        params, state = step(params, state, gradient(params, entry["gradient"]))
        np.testing.assert_allclose(params, entry["params"], atol=2e-5)
        np.testing.assert_allclose(momentum.velocities(state), entry["velocity"], atol=2e-5)
        assert optax.tree_utils.tree_get(state, "learning_rate") == pytest.approx(
            entry["learning_rate"]
        )


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_pmap=True)
    def test_velocities_across_a_partition(self):
        parts = {"x": momentum.sgd(0.1, 0.9), "y": momentum.sgd(0.2, 0.5)}
        state = optax.multi_transform(parts, {"a": "x", "b": "y"}).init(small_params())

        @self.variant
        def halved(state, velocities, factor):
            state = momentum.set_velocities(state, velocities)
            return momentum.velocities(momentum.decay_learning_rate(state, factor))

        expected = jax.tree.map(lambda x: x / 2, small_params())
        chex.assert_trees_all_equal(halved(state, small_params(), 0.5), expected)


def test_bfloat16_weights_keep_a_float32_learning_rate():
    _, state = train(momentum.sgd(0.1, 0.9), jnp.ones(2, jnp.bfloat16), 2)
    state = momentum.decay_learning_rate(state, 0.999)
    assert state.learning_rate == pytest.approx(0.0999)
    assert momentum.velocities(state).dtype == jnp.bfloat16


STATE = momentum.sgd(0.1, 0.9).init({"w": jnp.ones(2)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: momentum.sgd(0.1, 5), r"`momentum` must be in \[0, 1\]"),
        (lambda: momentum.sgd(0.1, -1), r"`momentum` must be in \[0, 1\]"),
        (lambda: momentum.sgd(-0.1, 0.9), "`learning_rate`"),
        (lambda: momentum.sgd(optax.constant_schedule(0.1), 0.9), "would undo"),
        (lambda: momentum.decay_learning_rate(STATE, float("nan")), "`factor`"),
        (lambda: momentum.decay_learning_rate(optax.sgd(0.1).init(1.0), 0.5), "momentum.sgd"),
        (lambda: momentum.velocities((STATE, STATE)), "several"),
        (lambda: momentum.set_velocities(STATE, {"w": jnp.ones(3)}), "'w'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
