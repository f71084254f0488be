import json
import operator
import pathlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils

import ema_jax
from ema_jax import ema_params, presets, schedules
from tests.reference import float64_average, load_trace, needs, stepper, train

FOLDER = pathlib.Path(__file__).parent / "traces"
AVERAGES = sorted(path.stem for path in FOLDER.glob("*.json") if "call" in load_trace(path.stem))
FIVE_SYSTEMS = [n for n in AVERAGES if n.startswith(("keras_callback", "tf", "prototype"))]


def transform_of(trace):
    made = operator.attrgetter(trace["call"]["function"])(ema_jax)(**trace["call"]["kwargs"])
    return ema_jax.ema(made) if isinstance(made, schedules.Schedule) else made


def replay(tx, initial, trajectory):
    def step(state, weights):
        state = tx.update(jnp.zeros_like(weights), state, weights)[1]
        return state, ema_params(state)

    first = tx.update(trajectory[0] - initial, tx.init(initial), initial)[1]
    later = jax.lax.scan(step, first, trajectory[1:])[1]
    return jnp.concatenate([ema_params(first)[None], later])


def test_every_trace_is_here():
    assert (len(AVERAGES), len(FIVE_SYSTEMS)) == (46, 18)


@pytest.mark.slow
@pytest.mark.parametrize("name", AVERAGES)
def test_trace_under_jit(name):
    trace = load_trace(name)
    tx = transform_of(trace)
    averages = jax.jit(lambda *xs: replay(tx, *xs))(
        jnp.array(trace["initial"]), jnp.array(trace["params"])
    )
    np.testing.assert_allclose(averages, trace["average"], atol=2e-5, rtol=0)
    config = json.loads(json.dumps(schedules.to_config(tx.schedule)))
    assert schedules.from_config(config) == tx.schedule


@pytest.mark.parametrize("name", FIVE_SYSTEMS)
@pytest.mark.slow
def test_trace_under_pmap(name):
    trace = load_trace(name)
    tx, params = transform_of(trace), jnp.array(trace["initial"])
    step, (params, state) = jax.pmap(stepper(tx)), jax_utils.replicate((params, tx.init(params)))
    for weights, expected in zip(trace["params"], trace["average"], strict=True):
        params, state = step(params, state, np.float32(weights) - np.asarray(params))
        np.testing.assert_allclose(ema_params(state), [expected] * 4, atol=2e-5, rtol=0)


def test_keras_overwrites_the_weights():
    trace = load_trace("keras3-overwrite")
    tx, params = transform_of(trace), jnp.array(trace["initial"])
    step, state = jax.jit(stepper(tx)), tx.init(params)
    for index, updates in enumerate(trace["updates"]):
        params, state = step(params, state, jnp.array(updates))
        np.testing.assert_allclose(params, trace["params_after_overwrite"][index], atol=2e-5)
        np.testing.assert_allclose(ema_params(state), trace["average"][index], atol=2e-5)


def test_switch_ema_leaves_masked_weights_alone():
    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    tx = optax.chain(optax.sgd(0.1), ema_jax.switch_ema(3, 0.9, mask=ema_jax.select("a")))
    (history, state), (plain, _) = train(tx, params, 3), train(optax.sgd(0.1), params, 3)
    chex.assert_trees_all_equal(history[:2], plain[:2])
    chex.assert_trees_all_close(history[2], {"a": ema_params(state)["a"], "b": plain[2]["b"]})


