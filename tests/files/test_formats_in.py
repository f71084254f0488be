"""Every format that `average` reads, and finding the weights in it."""

import json
import pathlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training import train_state
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

import ema_jax
from ema_jax import checkpoint
from ema_jax._files.formats import msgpack, zarr_writing
from ema_jax._files.mix import jobs, mix
from ema_jax.cli import main
from tests import nnx_models
from tests.checkpoints import composite, mean, model, saved, write_shards
from tests.models import make_state, trained
from tests.reference import cpu_mesh


@pytest.fixture(scope="module")
def states():
    first = trained(make_state(optax.chain(optax.adam(0.1), ema_jax.ema())), 1)
    return first, trained(first, 1)


class Own(train_state.TrainState):
    batch_stats: dict


def own(state):
    return Own(1, None, state.params, None, state.opt_state[0], state.collections["batch_stats"])


LAYOUTS = {
    "ours": saved,
    "own statistics": lambda path, state: saved(path, own(state)),
    "nested": lambda path, state: saved(path, {"model": own(state), "data": [np.ones(2, int)]}),
    "variables": lambda path, state: saved(path, state.variables),
    "one item": lambda path, state: composite(path, state=state),
    "items": lambda path, state: composite(path, **state.variables, opt_state=state.opt_state),
    "msgpack": lambda path, state: path.write_bytes(serialization.to_bytes(own(state))),
    "safetensors": lambda path, state: checkpoint.save(path, state.variables),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_training_state_gives_its_variables(tmp_path, states, layout):
    for name, state in zip("ab", states, strict=True):
        LAYOUTS[layout](tmp_path / name, state)
    expected = mean([state.variables for state in states])
    chex.assert_trees_all_equal(checkpoint.average(["a", "b"]), expected, strict=True)
    item = {"nested": "model/params", "one item": "state/params/"}.get(layout, "params")
    chex.assert_trees_all_equal(checkpoint.average(["a", "b"], item=item), expected["params"])
    averaged = checkpoint.average(["a", "b"], like=states[0].params)
    chex.assert_trees_all_equal(averaged, expected["params"])
    with pytest.raises(ValueError, match="no item 'weights'.*params'"):
        checkpoint.average(["a", "b"], item="weights")


def test_weights_with_no_statistics_come_bare(tmp_path):
    params = {"mlp/~/linear": {"w": jnp.ones(2)}, "model": {"w": jnp.ones(1)}}
    saved(tmp_path / "a", train_state.TrainState(1, None, params, None, optax.adam(1).init(params)))
    chex.assert_trees_all_equal(
        checkpoint.load("a"), checkpoint.load(saved(tmp_path / "b", params))
    )
    assert checkpoint.average(["a"], item="params/mlp/~/linear").keys() == {"w"}


@pytest.mark.parametrize(
    ("save", "choices"),
    [
        (
            lambda path, s: composite(path, model_0=s.params, model_1=s.params),
            "'model_0', 'model_1'",
        ),
        (lambda path, s: saved(path, {"g": own(s), "d": own(s)}), "'d/params'.*'g/params'"),
        (lambda path, s: saved(path, s.opt_state), "choices"),
    ],
)
def test_doubt_lists_the_choices(tmp_path, states, save, choices):
    save(tmp_path / "a", states[0])
    with pytest.raises(ValueError, match=f"unclear.*{choices}"):
        checkpoint.average(["a"])


def test_nnx_in_and_out(tmp_path):
    net, _, history = nnx_models.train_and_save(tmp_path)
    checkpoint.write_average("out", ["a", "b"], format="orbax")
    params = checkpoint.average(["a", "b"], like=nnx.state(net, nnx.Param))
    chex.assert_trees_all_equal(nnx.to_pure_dict(params["first"]), mean(history)["first"])
    restored = ocp.StandardCheckpointer().restore(tmp_path / "out", nnx.state(net))
    for state in (restored, checkpoint.average(["a", "b"], like=nnx.state(net))):
        fresh = nnx_models.Model()
        nnx.update(fresh, state)
        chex.assert_trees_all_equal(nnx_models.values(fresh), mean(history))
        assert fresh.dropout.rngs.count[...] == net.dropout.rngs.count[...]


@pytest.mark.parametrize("copies", [1, 4])
@pytest.mark.parametrize("size", [5, 64])
def test_pieces_of_any_mix_of_meshes_and_formats(tmp_path, monkeypatch, size, copies):
    """Tiny pieces, so that each way of cutting a leaf is taken."""
    monkeypatch.setattr(jobs, "PIECE", size)
    monkeypatch.setattr(mix, "SMALL", 0)
    monkeypatch.setattr(zarr_writing, "CHUNK", size)
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 100)
    monkeypatch.setattr(msgpack, "LARGEST_ARRAY", 100)
    mesh, rng = cpu_mesh((2, 2), ("x", "y")), np.random.default_rng(0)
    trees = [
        {"w": rng.normal(size=(4, 6, 8)).astype("f4"), "l": [np.array(n, "f4")]} for n in range(5)
    ]
    for name, tree, spec in zip(
        "abc", trees, [P(("x", "y")), P(None, "x", "y"), P()], strict=False
    ):
        saved(tmp_path / name, tree | {"w": jax.device_put(tree["w"], NamedSharding(mesh, spec))})
    pathlib.Path("d").write_bytes(serialization.to_bytes(trees[3]))
    checkpoint.save("e", trees[4])
    paths, expected = list("edcba") * copies, mean(trees)
    like = expected | {"w": jax.device_put(expected["w"], NamedSharding(mesh, P(None, None, "x")))}
    checkpoint.write_average("file", paths)
    checkpoint.write_average("orbax", paths, format="orbax")
    checkpoint.write_average("x.msgpack", paths)
    checkpoint.write_average("same", sorted(paths, key=lambda x: x == "b"), format="same")
    from_flax = serialization.from_bytes(expected, pathlib.Path("x.msgpack").read_bytes())
    chex.assert_trees_all_close(from_flax, expected, rtol=1e-7)
    for result in (
        checkpoint.average(paths, like=like),
        checkpoint.load("file", like),
        ocp.StandardCheckpointer().restore(tmp_path / "orbax", like),
        ocp.StandardCheckpointer().restore(tmp_path / "same", like),
    ):
        assert result["w"].sharding == like["w"].sharding
        chex.assert_trees_all_close(result, expected, rtol=1e-7)


