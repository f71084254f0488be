import itertools
import json
import subprocess
import sys

import chex
import keras
import numpy as np
import pytest

from ema_jax import presets, schedules
from ema_jax.keras import Ema
from tests.keras_models import FIT, X, new_model
from tests.reference import float64_average, load_trace, warm_decays


class Recorder(keras.callbacks.Callback):
    """The weights, by the count of the optimizer's real steps."""

    def on_train_begin(self, logs=None):
        self.history = {0: self.model.get_weights()}

    def on_train_batch_end(self, batch, logs=None):
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        self.history.setdefault(
            int(keras.ops.convert_to_numpy(optimizer.iterations)), self.model.get_weights()
        )

    def average(self, decays):
        steps = list(self.history)
        products = [np.prod(decays[a:b]) for a, b in itertools.pairwise(steps)]
        leaves = zip(*self.history.values(), strict=True)
        return [float64_average(first, rest, products)[-1] for first, *rest in leaves]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [12]),
        (dict(dtype="mixed_float16"), range(1, 12)),  # Loss scaling rejects the first few.
        (dict(accumulate=4), [3]),
        (dict(steps_per_execution=4), [12]),
    ],
    ids=str,
)
def test_the_average_of_every_weight(options, steps):
    ema, recorder = Ema(0.8), Recorder()
    new_model(**options).fit(**FIT, epochs=2, callbacks=[ema, recorder])
    assert max(recorder.history) in steps
    chex.assert_trees_all_close(ema.ema_weights, recorder.average(warm_decays(0.8, 12)), atol=1e-6)


def test_validation_sees_the_average_and_training_does_not(tmp_path):
    plain, model, ema = (
        new_model(),
        new_model(),
        Ema(schedules.uniform(), start_step=2, every=2, swap_on_epoch=False),
    )
    recorder, fit = Recorder(), FIT | dict(epochs=2, validation_data=(X, X))
    plain.fit(**fit, callbacks=[recorder])
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "m.weights.h5", save_weights_only=True)
    stopper = keras.callbacks.EarlyStopping(restore_best_weights=True, patience=9)
    scores = model.fit(**fit, callbacks=[saver, ema, stopper]).history["val_loss"]
    assert "evaluate" not in vars(model)
    chex.assert_trees_all_equal(model.get_weights(), recorder.history[6 + 6 * np.argmin(scores)])
    model.load_weights(tmp_path / "m.weights.h5")
    chex.assert_trees_all_equal(model.get_weights(), plain.get_weights())
    mean = [np.mean(x, 0) for x in zip(*map(recorder.history.get, (4, 6, 8, 10, 12)), strict=True)]
    chex.assert_trees_all_close(ema.ema_weights, mean, atol=1e-6)
    plain.set_weights(mean)
    assert scores[-1] == pytest.approx(plain.evaluate(X, X, verbose=0), rel=1e-5)


def test_two_averages_leave_training_alone():
    plain, model, first = new_model(), new_model(), Ema(0.5, swap_on_epoch=False)
    plain.fit(**FIT)
    history = model.fit(**FIT, validation_data=(X, X), callbacks=[first, Ema(0.1)]).history
    chex.assert_trees_all_equal(model.get_weights(), plain.get_weights())
    with first.swapped():
        assert history["val_loss"] == [pytest.approx(model.evaluate(X, X, verbose=0), rel=1e-5)]


