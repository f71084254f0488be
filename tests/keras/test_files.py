"""Resuming the Keras callback from a `prefix`. Run as a module, this is one of two processes."""

import os
import pathlib
import shutil
import socket
import subprocess
import sys

import jax
import keras
import numpy as np
import pytest

from ema_jax import schedules, select
from ema_jax.keras import Ema
from tests.checkpoints import files_of
from tests.keras_models import counting, counting_model, flat_average, loss, w
from tests.reference import needs

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    counting_model().fit(**counting(2), callbacks=[new_ema(folder)])
    return folder


@pytest.fixture
def folder(saved_run, tmp_path):
    """The files of a run whose raw weight is 2 and whose average is 1.25."""
    return shutil.copytree(saved_run, tmp_path / "copy")


def new_ema(folder, **options):
    return Ema(0.5, dynamic=False, prefix=folder / "run", **options)


def model_at(weight):
    model = counting_model()
    model.set_weights([np.float32(weight)])
    return model


@pytest.mark.parametrize(("weight", "swap"), [(0, False), (0, None), (1.25, False)])
def test_other_weights_than_those_saved_are_refused(folder, weight, swap):
    model, ema = model_at(weight), new_ema(folder, swap_on_epoch=swap)
    before = files_of(folder)
    message = "other weights.*'counter/w'.*load_weights.*run.original.weights.h5"
    with pytest.raises(ValueError, match=message):
        model.fit(**counting(2, target=1.0), callbacks=[ema])
    assert files_of(folder) == before
    model.load_weights(folder / "run.original.weights.h5")
    model.fit(**counting(2, target=1.0), callbacks=[ema])
    assert ema.ema_weights == [flat_average(4)]


def test_reading_the_average_is_silent_but_training_from_it_is_not(folder):
    model, ema = counting_model(), new_ema(folder)
    ema.set_model(model)
    assert ema.ema_weights == [1.25]
    with pytest.raises(ValueError, match="of other weights"):
        model.fit(**counting(1), callbacks=[ema])


def test_evaluate_is_refused_unless_the_model_holds_saved_weights(folder):
    def score(model):
        ema = new_ema(folder, swap_on_epoch=True)
        return model.evaluate(np.ones((1, 1)), np.zeros((1, 1)), verbose=0, callbacks=[ema])

    for weight in (2, 1.25):
        model = model_at(weight)
        assert score(model) == 1.25**2
        assert w(model) == weight
    with pytest.raises(ValueError, match="of other weights"):
        score(model_at(0))


@pytest.mark.parametrize("spoil", [pathlib.Path.unlink, lambda file: file.write_text("damaged")])
def test_a_resume_needs_the_raw_file(folder, spoil):
    spoil(folder / "run.original.weights.h5")
    model, ema = model_at(2), new_ema(folder)
    with pytest.raises(ValueError, match="missing or damaged.*save_weights"):
        model.fit(**counting(1), callbacks=[ema])
    model.save_weights(folder / "run.original.weights.h5")
    model.fit(**counting(1), callbacks=[ema])
    assert ema.ema_weights == [flat_average(3)]


def test_a_swapping_run_cannot_resume_from_the_average_alone(folder):
    (folder / "run.original.weights.h5").unlink()
    with pytest.raises(ValueError, match="missing or damaged"):
        model_at(1.25).fit(**counting(1), callbacks=[new_ema(folder, swap_on_epoch=True)])


def test_a_masked_run_resumes(tmp_path):
    model = counting_model(names=("a", "b"))
    for _ in range(2):
        ema = new_ema(tmp_path, mask=select("a"), swap_on_epoch=True)
        model.fit(**counting(2), callbacks=[ema])
    assert model.get_weights() == [flat_average(4), 4]


