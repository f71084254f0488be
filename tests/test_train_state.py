import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils
from flax.training import train_state

from ema_jax import TrainState, ema, migrate, select
from tests.models import X, make_state, train_step, trained
from tests.reference import float64_average, warm_decays

WARM = warm_decays(0.999, 6)


def sgd_ema(**options):
    return optax.chain(optax.sgd(0.1), ema(**options))


@pytest.mark.parametrize(
    ("tx", "decays"),
    [
        (sgd_ema(), WARM),
        (sgd_ema(decay=0.9, dynamic=False, every=2), [1, 0.81] * 3),
        (optax.MultiSteps(sgd_ema(), 2), [1, WARM[0], 1, WARM[1], 1, WARM[2]]),
    ],
)
def test_weights_and_statistics_share_a_rate(tx, decays):
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(train_step, 1), donate_argnums=0)
    state, history = make_state(tx), []
    for _ in range(6):
        history.append(jax.tree.map(np.array, state.variables))
        state = step(state)
    expected = jax.tree.map(
        lambda w, *ws: float64_average(w, ws, decays)[-1], *history, state.variables
    )
    chex.assert_trees_all_close(state.ema_variables, expected, atol=1e-6)
    chex.assert_trees_all_equal(state.ema_params, state.ema_variables["params"])


def test_under_pmap():
    expected, state = trained(make_state(), 3), jax_utils.replicate(make_state())
    step = jax.pmap(train_step)
    for _ in range(3):
        state = step(state)
    chex.assert_trees_all_close(
        jax_utils.unreplicate(state.ema_variables), expected.ema_variables, atol=1e-5
    )
    # Swapping is choosing a tree, so it loses no bit.
    chex.assert_trees_all_equal(jax.pmap(lambda s: s.ema_variables)(state), state.ema_variables)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.sgd(0.1)])
def test_from_state_names_replication_and_its_remedy_works(optimizer):
    old = train_state.TrainState.create(apply_fn=None, params={"w": jnp.ones(3)}, tx=optimizer)
    step = jax.pmap(lambda state: state.apply_gradients(grads=state.params))
    old = step(jax_utils.replicate(old))
    tx = optax.chain(optimizer, ema(0.5, dynamic=False))
    with pytest.raises(ValueError, match=r"replicated.*shape \(4,\).*jax_utils.unreplicate"):
        TrainState.from_state(old, tx, step=0)

    new = step(jax_utils.replicate(TrainState.from_state(jax_utils.unreplicate(old), tx, step=0)))
    chex.assert_trees_all_equal(new.params, step(old).params)
    np.testing.assert_allclose(new.ema_params["w"], (old.params["w"] + new.params["w"]) / 2)


def test_migrate_names_replication():
    adam, params = optax.adam(0.1), {"w": jnp.ones(3)}
    opt_state, params = jax_utils.replicate((adam.init(params), params))
    with pytest.raises(ValueError, match=r"replicated.*int32\[4\].*jax_utils.unreplicate"):
        migrate(opt_state, optax.chain(adam, ema()), params, step=0)


@pytest.mark.parametrize("tx", [sgd_ema(skip_nonfinite=True), optax.apply_if_finite(sgd_ema(), 5)])
def test_the_average_survives_divergence(tx):
    state = trained(make_state(tx), 2)
    diverged = jax.jit(train_step)(state, X * jnp.nan)
    assert jnp.isnan(diverged.collections["batch_stats"]["BatchNorm_0"]["mean"]).all()
    chex.assert_trees_all_equal(diverged.ema_variables, state.ema_variables)


