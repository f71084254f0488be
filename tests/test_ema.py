import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils, serialization
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import ema_jax
from ema_jax import ema, ema_params, schedules
from tests.reference import cpu_mesh, float64_average, small_params, stepper, train, warm_decays

STEPS = 8
WARM = warm_decays(0.999, STEPS)
# One contract: every variant, beside its decays and its tolerance, under every JAX transform.
VARIANTS = {
    "default": ({}, WARM, 1e-6),
    "flat": (dict(decay=0.8, dynamic=False), [0.8] * STEPS, 1e-6),
    "swa": (
        dict(decay=schedules.uniform(), start_step=2, every=2),
        [0, 0, 1, 0, 1, 1 / 2, 1, 2 / 3],
        1e-6,
    ),
    "function": (dict(decay=optax.linear_schedule(0.0, 0.8, 8)), np.arange(8) / 10, 1e-6),
    "guarded": (dict(compensated=True, skip_nonfinite=True), WARM, 1e-6),
    "bfloat16": (dict(dtype=jnp.bfloat16), WARM, 2e-2),
}


def loop(step, *carry):
    for _ in range(STEPS):
        carry = step(*carry)
    return carry


def under_jit(tx, step, params):
    chex.clear_trace_counter()
    return loop(
        jax.jit(chex.assert_max_traces(step, 1), donate_argnums=(0, 1)), params, tx.init(params)
    )


def eagerly(tx, step, params):
    return loop(step, params, tx.init(params))


def under_scan(tx, step, params):
    return jax.lax.scan(lambda c, _: (step(*c), None), (params, tx.init(params)), length=STEPS)[0]


def under_pmap(tx, step, params):
    return jax_utils.unreplicate(
        loop(jax.pmap(step), *jax_utils.replicate((params, tx.init(params))))
    )


def under_vmap(tx, step, params):
    models = jax.tree.map(lambda x: jnp.stack([x * 0, x]), params)
    return jax.tree.map(
        lambda x: x[1], loop(jax.jit(jax.vmap(step)), models, jax.vmap(tx.init)(models))
    )


def under_shard_map(tx, step, params):
    mesh, opt_state = cpu_mesh(), tx.init(params)
    # Each shard would judge its own finiteness, so the guarded variant runs replicated.
    split = P() if opt_state[1].ema_skipped is not None else P("data")
    specs = jax.tree.map(lambda x: split if x.ndim else P(), (params, opt_state))
    carry = jax.tree.map(
        lambda x, s: jax.device_put(x, NamedSharding(mesh, s)), (params, opt_state), specs
    )
    return loop(jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs)), *carry)


