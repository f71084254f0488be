import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

from ema_jax import ema, keep_best, momentum
from tests.models import X, make_state, train_step
from tests.reference import load_trace, stepper


@pytest.mark.slow
@pytest.mark.parametrize(
    ("restore", "mode", "sign"), [("before_best", "min", 1), ("best", "max", -1)]
)
def test_the_recorded_cases(restore, mode, sign):
    for case in load_trace("restore_best-cases")["cases"]:
        baseline = sign * float(case["baseline"])
        best = keep_best(case["patience"], baseline=baseline, mode=mode, restore=restore)
        state = best.init(-1)
        for epoch, loss in enumerate(case["val_loss"]):
            state = best.update(state, epoch, sign * float(loss))
            if state.should_stop:
                break
        kept = case["restored_weights_epoch" if restore == "before_best" else "best_epoch"]
        assert (epoch, state.should_stop) == (case["last_epoch"], case["stopped_early"]), case
        assert (state.best_epoch, best.restore(state)) == (case["best_epoch"], kept), case
        assert sign * state.best_value == pytest.approx(float(case["best"])), case


@pytest.mark.parametrize(("restore", "copies"), [("best", 1), ("before_best", 2)])
def test_any_tree_under_donation_and_through_a_checkpoint(restore, copies):
    def tree(n):
        return {"w": jnp.full(100, n, jnp.bfloat16), "key": jax.random.PRNGKey(n), "none": None}

    best, spend = keep_best(3, restore=restore), jax.jit(lambda t: t, donate_argnums=0)
    live = tree(0)
    state = best.init(live)
    assert sum(leaf.size == 100 for leaf in jax.tree.leaves(state)) == copies
    for epoch, loss in enumerate([3.0, 1.0, 2.0], 1):
        jax.tree.map(lambda x: x.delete(), live)
        live = tree(epoch)
        state = best.update(spend(state), live, loss)
    state = serialization.from_bytes(best.init(tree(0)), serialization.to_bytes(state))
    chex.assert_trees_all_equal(best.restore(state), tree(3 - copies))


def test_typed_keys_in_a_scan():
    best, keys = keep_best(5), jax.random.split(jax.random.key(0), 3)
    state, _ = jax.lax.scan(
        lambda s, x: (best.update(s, *x), None), best.init(keys[0]), (keys, jnp.array([2, 1, 3]))
    )
    assert best.restore(state) == keys[1]


def test_weights_and_velocities_go_back_and_the_learning_rate_stays():
    tx, params, best = momentum.sgd(0.1, 0.9), jnp.ones(2), keep_best(1)
    opt_state = tx.init(params)
    state = best.init((params, momentum.velocities(opt_state)))
    for loss in (1.0, 2.0):
        params, opt_state = stepper(tx)(params, opt_state, jnp.ones(2))
        state = best.update(state, (params, momentum.velocities(opt_state)), loss)
        opt_state = momentum.decay_learning_rate(opt_state, 0.5)
    params, velocities = best.restore(state)
    opt_state = momentum.set_velocities(opt_state, velocities)
    np.testing.assert_allclose([params, momentum.velocities(opt_state)], [[0.9] * 2, [-0.1] * 2])
    assert opt_state.learning_rate == pytest.approx(0.025)


@pytest.mark.slow
def test_momentum_an_average_learning_rate_decay_and_early_stopping():
    """The validation targets are half the training ones, so training passes through the best."""
    state = make_state(optax.chain(momentum.sgd(0.02, 0.5), ema(0.9)))
    best, losses = keep_best(patience=3), []
    kept = best.init(state)
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(train_step, 1), donate_argnums=0)
    validate = jax.jit(lambda s: ((s.apply_fn(s.ema_variables, X) - X / 2) ** 2).mean())
    while not kept.should_stop and len(losses) < 100:
        for _ in range(5):
            state = step(state)
        losses.append(float(validate(state)))
        kept = best.update(kept, state, losses[-1])
        state = state.replace(opt_state=momentum.decay_learning_rate(state.opt_state, 0.99))
    assert 0 < kept.best_epoch == np.argmin(losses) == len(losses) - 4
    restored = best.restore(kept)
    assert validate(restored) == min(losses) < losses[0] / 2
    assert step(restored).step == 5 * (kept.best_epoch + 1) + 1


BEST = keep_best(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: keep_best(-1), "`patience`"),
        (lambda: keep_best(1, mode="auto"), "'min' or 'max'"),
        (lambda: keep_best(1, restore="last"), "'before_best'"),
        (lambda: keep_best(1, baseline=float("nan")), "NaN"),
        (lambda: BEST.update(BEST.init(0), 0, jnp.ones(4)), "scalar"),
        (lambda: BEST.update(BEST.init({"w": jnp.ones(2)}), {"w": jnp.ones(3)}, 0), "'w'"),
        (lambda: BEST.update(BEST.init({"w": 0}), {"w": 0.5}, 0), "'w' was int32"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_leaf_that_is_no_array_is_named():
    with pytest.raises(TypeError, match="'act'.*eqx.filter"):
        keep_best(1).init({"w": 1.0, "act": jax.nn.relu})