def test_power_matches_the_recorded_functions():
    trace = load_trace("edm2_functions-exponents")
    for row in trace["std_to_exp"] + trace["exp_to_std"]:
        second_decay = schedules.step_weights(schedules.power(row["std"]), 2)[1]
        assert second_decay == pytest.approx(0.5 ** (row["exp"] + 1), rel=1e-6, abs=1e-15)
    for row in trace["power_function_beta"]:
        decay = schedules.power(row["std"])(row["t_next"] // row["t_delta"] - 1)
        assert row["t_next"] % row["t_delta"] == 0
        assert decay == pytest.approx(row["beta"], abs=1e-6)


def ramp(n, warmup=10):
    return (1 + n) / (warmup + n)


def inverse(n, gamma=1, power=2 / 3):
    return 1 - (1 + n / gamma) ** -power


# Settings that no trace has, beside each original's rule for call k = 1, 2, ...
RULES = [
    (presets.keras_callback(0.95, 100), 1, lambda k: min(0.95, ramp(100 + k))),
    (presets.tfa_swa(3, 7), 0, lambda k: 1 if k < 4 or (k - 4) % 7 else (k - 4) / (k + 3)),
    (
        presets.prototype(0.97, inner_T=3, warmup=20, first_step=5),
        0,
        lambda k: 1 if (k + 4) % 3 else min(0.97**3, ramp(k + 4, 20)),
    ),
    (presets.timm(0.9, use_warmup=True, first_step=0), 1, lambda k: inverse(max(k - 2, 0))),
    (presets.timm(0.99, use_warmup=True, first_step=9), 1, lambda k: inverse(k + 7)),
    (presets.timm(0.5, 0.7, use_warmup=True), 1, lambda k: 0.7 * (k > 1)),
    (presets.diffusers(0.5, 0.7, 2), 1, lambda k: 0.7 * (k > 3)),
    (
        presets.ema_pytorch(0.5, 4, 2, min_value=0.7),
        1,
        lambda k: 1 if k % 2 == 0 else 0.5 * (k > 5),
    ),
    (presets.haiku(0.7, False, 1), 0, lambda k: 0.7 * (k > 1)),
]


@pytest.mark.parametrize(("tx", "start", "rule"), RULES)
@pytest.mark.slow
def test_other_settings_follow_the_rule(tx, start, rule):
    trajectory = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
    expected = float64_average(np.full(3, start), trajectory, map(rule, range(1, 31)))
    np.testing.assert_allclose(replay(tx, jnp.ones(3), trajectory), expected, atol=2e-6)


@pytest.mark.parametrize(
    "tx", [presets.tfa_swa(), presets.ema_pytorch(), presets.prototype(0.9, inner_T=4)]
)
def test_a_skipped_step_is_a_branch(tx):
    w = jnp.ones(1000)
    assert " conditional(" in jax.jit(tx.update).lower(w, tx.init(w), w).compile().as_text()


def test_the_keras_callback_resumes_with_set_ema():
    trace = load_trace("keras_callback-resumed")
    tx, params = presets.keras_callback(0.9), jnp.array(trace["params"][0])
    state = ema_jax.set_ema(tx.init(params), jnp.array(trace["initial"]), step=45)
    state = tx.update(params * 0, state, params)[1]
    np.testing.assert_allclose(ema_params(state), trace["average"][0], atol=2e-5)


@pytest.mark.parametrize(("x64", "dtype"), [(False, jnp.float32), (True, jnp.float64)])
@pytest.mark.slow
def test_use_double_holds_over_a_million_steps(x64, dtype):
    needs("jax", "0.8")
    steps, decay, rng = 1_000_000, 0.999999, np.random.default_rng(0)
    trajectory = (1.5 + rng.normal(0, 1e-4, (steps, 8)).cumsum(0)).astype(np.float32)
    expected = decay**steps + (1 - decay) * decay ** np.arange(steps)[::-1] @ trajectory

    def error(use_double):
        tx = presets.prototype(decay, copy_init=True, use_double=use_double)
        ones = jnp.ones(8, jnp.float32)
        state = jax.lax.scan(
            lambda state, w: (tx.update(w * 0, state, w)[1], None),
            ema_jax.set_ema(tx.init(ones), ones, step=0),
            trajectory,
        )[0]
        return abs(np.asarray(state.ema_params) - expected).max(), state.ema_params.dtype

    with jax.enable_x64(x64):
        assert error(True) == (pytest.approx(0, abs=1e-9 if x64 else 2e-7), dtype)
        assert 1e-6 < error(False)[0] < 2e-5


def test_a_zero_start_copies_integers():
    state = presets.prototype(0.9).init({"w": jnp.ones(1), "n": jnp.int32(7)})
    assert (state.ema_params["w"], state.ema_params["n"]) == (0, 7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: presets.haiku(0.9, warmup_length=3), "zero_debias=False"),
        (lambda: presets.kauldron(0.9, debias=0.5), "`debias`"),
        (lambda: presets.tf_ema(0.9, num_updates=100), "True"),
        (lambda: presets.tfa_moving_average(dynamic=True), "takes no `dynamic`"),
        (lambda: presets.keras(0.9, 5, every=2), "takes no `every`"),
        (lambda: presets.tfa_moving_average(1.5), "`average_decay`"),
        (lambda: presets.prototype(0.9, inner_T=0), "`inner_T`"),
        (lambda: presets.keras(ema_overwrite_frequency=0), "`ema_overwrite_frequency`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
