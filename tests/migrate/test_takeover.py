"""Taking over an average that other code kept: by hand, in NNX's EMA, or in Kauldron's stage."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training import train_state
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import ema_jax
from ema_jax import ema, ema_params, migrate, posthoc, presets, select
from tests import nnx_models
from tests.checkpoints import restored
from tests.reference import cpu_mesh, float64_average, load_trace, needs, stepper, train

ADAM = optax.adam(0.1)
FLAT = optax.chain(ADAM, ema(0.99, dynamic=False))
PARAMS = {"a": np.float32([1, 2, 3, 4]), "b": {"c": np.float32([[5, 6]])}}
AVERAGE = jax.tree.map(lambda leaf: -leaf, PARAMS)


def taken_over(tx=FLAT, average=AVERAGE, step=1000, params=PARAMS):
    return migrate(ADAM.init(params), tx, params, step=step, average=average)


def test_a_flat_average_kept_by_hand_goes_on_unchanged():
    history, _ = train(ADAM, PARAMS, 60)
    by_hand = jax.tree.map(lambda w, *ws: float64_average(w, ws, [0.99] * 60), PARAMS, *history)
    first_half, opt_state = train(ADAM, PARAMS, 30)
    half_way = jax.tree.map(lambda averages: averages[29], by_hand)

    opt_state = migrate(opt_state, FLAT, first_half[-1], step=30, average=half_way)
    second_half, opt_state = train(FLAT, first_half[-1], 30, opt_state)
    chex.assert_trees_all_equal(second_half, history[30:])
    expected = jax.tree.map(lambda averages: averages[-1], by_hand)
    chex.assert_trees_all_close(ema_params(opt_state), expected, atol=1e-6, rtol=0)


def test_it_takes_the_new_mask_dtype_and_placement():
    needs("jax", "0.10")
    mesh = cpu_mesh()
    params = jax.device_put(PARAMS, NamedSharding(mesh, P()))
    split = ema_jax.shard_over(mesh, "data")
    tx = optax.chain(ADAM, ema(mask=select("a"), dtype=jnp.bfloat16, sharding=split, offload=True))
    state = taken_over(tx, {"a": AVERAGE["a"]}, params=params)
    assert state[1].ema_params["a"].sharding == tx.init(params)[1].ema_params["a"].sharding
    assert state[1].ema_params["a"].dtype == jnp.bfloat16
    chex.assert_trees_all_equal(ema_params(state, params), {"a": AVERAGE["a"], "b": PARAMS["b"]})


def test_none_starts_from_the_weights_and_a_stored_wrapper_is_opened():
    state = taken_over(average={"a": {"value": AVERAGE["a"]}, "b": None})
    chex.assert_trees_all_equal(ema_params(state), {"a": AVERAGE["a"], "b": PARAMS["b"]})


def test_only_new_averages_take_it_and_a_tracker_does_not(tmp_path):
    old = optax.named_chain(("adam", ADAM), ("kept", ema())).init(PARAMS)
    tracker = posthoc.Tracker(tmp_path).transform
    tx = optax.named_chain(("adam", ADAM), ("kept", ema()), ("new", ema()), ("tracker", tracker))
    state = migrate(old, tx, PARAMS, step=1000, average=AVERAGE)
    for name, values in [("kept", PARAMS), ("new", AVERAGE), ("posthoc_0", PARAMS)]:
        chex.assert_trees_all_equal(ema_params(state, name=name), values)


def test_an_average_that_is_the_weights_own_arrays_can_be_donated_with_them():
    params = jax.tree.map(jnp.array, PARAMS)
    state = taken_over(average=params, params=params)
    params, state = jax.jit(stepper(FLAT), donate_argnums=(0, 1))(params, state, PARAMS)
    np.testing.assert_allclose(ema_params(state)["a"], PARAMS["a"] - 0.001, atol=1e-6)


def test_an_average_is_not_taken_over_at_step_0():
    history, opt_state = train(ADAM, PARAMS, 3)
    with pytest.raises(ValueError, match="step=0.*run's own count"):
        migrate(opt_state, FLAT, history[-1], step=0, average=AVERAGE)
    state = migrate(opt_state, FLAT, history[-1], step=3, average=AVERAGE)
    chex.assert_trees_all_equal(ema_params(state, history[-1]), AVERAGE)


def injected(**options):
    return optax.inject_hyperparams(ema, ("every", "start_step", "mask", "dtype"))(**options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(average={"params": AVERAGE}), "'params/a' is in `average`, but not in `params`"),
        (dict(average={"a": AVERAGE["a"]}), "'b/c', but `average` does not.*None"),
        (dict(average={}), "'a', but `average` does not"),
        (dict(average=AVERAGE | {"a": np.ones((2, 4))}), r"'a' has shape \(2, 4\) in `average`"),
        (dict(average=AVERAGE | {"a": np.ones(4, np.int8)}), "'a' is int8 in `average`"),
        (dict(average=AVERAGE | {"a": "path"}), "'a' is a str"),
        (dict(step=None), "pass `step`: the run's own"),
        (dict(tx=ADAM), "starts none"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        taken_over(**arguments)


def test_it_never_gives_way_to_an_old_average_in_silence():
    with pytest.raises(ValueError, match="already holds.*set_ema"):
        migrate(FLAT.init(PARAMS), FLAT, PARAMS, step=1000, average=AVERAGE)


class WithEmaParams(train_state.TrainState):
    ema_params: Any


class WithShadow(train_state.TrainState):
    shadow: Any


def test_from_state_takes_a_field_called_ema_params():
    old = WithEmaParams.create(apply_fn=None, params=PARAMS, tx=ADAM, ema_params=AVERAGE)
    state = ema_jax.TrainState.from_state(old, FLAT, step=3)
    chex.assert_trees_all_equal(state.ema_params, AVERAGE)
    state = state.apply_gradients(grads=PARAMS)
    expected = 0.99 * AVERAGE["a"] + 0.01 * state.params["a"]
    np.testing.assert_allclose(state.ema_params["a"], expected, atol=1e-6)

    other = ema_jax.TrainState.from_state(old, FLAT, step=3, average=PARAMS)
    chex.assert_trees_all_equal(other.ema_params, PARAMS)
    without = ema_jax.TrainState.from_state(old.replace(ema_params=None), FLAT, step=0)
    chex.assert_trees_all_equal(without.ema_params, PARAMS)


def test_from_state_gives_advice_that_works_for_any_other_field():
    old = WithShadow.create(apply_fn=None, params=PARAMS, tx=ADAM, shadow=AVERAGE)
    with pytest.raises(ValueError, match="pass average=state.shadow"):
        ema_jax.TrainState.from_state(old, FLAT, step=0)
    state = ema_jax.TrainState.from_state(old, FLAT, step=3, average=old.shadow)
    chex.assert_trees_all_equal(state.ema_params, AVERAGE)


def as_stored(model):
    """As Orbax restores a model's state without a target."""
    return jax.tree.map(lambda leaf: {"value": leaf}, nnx_models.values(model))