def test_skip_nonfinite_guards_statistics_that_overflow_first():
    state = make_state(sgd_ema(skip_nonfinite=True))
    overflowed = jax.tree.map(lambda x: x + jnp.inf, state.collections)
    after = state.apply_gradients(grads=state.params, collections=overflowed)
    chex.assert_trees_all_equal(after.ema_collections, state.ema_collections)


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ((), [1, 1, 1]),
        (("batch_stats",), [0.5, 0.5, 1]),
        (("batch_stats", "moving_vars"), [0.5, 0.5, 0.5]),
        (select("*/task_a/*"), [0.5, 1, 0.5]),
    ],
)
def test_choosing_collections(chosen, expected):
    def collections(value):
        leaf = {"m": jnp.float32(value)}
        return {"batch_stats": {"task_a": leaf, "task_b": leaf}, "moving_vars": {"task_a": leaf}}

    state = make_state(
        sgd_ema(decay=0.5, dynamic=False), collections=collections(0), ema_collections=chosen
    )
    variables = state.apply_gradients(grads=state.params, collections=collections(1)).ema_variables
    del variables["params"]
    assert jax.tree.leaves(variables) == expected


def test_set_ema():
    source, state = trained(make_state(), 2), make_state()
    resumed = state.set_ema(source.ema_variables, step=45)
    chex.assert_trees_all_equal(resumed.ema_variables, source.ema_variables)
    chex.assert_trees_all_equal(resumed.variables, state.variables)
    assert resumed.opt_state[1].ema_step == 45


def test_a_subclass_with_a_required_field_and_a_named_average():
    class State(TrainState):
        key: jax.Array

    tx = optax.named_chain(("sgd", optax.sgd(0.1)), ("copy", ema(0.0)), ("slow", ema()))
    state = trained(make_state(tx, State, key=jax.random.key(0), ema_name="copy"), 2)
    assert isinstance(state, State)
    chex.assert_trees_all_equal(state.ema_variables, state.variables)


def test_a_bfloat16_model_stays_bfloat16():
    model, x = nn.Dense(2, param_dtype=jnp.bfloat16), X.astype(jnp.bfloat16)
    params = model.init(jax.random.key(0), x)["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=sgd_ema())
    assert state.apply_fn(state.ema_variables, x).dtype == jnp.bfloat16


def test_fp8_scales_are_read_live():
    model = nn.Dense(16, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    state = TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=sgd_ema()
    )
    new = state.apply_gradients(grads=jax.grad(lambda v: model.apply(v, X).sum())(state.params))
    scales = "_overwrite_with_gradient"
    chex.assert_trees_all_equal(new.ema_params[scales], new.params[scales])
    expected = optax.incremental_update(new.params["params"], state.params["params"], 0.9)
    chex.assert_trees_all_close(new.ema_variables["params"], expected, atol=1e-6)
    chex.assert_trees_all_equal(new.set_ema(new.variables, step=0).ema_variables, new.variables)


def test_a_teacher_passes_no_gradient():
    state = make_state(sgd_ema(mask=select("Dense_0")))  # The masked leaves are the student's own.

    def teacher(params):
        return state.apply_fn(state.replace(params=params).ema_variables, X).sum()

    assert not any(x.any() for x in jax.tree.leaves(jax.jit(jax.grad(teacher))(state.params)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_state(optax.sgd(0.1)), "no average"),
        (lambda: make_state(optax.chain(ema(), optax.sgd(0.1))), "misplaced"),
        (lambda: make_state(ema_collections=("batch_stat",)), "'batch_stat'"),
        (lambda: make_state(ema_collections=select("task/*")), "matches no leaf"),
        (lambda: make_state(collections={"params": {}}), "as `params` alone"),
        (lambda: make_state().apply_gradients(grads={}, collections={"cache": {}}), "'cache'"),
        (lambda: make_state().set_ema(make_state().params, step=0), "state.variables"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_statistics_in_a_subclass_field_are_never_dropped():
    class State(TrainState):
        batch_stats: dict

    state = make_state(cls=State, collections={}, batch_stats={"mean": jnp.ones(1)})
    chex.assert_trees_all_equal(state.ema_params, state.params)
    with pytest.raises(ValueError, match="field of its own.*collections="):
        _ = state.ema_variables


def test_ema_params_is_no_field():
    state = make_state()
    halves = jax.tree.map(lambda x: x / 2, state.params)
    for call in (make_state, state.replace):
        with pytest.raises(TypeError, match="no field.*state.set_ema"):
            call(ema_params=halves)
    state = state.set_ema({**state.variables, "params": halves}, step=state.step)
    chex.assert_trees_all_equal(state.ema_params, halves)
