"""Opens what each release stored. The samples in `formats/` are never rewritten.

They are of a run that took 4 steps of -1 from weights of 0, with a statistic equal to the step.
"""

import gzip
import json
import pathlib
import pickle
import shutil

import chex
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import ema_jax
from ema_jax import checkpoint, posthoc, schedules
from ema_jax._files.scoring import ScoreLog
from ema_jax.cli import main
from ema_jax.keras import Ema
from tests.reference import needs

SAMPLES = pathlib.Path(__file__).parent / "formats" / "0.1"
LATER = SAMPLES.with_name("0.2")
AVERAGE = 1 / 16 + 2 / 8 + 3 / 4 + 4 / 2  # A flat decay of 0.5 over 1, 2, 3, 4.


def new_state(*more):
    options = dict(mask=ema_jax.select(exclude="head"), compensated=True, skip_nonfinite=True)
    tx = optax.named_chain(
        ("sgd", ema_jax.momentum.sgd(1.0, 0.0)),
        ("switch", ema_jax.switch_ema(100, 0.0, dtype=jnp.bfloat16)),
        ("ema", ema_jax.ema(0.5, dynamic=False, **options)),
        *more,
    )
    return ema_jax.TrainState.create(
        apply_fn=None,
        params={"body": {"w": jnp.zeros(2)}, "head": jnp.zeros(1)},
        collections={"batch_stats": {"mean": jnp.zeros(1)}},
        tx=tx,
        ema_name="ema",
    )


def step(state):
    statistics = jax.tree.map(lambda x: x + 1, state.collections)
    return state.apply_gradients(
        grads=optax.tree_utils.tree_ones_like(state.params), collections=statistics
    )


def new_optimizer():
    model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    tx = optax.chain(optax.sgd(1.0), ema_jax.ema(0.5, dynamic=False))
    return model, ema_jax.nnx.Optimizer(model, tx, wrt=nnx.Param)


def assert_holds(variables, average, steps=4):
    expected = {
        "params": {"body": {"w": np.full(2, -average)}, "head": np.full(1, -steps)},
        "batch_stats": {"mean": np.full(1, average)},
    }
    chex.assert_trees_all_equal(variables, expected)


def restored(name, like):
    return ocp.StandardCheckpointer().restore(SAMPLES / name, like)


def test_a_train_state_from_flax_serialization():
    state = serialization.from_bytes(new_state(), (SAMPLES / "state.msgpack").read_bytes())
    assert_holds(state.ema_variables, AVERAGE)
    assert ema_jax.ema_params(state.opt_state, name="switch")["head"] == -4
    assert ema_jax.momentum.velocities(state.opt_state)["head"] == -1
    assert_holds(step(state).ema_variables, AVERAGE / 2 + 5 / 2, 5)


def test_an_orbax_checkpoint_goes_on_in_its_snapshot_folder(tmp_path):
    assert_holds(checkpoint.load_ema(SAMPLES / "orbax", name="ema", collections=True), AVERAGE)
    folder = shutil.copytree(SAMPLES / "snapshots", tmp_path / "snapshots")
    tracker = posthoc.Tracker(folder, [schedules.uniform(), schedules.constant(0)])
    tracker.save(step(restored("orbax", new_state(("posthoc", tracker.transform)))))
    rebuilt = posthoc.rebuild(folder, schedules.start_at(2, schedules.uniform()))
    assert rebuilt.params["head"] == pytest.approx(-(3 + 4 + 5) / 3, abs=1e-5)


def test_an_exported_pair():
    state = checkpoint.resume(SAMPLES / "export", new_state())
    assert_holds(state.ema_variables, AVERAGE)
    assert_holds(state.variables, 4)
    assert state.step == state.opt_state["ema"].ema_step == 4


def test_keep_best():
    best = ema_jax.keep_best(2, restore="before_best")
    state = serialization.from_bytes(best.init(0), (SAMPLES / "keep_best.msgpack").read_bytes())
    assert (state.best_epoch, state.best_value, best.restore(state)) == (2, 0.5, 2)
    assert best.update(state, 5, 0.9).should_stop


def test_an_nnx_optimizer():
    model, optimizer = new_optimizer()
    nnx.update(optimizer, restored("nnx", nnx.state(optimizer)))
    averaged = ema_jax.nnx.ema_model(model, optimizer)
    assert (averaged.bias[0], averaged.mean[0]) == (-AVERAGE, AVERAGE)


def test_schedule_configs():
    for sample in json.loads((SAMPLES / "schedules.json").read_text()):
        decays = schedules.from_config(sample["config"])(np.arange(8))
        np.testing.assert_allclose(decays, sample["decays"], atol=1e-6)


def test_pickled_states(tmp_path):
    needs("optax", "0.2.6")
    saved = pickle.loads(gzip.decompress((SAMPLES / "states.pickle.gz").read_bytes()))
    tracker = posthoc.Tracker(tmp_path, [schedules.uniform(), schedules.constant(0)])
    fresh = new_state(("posthoc", tracker.transform))
    state = saved["train_state"].replace(tx=fresh.tx)
    assert jax.tree.structure(state) == jax.tree.structure(fresh)
    assert_holds(step(state).ema_variables, AVERAGE / 2 + 5 / 2, 5)
    best = ema_jax.keep_best(2, restore="before_best")
    assert jax.tree.structure(saved["keep_best"]) == jax.tree.structure(best.init(0))
    assert best.restore(saved["keep_best"]) == 2


def new_keras_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: y.mean())
    return model


