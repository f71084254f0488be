"""Real trainers' checkpoints, averaged and then loaded as those trainers load them."""

import json
import pathlib
import shutil

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts

from ema_jax import checkpoint, posthoc, schedules
from ema_jax.cli import main
from tests.checkpoints import mean
from tests.libraries import Zarr
from tests.reference import needs

TRAINERS = pathlib.Path(__file__).parents[1] / "trainers"


def restored(path):
    """On the host, so that the devices that saved it do not matter."""
    with ocp.PyTreeCheckpointer() as checkpointer:
        path = pathlib.Path(path).absolute()
        tree = checkpointer.metadata(path).item_metadata.tree
        arguments = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        return checkpointer.restore(path, restore_args=arguments)


def averaged(trainer, output, *flags):
    command = ["average", str(TRAINERS / trainer), "--all", "--format=same", "-o", output, *flags]
    assert main(command) == 0
    return pathlib.Path(output).absolute()


def test_maxtext():
    before = [restored(TRAINERS / f"maxtext/{step}/items") for step in (300, 400)]
    out = averaged("maxtext", "run/400")
    expected = before[1] | {"params": mean([each["params"] for each in before])}
    chex.assert_trees_all_equal(restored(out / "items"), expected, strict=True)
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True)
    with ocp.CheckpointManager(out.parent, item_handlers={"items": handler}) as manager:
        assert manager.latest_step() == 400
        on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), expected)
        items = ocp.args.PyTreeRestore(expected, restore_args=on_host)
        state = manager.restore(400, args=ocp.args.Composite(items=items))
    chex.assert_trees_all_equal(state["items"]["params"], expected["params"])


def test_tunix():
    needs("orbax.checkpoint", "0.12")
    from orbax.checkpoint import v1

    before = [restored(TRAINERS / f"tunix/{step}/model_params") for step in (20, 30)]
    with v1.training.Checkpointer(averaged("tunix", "run/30").parent) as checkpointer:
        assert checkpointer.latest.step == 30
        loaded = checkpointer.load_checkpointables(30, {"model_params": before[0]})
    chex.assert_trees_all_equal(loaded["model_params"], mean(before))
    optimizer = restored(TRAINERS / "tunix/30/optimizer_state")
    chex.assert_trees_all_equal(restored("run/30/optimizer_state"), optimizer)
    one_model = checkpoint.average(checkpoint.steps(TRAINERS / "tunix"))
    chex.assert_trees_all_equal(*map(jax.tree.leaves, (one_model, mean(before))))


def test_openpi_has_its_ema_and_its_raw_weights_averaged_apart():
    out, steps = averaged("openpi", "out"), [TRAINERS / f"openpi/{step}" for step in (30, 40)]
    chex.assert_trees_all_equal(
        restored(out / "params"), mean([restored(x / "params") for x in steps])
    )
    states = [restored(step / "train_state") for step in steps]
    expected = states[1] | {"params": mean([state["params"] for state in states])}
    chex.assert_trees_all_equal(restored(out / "train_state"), expected)
    assets = "assets/robot/norm_stats.json"
    assert (out / assets).read_bytes() == (steps[1] / assets).read_bytes()


def test_openpi_is_rebuilt_from_its_raw_weights(capsys):
    raw = restored(TRAINERS / "openpi/40/train_state")["params"]
    rebuilt = posthoc.rebuild(TRAINERS / "openpi", schedules.constant(0)).params
    chex.assert_trees_all_equal(*map(jax.tree.leaves, (rebuilt, raw)))
    flags = ["--decay=0", "--flat", "--format=same", "-o", "out"]
    assert main(["rebuild", str(TRAINERS / "openpi"), *flags]) == 0
    assert "Replaced 'train_state/params', 'params/params'." in capsys.readouterr().out
    chex.assert_trees_all_equal(restored("out/params")["params"], raw)


def test_openpis_ema_has_no_such_name_so_the_user_names_it(capsys):
    with pytest.raises(ValueError, match="shape of the weights: 'params/params'"):
        checkpoint.load_ema(TRAINERS / "openpi")
    command = [
        "average",
        str(TRAINERS / "openpi"),
        "--last=1",
        "--ema",
        "--format=same",
        "-o",
        "out",
    ]
    assert main(command) == 1
    assert main([*command, "--item=params/params"]) == 0
    ema = restored(TRAINERS / "openpi/40/params")["params"]
    chex.assert_trees_all_equal(restored("out/train_state")["params"], ema)
    assert main(["average", str(TRAINERS / "openpi/40"), "-o", "one.safetensors"]) == 0
    assert "For the raw weights, use --item train_state/params." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("trainer", "raw", "ema"),
    [("big_vision", "params", "params_ema"), ("levanter", "model", "model_averaging/model")],
)
def test_folders_of_zarr_arrays(capsys, trainer, raw, ema):
    def branch(tree, path):
        return [tree := tree[key] for key in path.split("/")][-1]

    steps = checkpoint.steps(TRAINERS / trainer)
    assert list(steps) == [200, 300]
    before = [Zarr().read(path) for path in steps.values()]
    out = averaged(trainer, "out")
    assert files(out) == files(steps[300])
    models = {key: mean([x[key] for x in before]) for key in (raw, ema.split("/")[0])}
    chex.assert_trees_all_equal(Zarr().read(out), before[1] | models, strict=True)

    chex.assert_trees_all_equal(checkpoint.load_ema(TRAINERS / trainer), branch(before[1], ema))
    assert main(["average", str(TRAINERS / trainer), "--last=1", "--ema", "-o", "ema.npz"]) == 0
    chex.assert_trees_all_equal(checkpoint.load("ema.npz"), branch(before[1], ema))
    both = Zarr().read(averaged(trainer, "both", "--ema"))
    expected = mean([branch(each, ema) for each in before])
    chex.assert_trees_all_equal(both[raw], branch(both, ema), expected)
    assert main(["inspect", str(TRAINERS / trainer)]) == 0
    assert f"the average {ema!r}, of {raw!r}" in capsys.readouterr().out


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_steps_that_these_trainers_have_not_finished():
    for trainer in ("big_vision", "levanter"):
        shutil.copytree(TRAINERS / trainer, trainer)
    pathlib.Path("levanter/step-300/metadata.json").unlink()
    pathlib.Path("big_vision/checkpoint.bv-LAST").write_text("000000200")
    assert list(checkpoint.steps("levanter")) == list(checkpoint.steps("big_vision")) == [200]
    pathlib.Path("big_vision/checkpoint.bv-LAST").write_text("000000300-tmp")
    shutil.move("big_vision/checkpoint.bv-000000300", "big_vision/checkpoint.bv-000000300-tmp")
    assert list(checkpoint.steps("big_vision")) == [200, 300]