@pytest.mark.parametrize("form", [lambda model: model, nnx.state, nnx_models.values, as_stored])
def test_nnx_takes_a_whole_model_with_its_statistics(form):
    model, by_hand = nnx_models.Model(), nnx_models.Model()
    nnx.update(by_hand, jax.tree.map(lambda x: x + 1, nnx.state(model, (nnx.Param, nnx.BatchStat))))
    expected = nnx_models.values(by_hand)
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    optimizer = ema_jax.nnx.migrate(model, optimizer, FLAT, step=3, average=form(by_hand))
    chex.assert_trees_all_equal(
        nnx_models.values(ema_jax.nnx.ema_model(model, optimizer)), expected
    )
    nnx_models.train_step(model, optimizer)  # Donates the optimizer, which shares nothing.
    chex.assert_trees_all_equal(nnx_models.values(by_hand), expected)


def test_nnx_goes_on_as_flaxs_own_ema_does():
    needs("flax", "0.12.7")
    model = nnx_models.Model()
    optimizer, theirs = (
        nnx.Optimizer(model, ADAM, wrt=nnx.Param),
        nnx.EMA(model, 0.99, only=nnx.Param),
    )
    for step in range(6):
        if step == 3:
            optimizer = ema_jax.nnx.migrate(model, optimizer, FLAT, step=3, average=theirs.params)
        nnx_models.train_step(model, optimizer)
        theirs.update(model)
    ours = nnx_models.values(ema_jax.nnx.ema_model(model, optimizer), nnx.Param)
    chex.assert_trees_all_close(ours, nnx.to_pure_dict(theirs.params), atol=1e-6)


class EmaParamsState(NamedTuple):
    """The fields of Kauldron's state."""

    count: Any
    ema_params: Any


KAULDRON_STAGE = optax.GradientTransformation(
    lambda params: EmaParamsState(jnp.int32(7), jax.tree.map(jnp.negative, params)), None
)


def as_arrays(tree):
    def array(leaf):
        return np.float32(leaf) if isinstance(leaf, list) else np.int32(leaf)

    return jax.tree.map(array, tree, is_leaf=lambda node: isinstance(node, list))


@pytest.mark.parametrize("how", ["typed", "orbax", "msgpack"])
@pytest.mark.parametrize("name", ["ema_params", "renamed", None])
def test_a_recorded_kauldron_run_goes_on_exactly(tmp_path, how, name):
    trace = load_trace("kauldron-run")
    params = as_arrays(trace["params"])
    target = optax.named_chain(("adam", ADAM), ("ema_params", KAULDRON_STAGE)).init(params)
    old = serialization.from_state_dict(target, as_arrays(trace["opt_state"]))
    old = jax.tree.map(jnp.asarray, old)

    average = presets.kauldron(**trace["config"])
    tx = optax.named_chain(("adam", ADAM), (name, average)) if name else optax.chain(ADAM, average)
    state, step = migrate(restored(old, how, tmp_path), tx, params), jax.jit(stepper(tx))
    for expected in trace["average"]:
        params, state = step(params, state, jax.tree.map(jnp.cos, params))
        chex.assert_trees_all_close(ema_params(state), as_arrays(expected), atol=2e-6, rtol=0)


def test_kauldrons_stage_beside_frozen_weights():
    def partial_updates(average):
        parts = {"train": optax.chain(ADAM, average), "freeze": optax.set_to_zero()}
        return optax.multi_transform(parts, {"a": "train", "b": "freeze"})

    old = partial_updates(KAULDRON_STAGE).init(PARAMS)
    state = migrate(old, partial_updates(presets.kauldron(0.9)), PARAMS)
    chex.assert_trees_all_equal(ema_params(state, PARAMS), {"a": AVERAGE["a"], "b": PARAMS["b"]})
    assert ema_jax.metrics(state, PARAMS)["ema/step"] == 7


def test_kauldrons_stage_is_left_alone_where_the_new_chain_has_it_and_is_never_just_dropped():
    theirs = optax.chain(ADAM, KAULDRON_STAGE)
    old = theirs.init(PARAMS)
    state = migrate(old, optax.chain(theirs, ema()), PARAMS, step=0)
    assert state[0][1].ema_params["a"] is old[1].ema_params["a"]
    chex.assert_trees_all_equal(ema_params(state), PARAMS)
    with pytest.raises(ValueError, match="optimizers differ.*EmaParamsState"):
        migrate(old, ADAM, PARAMS)