def test_files_and_resuming(tmp_path):
    whole, unbroken = new_model(), Ema(0.9)
    for _ in range(2):
        whole.fit(**FIT, callbacks=[unbroken])
    model, first = new_model(), Ema(0.9, prefix=tmp_path / "run")
    model.fit(**FIT, callbacks=[first])
    assert json.loads((tmp_path / "run.ema.json").read_text()) == {"ema_step": 6}
    other = new_model()
    other.optimizer.build(other.trainable_weights)
    for kind, expected in (("ema", first.ema_weights), ("original", model.get_weights())):
        other.load_weights(tmp_path / f"run.{kind}.weights.h5")
        chex.assert_trees_all_equal(other.get_weights(), expected)

    fresh, reader = new_model(), Ema(prefix=tmp_path / "run")
    reader.set_model(fresh)
    chex.assert_trees_all_equal(reader.ema_weights, first.ema_weights)
    chex.assert_trees_all_equal(fresh.get_weights(), new_model().get_weights())
    assert fresh.optimizer.iterations.numpy() == 0

    assert not np.array_equal(first.ema_weights[0], unbroken.ema_weights[0])
    model.fit(**FIT, callbacks=[second := Ema(0.9, prefix=tmp_path / "run")])
    chex.assert_trees_all_equal(second.ema_weights, unbroken.ema_weights)
    with pytest.raises(ValueError, match="outside it"), second.swapped():
        model.fit(**FIT, callbacks=[second])
    (tmp_path / "run.ema.weights.h5").write_text("damaged")
    with pytest.raises(ValueError, match="cannot resume.*another prefix"):
        model.fit(**FIT, callbacks=[Ema(prefix=tmp_path / "run")])
    (tmp_path / "run.ema.json").unlink()
    with pytest.raises(FileNotFoundError, match="needs both"):
        model.fit(**FIT, callbacks=[Ema(prefix=tmp_path / "run")])


def test_an_error_leaves_the_raw_weights():
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    model, ema, recorder = new_model(), Ema(), Recorder()
    failing = keras.callbacks.LambdaCallback(on_test_batch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(**FIT, validation_data=(X, X), callbacks=[ema, recorder, failing])
    chex.assert_trees_all_equal(model.get_weights(), recorder.history[6])
    with pytest.raises(KeyboardInterrupt), ema.swapped():
        chex.assert_trees_all_equal(model.get_weights(), ema.ema_weights)
        model.evaluate(X, X, verbose=0, callbacks=[failing])
    chex.assert_trees_all_equal(model.get_weights(), recorder.history[6])


@pytest.mark.parametrize("name", ["default", "capped", "resumed"])
def test_the_recorded_callback(tmp_path, name):
    trace = load_trace(f"keras_callback-{name}")
    options, averages = trace["call"]["kwargs"], []
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(4, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.set_weights([np.array([trace["initial"]])])
    model.optimizer.build(model.weights)
    model.save_weights(tmp_path / "a.ema.weights.h5")
    (tmp_path / "a.ema.json").write_text(json.dumps({"ema_step": options["global_step"]}))
    ema = Ema(presets.keras_callback(options["decay"]).schedule, prefix=tmp_path / "a")

    class Replay(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.set_weights([np.array([trace["params"][batch]])])
            averages.append(ema.ema_weights[0][0])

    ones = np.ones((len(trace["params"]), 1))
    model.fit(ones, ones, batch_size=1, verbose=0, callbacks=[ema, Replay()])
    np.testing.assert_allclose(averages, trace["average"], atol=2e-5, rtol=0)


def test_on_a_mesh():
    shard = keras.distribution
    layouts = shard.LayoutMap(
        shard.DeviceMesh((2, 2), ("batch", "model"), shard.list_devices("cpu"))
    )
    layouts[".*wide/kernel"] = (None, "model")
    with shard.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        model, ema, recorder = new_model(), Ema(0.8), Recorder()
        model.fit(**FIT, epochs=2, validation_data=(X, X), callbacks=[ema, recorder])
    chex.assert_trees_all_close(ema.ema_weights, recorder.average(warm_decays(0.8, 12)), atol=1e-6)
    kernel = model.weights[0]
    for value in (ema._average.values[kernel.path], kernel.value):
        assert value.addressable_shards[0].data.shape == (4, 4)


def test_bad_use(monkeypatch):
    model = new_model()
    model.train_step = lambda state, data: ({}, state)
    with pytest.raises(ValueError, match="has taken no step"):
        model.fit(**FIT, callbacks=[Ema()])
    with pytest.raises(ValueError, match="no built model"):
        _ = Ema().ema_weights
    with pytest.raises(ValueError, match="is a folder"):
        Ema(prefix="folder/")
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(ValueError, match="'torch'.*KERAS_BACKEND=jax"):
        Ema()


@pytest.mark.slow
def test_a_backend_that_is_not_installed(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    program = "import sys; sys.modules['tensorflow'] = None; import ema_jax.keras"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "KERAS_BACKEND=jax" in result.stderr.splitlines()[-1]