@pytest.mark.parametrize(
    "run", [under_jit, eagerly, under_scan, under_pmap, under_vmap, under_shard_map]
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_contract(variant, run):
    options, decays, tolerance = VARIANTS[variant]
    tx = optax.chain(optax.sgd(0.1), ema(**options))
    _, opt_state = run(tx, lambda p, s: stepper(tx)(p, s, p), small_params())
    factor = float64_average(1, 0.9 ** np.arange(1, STEPS + 1), decays)[-1]
    expected = jax.tree.map(lambda x: np.asarray(x) * factor, small_params())
    average = jax.tree.map(lambda x: np.asarray(x, np.float32), ema_params(opt_state))
    chex.assert_trees_all_close(average, expected, atol=tolerance)
    assert opt_state[1].ema_step == STEPS
    assert opt_state[1].ema_rate == pytest.approx(1 - decays[-1], rel=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_resumed_run_is_bit_identical(variant):
    def make():
        return optax.chain(optax.adam(0.1), ema(**VARIANTS[variant][0]))

    history, whole = train(make(), small_params(), 8)
    saved = serialization.to_bytes(train(make(), small_params(), 5)[1])
    abstract = jax.eval_shape(make().init, small_params())
    _, resumed = train(make(), history[4], 3, serialization.from_bytes(abstract, saved))
    chex.assert_trees_all_equal(resumed, whole)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("options", [{}, {"every": 3}, {"skip_nonfinite": True}], ids=str)
@pytest.mark.parametrize(
    "optimizer", [optax.sgd(0.013, 0.9), optax.adamw(0.013)], ids=["sgd", "adamw"]
)
def test_training_is_bit_identical(optimizer, options, dtype):
    params = jax.random.normal(jax.random.key(0), (2000,), dtype)
    with_ema, _ = train(optax.chain(optimizer, ema(**options)), params, 10)
    chex.assert_trees_all_equal(with_ema, train(optimizer, params, 10)[0])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_it_averages_the_rounded_weights_that_the_model_holds(dtype):
    params = jax.random.normal(jax.random.key(0), (2000,), dtype)
    history, opt_state = train(optax.chain(optax.sgd(1e-3), ema(0.0)), params, 3)
    np.testing.assert_array_equal(ema_params(opt_state), history[-1].astype(jnp.float32))


def test_leaves_with_no_usable_update_keep_their_value():
    params = {"frozen": jnp.ones(2), "n": jnp.int32(3), "key": jax.random.key(1), "f": None}
    updates = {"frozen": None, "n": np.zeros((), jax.dtypes.float0), "key": None, "f": None}
    passed, state = ema().update(updates, ema().init(params), params, loss=1.0)
    assert passed is updates
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a == b).all(), state.ema_params, params)))


def test_optax_tree_tools():
    tx = optax.chain(optax.adam(0.1), ema(mask=ema_jax.select("a"), compensated=True))
    opt_state = tx.init(small_params())
    assert optax.tree_utils.tree_get(opt_state, "count") == 0
    assert opt_state[1]._fields == (
        "ema_step",
        "ema_rate",
        "ema_params",
        "ema_residual",
        "ema_skipped",
    )
    mapped = optax.tree_utils.tree_map_params(tx, lambda x: x + 1, opt_state)
    chex.assert_trees_all_equal(ema_params(mapped)["a"], small_params()["a"] + 1)
    assert mapped[1].ema_step == 0


def sgd_ema(**options):
    return optax.chain(optax.sgd(0.1), ema(**options))


LABELS = {"a": "x", "b": "y"}
INJECTED = optax.inject_hyperparams(ema, static_args=("every", "start_step"))


@pytest.mark.parametrize(
    "tx",
    [
        optax.apply_if_finite(sgd_ema(), 3),
        optax.chain(optax.clip(1.0), optax.chain(sgd_ema())),
        optax.named_chain(("z", optax.sgd(0.1)), ("a", ema())),
        optax.multi_transform({"x": sgd_ema(), "y": sgd_ema()}, LABELS),
        optax.chain(optax.sgd(0.1), optax.multi_transform({"x": ema(), "y": ema()}, LABELS)),
        optax.chain(
            optax.sgd(0.1),
            optax.masked(ema(), {"a": True, "b": False}),
            optax.masked(ema(), {"a": False, "b": True}),
        ),
        optax.chain(optax.sgd(0.1), INJECTED(0.999)),
        optax.chain(optax.sgd(0.1), INJECTED(schedules.dynamic(), dynamic=False)),
    ],
)
def test_inside_optax_wrappers(tx):
    history, opt_state = train(tx, small_params(), STEPS)
    expected = jax.tree.map(
        lambda w, *ws: float64_average(w, ws, WARM)[-1], small_params(), *history
    )
    chex.assert_trees_all_close(ema_params(opt_state), expected, atol=1e-6)


def test_multi_steps_counts_real_steps():
    history, opt_state = train(optax.MultiSteps(sgd_ema(), 4), jnp.ones(2), 8)
    expected = float64_average(np.ones(2), history[3::4], WARM[:2])[-1]
    np.testing.assert_allclose(ema_params(opt_state), expected, atol=1e-6)


