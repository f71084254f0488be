import os
import stat

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import jax_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import ema_jax
from ema_jax import checkpoint
from tests.models import X, make_state, trained
from tests.reference import cpu_mesh

W = jnp.arange(8.0).reshape(4, 2)


def test_the_library_reads_our_files_alone(tmp_path):
    path, tree = (
        tmp_path / "new folder" / "w.safetensors",
        {"a": [np.asarray(W).T, W[0, 0]], "é": 3},
    )
    checkpoint.save(path, tree)
    read = safetensors.numpy.load_file(path)
    chex.assert_trees_all_equal(read, {"a/0": W.T, "a/1": W[0, 0], "é": 3})
    chex.assert_trees_all_equal(checkpoint.load(path), {"a": {"0": W.T, "1": W[0, 0]}, "é": 3})
    (tmp_path / "plain").touch()
    assert stat.S_IMODE(path.stat().st_mode) == stat.S_IMODE((tmp_path / "plain").stat().st_mode)


@pytest.mark.parametrize("abstract", [False, True])
def test_any_leaf_round_trips(tmp_path, abstract):
    tree = {
        "narrow": [W.astype(dtype) for dtype in (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn)],
        "other": (W * 1j, W > 2, jnp.int32(3), jnp.zeros((0, 2)), None),
        "mlp/~/linear": nn.Partitioned(W, ("data", None)),
        "key": jax.random.key(5, impl="rbg"),
    }
    checkpoint.save(tmp_path / "w", tree)
    loaded = checkpoint.load(tmp_path / "w", jax.eval_shape(lambda: tree) if abstract else tree)
    assert loaded.pop("key") == tree.pop("key")
    chex.assert_trees_all_equal(loaded, tree, strict=True)


def test_like_gives_dtype_sharding_and_what_is_not_an_array(tmp_path):
    sharding = NamedSharding(cpu_mesh(), P("data"))
    checkpoint.save(tmp_path / "w", W)
    loaded = checkpoint.load(
        tmp_path / "w", jax.ShapeDtypeStruct(W.shape, "bfloat16", sharding=sharding)
    )
    assert (loaded.dtype, loaded.sharding) == (jnp.bfloat16, sharding)
    np.testing.assert_array_equal(checkpoint.load(tmp_path / "w"), W)
    saved, other = (eqx.nn.MLP(4, 1, 3, 1, key=jax.random.key(seed)) for seed in (0, 1))
    checkpoint.save(tmp_path / "mlp", eqx.filter(saved, eqx.is_array))
    assert checkpoint.load(tmp_path / "mlp", other)(X[0]) == saved(X[0])


def test_an_exported_pair_resumes_a_run(tmp_path):
    tx = optax.chain(optax.sgd(0.1), ema_jax.ema(mask=ema_jax.select(exclude="Dense_1")))
    state = trained(make_state(tx), 3)
    checkpoint.export(tmp_path / "run.v1", state)
    with safetensors.safe_open(tmp_path / "run.v1.ema.safetensors", "numpy") as file:
        assert file.metadata() == {"step": "3", "ema_step": "3"}
        masked = file.get_tensor("params/Dense_1/kernel")
    np.testing.assert_array_equal(masked, state.params["Dense_1"]["kernel"])
    averaged = checkpoint.load(tmp_path / "run.v1.ema.safetensors")
    chex.assert_trees_all_equal(averaged, state.ema_variables)
    resumed = checkpoint.resume(tmp_path / "run.v1", make_state(tx))
    chex.assert_trees_all_equal(trained(resumed, 2), trained(state, 2))


def test_a_resumed_average_keeps_its_own_step(tmp_path):
    state = trained(make_state(), 2)
    checkpoint.export(tmp_path / "run", state.set_ema(state.variables, step=45))
    resumed = checkpoint.resume(tmp_path / "run", make_state())
    assert (resumed.step, resumed.opt_state[1].ema_step) == (2, 45)


def test_an_interrupted_export_leaves_the_earlier_pair(tmp_path, monkeypatch):
    state = make_state()
    checkpoint.export(tmp_path / "run", state)
    before, flushes = {p: p.read_bytes() for p in tmp_path.iterdir()}, iter(range(2))

    def interrupted(file):
        if next(flushes):  # The second file.
            os.truncate(file, 10)
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupted)
    with pytest.raises(KeyboardInterrupt):
        checkpoint.export(tmp_path / "run", trained(state, 1))
    assert {p: p.read_bytes() for p in tmp_path.iterdir()} == before


def test_halves_of_two_exports_are_refused(tmp_path):
    checkpoint.export(tmp_path / "a", make_state())
    checkpoint.export(tmp_path / "b", trained(make_state(), 1))
    (tmp_path / "b.ema.safetensors").replace(tmp_path / "a.ema.safetensors")
    with pytest.raises(ValueError, match="not one exported pair"):
        checkpoint.resume(tmp_path / "a", make_state())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: checkpoint.save(p, {"a/b": W, "a": {"b": W}}), "Two paths give the key 'a/b'"),
        (lambda p: checkpoint.save(p, {"f": jnp.tanh}), "'f'.*eqx.filter"),
        (lambda p: checkpoint.save(p, {"z": np.ones(1, np.complex128)}), "'z'.*complex128"),
        (lambda p: checkpoint.load(p, {"v": W}), "has 'w', but `like` does not"),
        (lambda p: checkpoint.load(p, {"v": W, "w": W}), "`like` has the leaf 'v'"),
        (lambda p: checkpoint.load(p, {"w": W.T}), r"'w'.*\[4, 2\].*\[2, 4\]"),
        (lambda p: checkpoint.load(p, {"w": W.astype(int)}), "'w'.*float32.*int32"),
        (lambda p: checkpoint.export(p, {"w": W}), "checkpoint.save"),
        (lambda p: checkpoint.export(p, jax_utils.replicate(make_state())), "unreplicate"),
        (lambda p: checkpoint.average(p), "a list"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, call, message):
    checkpoint.save(tmp_path / "w", {"w": W})
    with pytest.raises((ValueError, TypeError), match=message):
        call(tmp_path / "w")
    assert os.listdir(tmp_path) == ["w"]
    chex.assert_trees_all_equal(checkpoint.load(tmp_path / "w"), {"w": W})


@pytest.mark.parametrize("renames", [0, 1])
def test_ctrl_c_during_an_export_leaves_a_pair(tmp_path, monkeypatch, renames):
    old, calls, replace = make_state(), iter(range(9)), os.replace
    new = trained(old, 1)
    checkpoint.export(tmp_path / "run", old)

    def interrupted(*paths):
        if next(calls) == renames:
            raise KeyboardInterrupt
        replace(*paths)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        checkpoint.export(tmp_path / "run", new)
    resumed = checkpoint.resume(tmp_path / "run", old)
    chex.assert_trees_all_equal(resumed.ema_variables, (new if renames else old).ema_variables)