def keras_steps(model, folder, steps):
    ema, ones = Ema(schedules.uniform(), prefix=folder / "run"), np.ones((steps, 1))
    model.fit(ones, ones, batch_size=1, verbose=0, callbacks=[ema])
    return ema


def test_the_keras_callbacks_files(tmp_path):
    folder, model = shutil.copytree(LATER / "keras", tmp_path / "keras"), new_keras_model()
    model.optimizer.build(model.weights)
    model.load_weights(folder / "run.original.weights.h5")
    assert keras_steps(model, folder, 1).ema_weights[1] == pytest.approx(-(1 + 2 + 3 + 4 + 5) / 5)


def test_an_exported_nnx_pair():
    model, optimizer = checkpoint.resume(LATER / "nnx", new_optimizer())
    averaged = ema_jax.nnx.ema_model(model, optimizer)
    assert (model.bias[0], averaged.bias[0], averaged.mean[0]) == (-4, -AVERAGE, AVERAGE)
    assert optimizer.step[...] == 4


def test_a_written_average():
    assert_holds(checkpoint.load(LATER / "average"), AVERAGE)


@pytest.mark.parametrize("name", ["orbax", "zarr", "average.npz", "average.msgpack"])
def test_an_average_in_the_formats_of_release_3(name):
    assert_holds(checkpoint.load(SAMPLES.with_name("0.3") / name), AVERAGE)


def test_a_whole_checkpoint_that_was_averaged(tmp_path):
    tracker = posthoc.Tracker(tmp_path, [schedules.uniform(), schedules.constant(0)])
    like = new_state(("posthoc", tracker.transform))
    state = ocp.StandardCheckpointer().restore(SAMPLES.with_name("0.3") / "same", like)
    assert_holds(step(state).ema_variables, AVERAGE / 2 + 5 / 2, 5)


def test_a_pickled_schedule():
    schedule = pickle.loads((LATER / "schedule.pickle").read_bytes())
    assert schedule == schedules.start_at(2, schedules.every(2, schedules.power(0.1)))


def test_a_snapshot_folder_that_is_undecided(tmp_path):
    """Its run began at 0. A restarted script saved step 0 from 8, and goes on from there."""
    folder, w = shutil.copytree(LATER / "snapshots", tmp_path / "snapshots"), jnp.full(1, 8.0)
    with posthoc.Tracker(folder, [schedules.constant(0)]) as tracker:
        tracker.save(tracker.transform.update(-w / 8, tracker.transform.init(w), w)[1])
    assert posthoc.rebuild(folder, schedules.constant(0.5)).params == pytest.approx(7.5)


FOURTH = SAMPLES.with_name("0.4")  # Of a run whose one weight equals its step, at steps 1 to 3.


@pytest.mark.parametrize("name", ["average.safetensors", "average.npz", "orbax", "model"])
def test_a_record(tmp_path, capsys, name):
    assert main(["inspect", str(FOURTH / name), "--json"]) == 0
    record = json.loads(capsys.readouterr().out)["record"]
    assert [(x["step"], x["weight"]) for x in record["inputs"]] == [(2, 0.5), (3, 0.5)]
    assert checkpoint.load(FOURTH / name)["w"] == 2.5
    if (FOURTH / name).is_dir():
        copy = shutil.copytree(FOURTH / name, tmp_path / name)
        assert main(["average", str(FOURTH / "average.npz"), "-o", f"{copy}/", "--force"]) == 0


def test_the_log_of_a_search():
    assert list(ScoreLog(FOURTH / "search.jsonl").scores.values()) == [3, 2.5, 2.33335]


def test_the_state_of_follow(tmp_path):
    kept = shutil.copytree(FOURTH / "kept", tmp_path / "kept")
    checkpoint.save(tmp_path / "run/step_4.safetensors", {"w": np.float32([4])})
    assert main(["follow", str(tmp_path / "run"), "-o", str(kept), "--decay=0.5", "--once"]) == 0
    (step,) = checkpoint.steps(kept).values()
    assert checkpoint.load(step)["w"] == pytest.approx(AVERAGE / (15 / 16))


def test_a_plain_mean_that_release_4_began_goes_on_with_no_flag(tmp_path):
    kept = shutil.copytree(FOURTH / "kept_mean", tmp_path / "kept")
    for step in (2, 3, 4):
        checkpoint.save(tmp_path / f"run/step_{step}.safetensors", {"w": np.float32([step])})
    assert main("follow run -o kept --once".split()) == 0
    assert checkpoint.load(kept / "latest.safetensors")["w"] == 2.5


FIFTH = SAMPLES.with_name("0.5")  # Of the same run.


def test_the_state_of_follow_under_a_power(tmp_path):
    kept = shutil.copytree(FIFTH / "kept", tmp_path / "kept", symlinks=True)
    for step in (3, 4):
        checkpoint.save(tmp_path / f"run/step_{step}.safetensors", {"w": np.float32([step])})
    assert main("follow run -o kept --once --sigma-rel 0.2".split()) == 0
    expected = schedules.step_weights(schedules.power(0.2), 4) @ np.arange(5)
    assert checkpoint.load(kept / "latest.safetensors")["w"] == pytest.approx(expected)


def test_a_record_that_knows_its_side_files(tmp_path):
    copy = shutil.copytree(FIFTH / "model", tmp_path / "model")
    assert checkpoint.load(copy)["w"] == 2.5
    assert main(["average", str(FOURTH / "average.npz"), "-o", f"{copy}/", "--force"]) == 0


def test_a_log_in_which_the_baseline_repeats():
    assert list(ScoreLog(FIFTH / "search.jsonl").scores.values()) == [3, 2.5]