def test_after_lookahead_the_weights_are_a_pair():
    tx = optax.chain(optax.lookahead(optax.sgd(0.1), 1, 0.5), ema(0.5, dynamic=False))
    params = optax.LookaheadParams.init_synced(jnp.zeros(1))
    params, opt_state = stepper(tx)(params, tx.init(params), jnp.ones(1))
    np.testing.assert_allclose(ema_params(opt_state, params).slow, -0.025)


@pytest.mark.parametrize("every", [1, 2])
def test_skip_nonfinite_leaves_the_whole_average(every):
    tx = ema(0.5, dynamic=False, skip_nonfinite=True, every=every, compensated=True)
    params = {"a": jnp.zeros(2), "b": jnp.zeros(2), "n": jnp.int32(0)}
    state = first = ema_jax.set_ema(tx.init(params), params, step=0)
    bad = {"a": jnp.ones(2), "b": jnp.array([1, jnp.inf]), "n": jnp.int32(1)}
    zeros = jax.tree.map(jnp.zeros_like, bad)
    for _ in range(4):
        _, state = tx.update(zeros, state, bad)
    chex.assert_trees_all_equal(state[2:4], first[2:4])
    assert (state.ema_step, state.ema_rate, state.ema_skipped) == (4, 0, 4 // every)
    for _ in range(2):
        _, state = tx.update(zeros, state, {**bad, "b": jnp.ones(2)})
    np.testing.assert_allclose(state.ema_params["a"], 0.75)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_compensated_average_keeps_infinities(dtype):
    tx, weights = ema(0.5, dynamic=False, compensated=True), jnp.array([-np.inf, np.inf, 1], dtype)
    first = weights.at[1:].set(0)
    state = ema_jax.set_ema(tx.init(first), first, step=0)
    for _ in range(3):
        state = tx.update(jnp.zeros_like(weights), state, weights)[1]
    np.testing.assert_array_equal(state.ema_params, [-np.inf, np.inf, 0.875])
    np.testing.assert_array_equal(state.ema_residual, 0)


def test_the_counter_saturates():
    state = ema_jax.set_ema(ema().init(jnp.ones(1)), jnp.ones(1), step=2**31 - 1)
    assert ema().update(jnp.ones(1), state, jnp.ones(1))[1].ema_step == 2**31 - 1


W = jnp.ones(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ema(-0.1), r"\[0, 1\]"),
        (lambda: ema(every=0), "`every`"),
        (lambda: ema(start_step=-1), "`start_step`"),
        (lambda: ema(dtype=jnp.float64), "x64"),
        (lambda: ema(dtype=jnp.bfloat16, compensated=True), "Drop `dtype`"),
        (lambda: ema(ema_jax.schedules.uniform), "Call it: uniform"),
        (lambda: ema(sharding="data"), "shard_over"),
        (lambda: ema().update(W, ema().init(W)), r"opt_state, params\)"),
        (lambda: ema().update(W, None, W), "tx.init"),
        (lambda: ema(compensated=True).update(W, ema().init(W), W), "compensated=False"),
        (lambda: ema().update({"v": W}, ema().init({"w": W}), {"v": W}), "'w'"),
        (lambda: ema().update(W, ema().init(W)._replace(ema_step=jnp.zeros(2, int)), W), "pmap"),
        (lambda: optax.inject_hyperparams(ema)(0.9).init(W), "static_args.*dynamic=False"),
        (lambda: INJECTED(0.999).init(W.astype(jnp.bfloat16)), "hyperparam_dtype"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(("decay", "residual"), [(0.5, 2.0**-31), (0.0, 0.0), (1.0, 2.0**-30)])
def test_the_residual_decays_with_the_average(decay, residual):
    tx, w = ema(decay, dynamic=False, compensated=True), jnp.ones(1)
    state = tx.update(0 * w, tx.init(w)._replace(ema_residual=w * 2**-30), w)[1]
    assert (state.ema_params, state.ema_residual) == (1, residual)
