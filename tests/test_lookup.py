import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils

from ema_jax import ema, ema_params, has_ema, select, set_ema, switch_ema
from tests.reference import needs, small_params, train

SGD = optax.sgd(0.1)
GOOD = optax.chain(SGD, ema())


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.chain(ema(), SGD), "Put it last"),
        (optax.chain(GOOD, optax.scale(2.0)), "Put it last"),
        (optax.named_chain(("z", ema()), ("a", SGD)), "Put it last"),
        (optax.chain(optax.masked(ema(), True), SGD), "Put it last"),
        (optax.chain(GOOD, optax.masked(SGD, True)), "Put it last"),
        (optax.apply_if_finite(optax.chain(ema(), SGD), 1), "Put it last"),
        (optax.chain(GOOD, optax.apply_if_finite(ema(), 1)), "Put it last"),
        (optax.chain(GOOD, switch_ema(5)), "Put it last"),
        (optax.chain(switch_ema(5), SGD), "Put it last"),
        (optax.chain(optax.MultiSteps(SGD, 2), ema()), "Put it inside"),
        (optax.chain(optax.chain(optax.MultiSteps(SGD, 2)), optax.chain(ema())), "Put it inside"),
        (optax.lookahead(GOOD, 2, 0.5), "inside optax.lookahead"),
        (optax.contrib.schedule_free(GOOD, 0.1), "inside schedule_free"),
    ],
)
def test_a_misplaced_average_is_refused_by_every_lookup(tx, message):
    if type(tx.init(small_params())) is dict:
        needs("optax", "0.2.6")
    params = small_params()
    opt_state = tx.init(params)
    for lookup in (ema_params, has_ema, lambda s: set_ema(s, params, step=0)):
        with pytest.raises(ValueError, match=message + ".*check_order=False"):
            lookup(opt_state)
    assert has_ema(opt_state, check_order=False)


def test_a_tuple_of_states_needs_check_order_off():
    states = GOOD.init(small_params()), SGD.init(small_params())
    chex.assert_trees_all_equal(ema_params(states, check_order=False), small_params())


def test_no_average():
    assert not has_ema(optax.adam(0.1).init(small_params()))
    with pytest.raises(ValueError, match="no average of the weights. Use"):
        ema_params(None)
    with pytest.raises(ValueError, match="optax.ema, which averages the updates"):
        ema_params(optax.chain(SGD, optax.ema(0.9)).init(small_params()))


def test_several_averages():
    tx = optax.named_chain(("sgd", SGD), ("fast", ema(0.0)), ("slow", ema(1.0, dynamic=False)))
    history, opt_state = train(tx, small_params(), 2)
    chex.assert_trees_all_equal(ema_params(opt_state, name="fast"), history[-1])
    chex.assert_trees_all_equal(ema_params(opt_state, name="slow"), small_params())
    assert [has_ema(opt_state, name=name) for name in (None, "slow", "sgd")] == [True, True, False]
    for name in (None, "typo"):
        with pytest.raises(ValueError, match="'fast', 'slow'"):
            ema_params(opt_state, name=name)
    opt_state = set_ema(opt_state, history[0], step=9, name="slow")
    assert (opt_state["fast"].ema_step, opt_state["slow"].ema_step) == (2, 9)
    with pytest.raises(ValueError, match="several averages.*named_chain"):
        ema_params(optax.chain(GOOD, ema()).init(small_params()))


@pytest.mark.parametrize(
    "average", [ema(mask=select("a")), optax.masked(ema(), {"a": True, "b": False})]
)
def test_the_result_is_a_drop_in(average):
    params = optax.tree_utils.tree_cast(small_params(), jnp.bfloat16)
    history, opt_state = train(optax.chain(SGD, average), params, 3)
    result = ema_params(opt_state, history[-1])
    chex.assert_trees_all_equal_shapes_and_dtypes(result, params)
    np.testing.assert_array_equal(result["a"], ema_params(opt_state)["a"].astype(jnp.bfloat16))
    assert result["b"]["c"] is history[-1]["b"]["c"]


def test_read_out_inside_and_outside_pmap():
    history, opt_state = train(GOOD, small_params(), 3)
    params, replicated = jax_utils.replicate((history[-1], opt_state))
    expected = jax_utils.replicate(ema_params(opt_state))
    chex.assert_trees_all_equal(ema_params(replicated, params), expected)
    chex.assert_trees_all_equal(jax.pmap(ema_params)(replicated, params), expected)
    with pytest.raises(ValueError, match="'a' has shape.*pmap"):
        ema_params(replicated, history[-1])
    restarted = set_ema(replicated, params, step=7)
    np.testing.assert_array_equal(restarted[1].ema_step, np.full(jax.device_count(), 7))
    chex.assert_trees_all_equal(jax.pmap(ema_params)(restarted), params)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_set_ema_replaces_a_stale_average(wrap):
    tx = optax.chain(SGD, ema(mask=select("a"), compensated=True, skip_nonfinite=True))
    _, before = train(tx, small_params(), 3)
    new = jax.tree.map(lambda x: x.astype(jnp.bfloat16) + 1, small_params())
    after = wrap(lambda s, p, t: set_ema(s, p, step=t))(before, new, 45)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, before)
    chex.assert_trees_all_equal(ema_params(after, new), new)
    assert not after[1].ema_residual["a"].any()
    assert train(tx, small_params(), 1, after)[1][1].ema_rate == pytest.approx(9 / 55)


def test_set_ema_copies_so_that_both_can_be_donated():
    params = small_params()
    opt_state = set_ema(GOOD.init(params), params, step=0)
    result = jax.jit(lambda *trees: trees, donate_argnums=(0, 1))(params, opt_state)
    chex.assert_trees_all_equal(ema_params(result[1]), small_params())