@pytest.mark.parametrize("cut", [1, 40, 200])
def test_a_cut_msgpack_file(states, cut):
    pathlib.Path("a").write_bytes(serialization.to_bytes(states[0].params)[:-cut])
    with pytest.raises(ValueError, match="not a whole msgpack"):
        checkpoint.load("a")


def test_which_file_of_a_model_folder(tmp_path):
    folder = tmp_path / "m"
    write_shards(folder, 1)
    (folder / "model.safetensors.index.json").rename(folder / "model.safetensors.index.fp16.json")
    save_file(model(5), folder / "optimizer.safetensors")
    assert checkpoint.load(folder)["w"][0] == 1
    (folder / "model.safetensors.index.fp16.json").rename(folder / "model.safetensors.index.json")
    save_file(model(2), folder / "model.fp16.safetensors")
    assert checkpoint.load(folder)["w"][0] == 1
    save_file(model(3), folder / "model.safetensors")
    with pytest.warns(UserWarning, match="both model.safetensors and"):
        assert checkpoint.load(folder)["w"][0] == 3


def test_a_model_folder_out(tmp_path):
    for n in (2, 4):
        write_shards(tmp_path / f"checkpoint-{n}", n)
        for name in ("tokenizer.json", "merges.txt", "optimizer.pt", "trainer_state.json"):
            (tmp_path / f"checkpoint-{n}" / name).write_text("{}")
        (tmp_path / f"checkpoint-{n}/config.json").write_text(json.dumps({"dtype": "x", "_n": n}))
    assert main(["average", ".", "--last", "2", "--dtype", "float32", "-o", "new/out/"]) == 0
    out = tmp_path / "new/out"
    extras = {path.name for path in out.iterdir() if "safetensors" not in path.name}
    assert extras == {"config.json", "tokenizer.json", "merges.txt"}
    assert json.loads((out / "config.json").read_text()) == {"dtype": "float32", "_n": 4}
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 5 * 4 + 8
    expected = optax.tree_utils.tree_cast(model(3), np.float32) | {"count": model(4)["count"]}
    chex.assert_trees_all_equal(checkpoint.load(out), expected, strict=True)
    checkpoint.write_average("plain/", ["new/out/model-00001-of-00002.safetensors"], item=None)
    assert (tmp_path / "plain/model.safetensors").exists()