def test_a_mask_that_would_lose_merged_lora_adapters_is_refused(tmp_path):
    layer = keras.layers.Dense(1, lora_rank=1)
    model = keras.Sequential([keras.Input((1,)), layer])
    layer.lora_kernel_a.assign([[1.0]])
    model.compile(keras.optimizers.SGD(1.0), loss)
    model.fit(**counting(1), callbacks=[new_ema(tmp_path, mask=select("*lora*"))])
    reader = new_ema(tmp_path, mask=select("*lora*"))
    reader.set_model(model)
    with pytest.raises(ValueError, match="/kernel', but `mask` leaves.*without the mask"):
        _ = reader.ema_weights


def test_the_files_of_release_0_2_are_checked_and_resume_with_a_swap(tmp_path):
    """That run took four steps of -1, and kept their plain mean."""

    def train_one_step(name, saved=None):
        folder = shutil.copytree(ROOT / "tests/formats/0.2/keras", tmp_path / name)
        layer = keras.layers.Dense(1, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), layer])
        model.compile(keras.optimizers.SGD(1.0), lambda _, y: y.mean())
        model.optimizer.build(model.weights)
        if saved:
            model.load_weights(folder / saved)
        ema = Ema(schedules.uniform(), prefix=folder / "run", swap_on_epoch=True)
        model.fit(**counting(1), callbacks=[ema])
        return model.get_weights()[1]

    assert train_one_step("raw", "run.original.weights.h5") == pytest.approx(-3)
    assert train_one_step("average", "run.ema.weights.h5") == pytest.approx(-3)
    with pytest.raises(ValueError, match="2 of 2 variables differ"):
        train_one_step("untrained")


def distributions():
    shard = keras.distribution
    mesh = shard.DeviceMesh((2, 2), ("model", "batch"), shard.list_devices("cpu"))
    layouts = shard.LayoutMap(mesh)
    layouts[".*kernel"] = (None, "model")
    return {
        "replicated": shard.DataParallel(),
        "sharded": shard.ModelParallel(layout_map=layouts, batch_dim_name="batch"),
    }


def dense_model():
    """On `dense_data`, each step adds 1 to every weight. A tiny momentum adds sharded state."""
    layer = keras.layers.Dense(4, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((2,)), layer])
    model.compile(keras.optimizers.SGD(4.0, momentum=1e-20), loss)
    model.optimizer.build(model.weights)
    return model


def dense_data(epochs):
    x, y = np.ones((8, 2), np.float32), np.ones((8, 4), np.float32)
    return dict(x=x, y=-y, validation_data=(x, y), batch_size=8, epochs=epochs, verbose=0)


def work(process, address, root):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    keras.utils.set_random_seed(0)
    for name, distribution in distributions().items():
        distribution.auto_shard_dataset = False
        with distribution.scope():
            dense_model().fit(**dense_data(2), callbacks=[new_ema(root / name)])
            model = dense_model()
            model.load_weights(root / name / "run.original.weights.h5")
            ema = new_ema(root / name, swap_on_epoch=True)
            model.fit(**dense_data(2), callbacks=[ema])
            assert model.weights[0].value.is_fully_replicated == (name == "replicated")
            np.testing.assert_array_equal(ema.ema_weights[0], flat_average(4))

    with distribution.scope(), pytest.raises(FileNotFoundError, match="Only some.*shared folder"):
        seen_here = root / ("sharded" if process == 0 else "empty")
        model.fit(**dense_data(1), callbacks=[new_ema(seen_here)])


@pytest.mark.slow
def test_two_processes_save_and_resume(tmp_path):
    needs("keras", "3.16")  # With several processes, 3.10 takes only a `tf.data.Dataset`.
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-W", "error:Ema resumes", "-m", __name__]
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    workers = [
        subprocess.Popen([*command, process, address, tmp_path], cwd=ROOT, env=environment)
        for process in "01"
    ]
    try:
        assert [worker.wait(180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()

    model = dense_model()
    for name in ("replicated", "sharded"):
        assert len(list((tmp_path / name).iterdir())) == 3
        for kind, expected in (("original", 4), ("ema", flat_average(4))):
            model.load_weights(tmp_path / name / f"run.{kind}.weights.h5")
            for weight in model.get_weights():
                np.testing.assert_array_equal(weight, expected)


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3]))
