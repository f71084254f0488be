"""An average starts from the weights that its first update is given, whatever `init` saw."""

import pathlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import checkpoints, train_state

import ema_jax
from ema_jax import checkpoint, presets
from ema_jax.cli import main
from tests.checkpoints import saved
from tests.models import make_state, trained
from tests.reference import cpu_mesh, float64_average, needs, train

RANDOM = {"w": jnp.zeros(4), "n": jnp.int32(0)}
LOADED = {"w": jnp.array([5.0, 5.1, 5.2, 5.3]), "n": jnp.int32(7)}
CLIMB = {"w": jnp.full(4, 0.25), "n": jnp.int32(0)}
AVERAGES = {
    "default": ema_jax.ema,
    "flat": lambda: ema_jax.ema(dynamic=False),
    "every": lambda: ema_jax.ema(every=2),
    "bfloat16": lambda: ema_jax.ema(dtype="bfloat16"),
    "compensated": lambda: ema_jax.ema(compensated=True),
    "skip_nonfinite": lambda: ema_jax.ema(skip_nonfinite=True),
    "offload": lambda: ema_jax.ema(offload=True, every=2),
    "sharding": lambda: ema_jax.ema(sharding=ema_jax.shard_over(cpu_mesh(), "data")),
    "mask": lambda: ema_jax.ema(mask=ema_jax.select("w")),
    "switch": lambda: ema_jax.switch_ema(2),
    "second": lambda: optax.named_chain(("a", ema_jax.ema(0.5)), ("b", ema_jax.ema())),
    "late count": lambda: presets.keras_callback(global_step=50),
}


@pytest.mark.parametrize("name", AVERAGES)
def test_it_ends_as_if_init_had_seen_the_loaded_weights(name):
    needs("optax", "0.2.6")
    tx = AVERAGES[name]()
    read = jax.jit(
        lambda state: ema_jax.ema_params(state, LOADED, name="b" if name == "second" else None)
    )
    step = jax.jit(lambda state: tx.update(CLIMB, state, LOADED)[1])
    stale, right = tx.init(RANDOM), tx.init(LOADED)
    chex.assert_trees_all_equal(read(stale), LOADED)
    for _ in range(2):
        stale, right = step(stale), step(right)
        chex.assert_trees_all_equal(*jax.device_get((read(stale), read(right))))
    assert 0 < (read(stale)["w"] - LOADED["w"]).max() <= 0.3


def test_against_float64():
    tx = optax.chain(optax.adam(0.1), ema_jax.ema(0.999, dynamic=False))
    history, state = train(tx, LOADED["w"], 100, tx.init(RANDOM["w"]))
    expected = float64_average(LOADED["w"], history, [0.999] * 100)[-1]
    np.testing.assert_allclose(ema_jax.ema_params(state), expected, rtol=1e-6)


def test_an_average_that_was_set_on_purpose_stays():
    tx = ema_jax.ema(0.5, dynamic=False)
    for state in (
        ema_jax.set_ema(tx.init(LOADED), RANDOM, step=0),
        presets.haiku(0.5, False).init(LOADED),
    ):
        assert not ema_jax.ema_params(state, LOADED)["w"].any()
        assert tx.update(CLIMB, state, LOADED)[1].ema_params["w"][0] == 5.25 / 2


def test_averages_under_vmap_may_share_one_runs_updates():
    def step(decay, state, w):
        return ema_jax.ema(decay, dynamic=False).update(w, state, w)

    states = jax.vmap(ema_jax.ema().init)(jnp.zeros((2, 1)))
    batched = jax.jit(jax.vmap(step, (0, 0, None), (None, 0)))
    _, states = batched(jnp.array([0.5, 0.75]), states, jnp.ones(1))
    assert states.ema_params.tolist() == [[1.5], [1.25]]


@pytest.mark.parametrize("mini_steps", [1, 2])
def test_a_train_state_and_its_statistics(mini_steps):
    tx = optax.MultiSteps(optax.chain(optax.sgd(0.1), ema_jax.ema()), mini_steps)
    right = make_state(tx.gradient_transformation())
    zeros = jax.tree.map(jnp.zeros_like, right.variables)
    stale = right.create(
        apply_fn=right.apply_fn, params=zeros.pop("params"), collections=zeros, tx=right.tx
    )
    stale = stale.replace(params=right.params, collections=right.collections)

    chex.assert_trees_all_equal(stale.ema_variables, right.variables)
    assert ema_jax.metrics(stale.opt_state, stale.params)["ema/distance"] == 0
    path = saved(pathlib.Path("checkpoint").resolve(), stale)
    assert main(["average", str(path), "--ema", "-o", "out.npz"]) == 0
    for read in (checkpoint.load_ema(path, collections=True), checkpoint.load("out.npz")):
        chex.assert_trees_all_equal(read, right.variables)
    chex.assert_trees_all_equal(trained(stale, 4).ema_variables, trained(right, 4).ema_variables)


def test_a_checkpoint_with_no_average_may_be_restored_into_a_state_with_one(tmp_path):
    def new(cls, w, *more):
        return cls.create(apply_fn=None, params={"w": w}, tx=optax.chain(optax.sgd(1.0), *more))

    checkpoints.save_checkpoint(tmp_path, new(train_state.TrainState, LOADED["w"]), 14)
    state = new(ema_jax.TrainState, RANDOM["w"], ema_jax.ema(0.5, dynamic=False))
    state = checkpoints.restore_checkpoint(tmp_path, state)
    assert state.ema_params["w"][0] == 5
    assert state.apply_gradients(grads={"w": jnp.ones(4)}).ema_params["w"][0] == 4.5


@pytest.mark.parametrize("kind", [nnx.Optimizer, ema_jax.nnx.Optimizer])
def test_an_nnx_model(kind):
    model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    tx = optax.chain(optax.sgd(1.0), ema_jax.ema(0.5, dynamic=False))
    optimizer = kind(model, tx, wrt=nnx.Param)
    model.bias[...] += 5
    model.mean[...] += 3
    chex.assert_trees_all_equal(
        nnx.state(ema_jax.nnx.ema_model(model, optimizer)), nnx.state(model)
    )
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    averaged = ema_jax.nnx.ema_model(model, optimizer)
    assert (averaged.bias[0], averaged.mean[0]) == (4.5, 3)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.sgd(0.1, 0.9)], ids=["adam", "sgd"])
def test_training_keeps_its_bits(optimizer):
    params = jax.random.normal(jax.random.key(0), (300, 200))
    with_average = train(optax.chain(optimizer, ema_jax.ema(), ema_jax.ema(0.5)), params, 5)[0]
    chex.assert_trees_all_equal(with_average, train(optimizer, params, 5)[0])


def test_skip_nonfinite_does_not_start_from_a_nan():
    tx, given = ema_jax.ema(skip_nonfinite=True), jnp.array([2, jnp.nan])
    assert tx.update(given, tx.init(jnp.ones(2)), given)[1].ema_params.tolist() == [2, 1]