@pytest.mark.parametrize(
    ("name", "bias"), [("aggregated_0.5.3", 3), ("flax_0.8.1", 3), ("zeros_0.6.4", 0)]
)
def test_old_orbax(name, bias):
    old = TRAINERS / "old_orbax" / name
    tree = checkpoint.load(old)
    assert {key: set(x.flat) for key, x in tree.items()} == {"bias": {bias}, "kernel": {1}}
    checkpoint.save("tripled", jax.tree.map(lambda x: 3 * x, tree))
    checkpoint.write_average("out", ["tripled", old], format="same")
    doubled = jax.tree.map(lambda x: 2 * x, tree)
    chex.assert_trees_all_equal(checkpoint.load("out"), doubled)
    with ocp.PyTreeCheckpointer() as checkpointer:
        arguments = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        theirs = checkpointer.restore(pathlib.Path("out").absolute(), restore_args=arguments)
    chex.assert_trees_all_equal(theirs, doubled)


def test_a_run_whose_orbax_was_upgraded():
    shutil.copytree(TRAINERS / "old_orbax/upgraded_run", "run")
    assert list(checkpoint.steps("run")) == [1, 2, 3, 4]
    record = pathlib.Path("run/2/_CHECKPOINT_METADATA")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"commit_timestamp_nsecs": None}))
    assert list(checkpoint.steps("run")) == [1, 3, 4]


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_kerass_orbax_callback():
    needs("keras", "3.14")
    needs("orbax.checkpoint", "0.12")
    import keras

    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(2), keras.layers.BatchNormalization()]
    )
    model.compile("adam", "mse")
    history = []
    callbacks = [
        keras.callbacks.OrbaxCheckpoint(str(pathlib.Path("run").absolute()), max_to_keep=2),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: history.append(model.get_weights())),
    ]
    model.fit(np.eye(4, 3), np.eye(4, 2), epochs=2, callbacks=callbacks, verbose=0)
    assert main(["average", "run", "--all", "--format=same", "-o", "out/1"]) == 0
    loaded = keras.saving.load_model(str(pathlib.Path("out").absolute()))
    chex.assert_trees_all_equal(loaded.get_weights(), mean(history))
    assert checkpoint.load("out/1").keys() == {"trainable_variables", "non_trainable_variables"}


def levanters_arrays(step):
    """Each array that the step's manifest lists, opened as Levanter opens it."""
    found = {}
    for entry in json.loads((step / "manifest.json").read_text())["arrays"]:
        keys = {"driver": "ocdbt", "base": f"file://{step}/", "path": entry["path"]}
        array = ts.open({"driver": "zarr3", "kvstore": keys}).result()
        assert array.dtype.name == entry["dtype"]
        assert list(array.chunk_layout.write_chunk.shape or ()) == entry["chunk_shape"]
        found[entry["path"]] = array.read().result()
    return found


def test_levanters_database():
    before = [levanters_arrays(TRAINERS / f"levanter_ocdbt/step-{step}") for step in (2, 4)]
    out = averaged("levanter_ocdbt", "run/step-4")
    means = {key: x for key, x in mean(before).items() if key.startswith("model")}
    chex.assert_trees_all_equal(levanters_arrays(out), before[1] | means, strict=True)
    assert list(checkpoint.steps("run")) == [4]

    name = "transformer/ln_f/weight"
    cast = levanters_arrays(averaged("levanter_ocdbt", "cast", "--ema", "--dtype=bfloat16"))
    expected = means[f"model_averaging/model/{name}"].astype("bfloat16")
    np.testing.assert_array_equal(cast[f"model/{name}"], expected, strict=True)


@pytest.mark.parametrize(
    "trainer", ["maxtext", "tunix", "openpi", "big_vision", "levanter", "levanter_ocdbt"]
)
def test_a_known_trainer_raises_no_doubt(capsys, trainer):
    dry_run = ["average", "--all", "--dry-run"]
    for command in (["inspect"], dry_run, [*dry_run, "--format=same"]):
        assert main([*command, str(TRAINERS / trainer), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["doubts"] == []
