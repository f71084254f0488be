"""The rule of `format="same"`: the last checkpoint, with its weights replaced."""

import json
import os
import pathlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import ema_jax
from ema_jax import checkpoint, posthoc, select
from ema_jax._files.formats import zarr_writing
from ema_jax.cli import main
from tests import nnx_models
from tests.checkpoints import advice, mean, on_mesh, same, saved, write
from tests.models import make_state, trained


def w(n):
    return {"w": np.full(2, n, np.float32)}


def adam(n):
    return {"0": {"count": np.array(n), "mu": w(n), "nu": w(n)}}


# `m` is what is averaged, and `n` what is copied.
LAYOUTS = {
    "two models": lambda m, n: {
        "g": {"params": w(m), "opt_state": adam(n), "step": n},
        "d": {"params": w(m), "opt_state": adam(n), "step": n},
    },
    "notes": lambda m, n: {
        "params": {"temperature": float(m), **w(m)},
        "step": n,
        "best_loss": float(n),
        "lr": np.float32(n),
        "name": f"run {n}",
        "rng": np.full(2, n, np.uint32),
        "seen": np.arange(n),
        "empty": {},
    },
    "a scalar in a model": lambda m, n: {
        "critic": {"step": n, "net": w(m)},
        "log_alpha": np.float32(m),
    },
    "moments under any name": lambda m, n: {"net": w(m), "adam": adam(n), "sgd": {"trace": w(n)}},
    "an unknown optimizer": lambda m, n: {"params": w(m), "lion": {"momentum": w(m)}},
    "layers with such names": lambda m, n: {
        "params": {"optimizer": w(m), "opt": w(m), "step": w(m), "scale": np.float32(m)},
        "opt": {"anything": w(n)},
    },
    "an average in the optimizer": lambda m, n: {
        "params": w(m),
        "opt_state": {
            **adam(n),
            "1": {"count": n, "ema_params": w(m)},
            "2": {"count": n, "ema": w(n)},
        },
    },
    "the model in the optimizer": lambda m, n: {"optimizer": {"model": w(m), "opt_state": adam(n)}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_models_are_averaged_and_the_rest_is_copied(layout):
    found, expected = same(lambda n: LAYOUTS[layout](n, n)), LAYOUTS[layout](2, 3)
    assert found.pop("name", None) == expected.pop("name", None)
    chex.assert_trees_all_equal(found, expected)
    assert jax.tree.map(type, found) == jax.tree.map(type, expected)


def test_an_item_alone_is_averaged():
    found = same(lambda n: LAYOUTS["two models"](n, n), item="g")
    chex.assert_trees_all_equal(found["g"], LAYOUTS["two models"](2, 3)["g"])
    chex.assert_trees_all_equal(found["d"], LAYOUTS["two models"](3, 3)["d"])


def test_a_model_that_only_some_inputs_have_is_refused():
    with pytest.raises(ValueError, match="'head/w' is float32.2. in step_1 but missing in step_3"):
        same(lambda n: {"params": w(n), "step": n} | ({"head": w(n)} if n == 1 else {}))
    with pytest.raises(ValueError, match="no weights to average"):
        same(lambda n: {"opt_state": adam(n)})


def test_a_train_state_restores(tmp_path):
    tracker = posthoc.Tracker(tmp_path / "snapshots")
    tx = optax.named_chain(
        ("adam", optax.adam(0.1)),
        ("ema", ema_jax.ema(0.9, compensated=True, mask=select(exclude="*/bias"))),
        ("posthoc", tracker.transform),
    )
    first = trained(on_mesh(make_state(tx, ema_name="ema"), 2), 2)
    last = trained(first, 2)
    paths = saved(tmp_path / "a", first), saved(tmp_path / "b", last)
    assert any(x.any() for x in jax.tree.leaves(last.opt_state["ema"].ema_residual))

    def restored(name, *flags):
        assert main(["average", *map(str, paths), "--format=same", "-o", name, *flags]) == 0
        return ocp.StandardCheckpointer().restore(tmp_path / name, last)

    state = restored("out")
    chex.assert_trees_all_equal(state.variables, mean([first.variables, last.variables]))
    chex.assert_trees_all_equal(
        state.ema_variables, mean([first.ema_variables, last.ema_variables])
    )
    assert not any(x.any() for x in jax.tree.leaves(state.opt_state["ema"].ema_residual))
    for kept in (lambda s: s.step, *(lambda s, k=k: s.opt_state[k] for k in ("adam", "posthoc"))):
        chex.assert_trees_all_equal(kept(state), kept(last))
    assert trained(state, 1).step == 5

    state = restored("ema", "--ema")
    expected = mean([first.ema_variables, last.ema_variables])
    chex.assert_trees_all_equal(state.variables, state.ema_variables, expected)

    checkpoint.write_average("copy", paths[1:], format="same")
    chex.assert_trees_all_equal(ocp.StandardCheckpointer().restore(tmp_path / "copy", last), last)


def test_nnx_restores_with_its_keys(tmp_path):
    model, tree, history = nnx_models.train_and_save(tmp_path)
    checkpoint.write_average("out", ["a", "b"], format="same")
    restored = ocp.StandardCheckpointer().restore(tmp_path / "out", tree)
    chex.assert_trees_all_equal(restored["optimizer"], tree["optimizer"])
    nnx.update(model, restored["model"])
    chex.assert_trees_all_equal(nnx_models.values(model), mean(history))


def test_dtype_casts_the_models_alone(tmp_path):
    paths = [saved(tmp_path / f"{n}", {"params": w(n), "opt_state": adam(n)}) for n in (1, 3)]
    checkpoint.write_average("out", paths, format="same", dtype="bfloat16")
    tree = ocp.PyTreeCheckpointer().restore(tmp_path / "out")
    chex.assert_trees_all_equal(tree["params"]["w"], np.full(2, 2, jnp.bfloat16), strict=True)
    chex.assert_trees_all_equal(tree["opt_state"], adam(3), strict=True)


@pytest.mark.parametrize(
    ("shape", "stored", "expected"),
    [
        ((8, 8), (4, 8), (4, 8)),  # Small enough as it is.
        ((100, 8), (100, 8), (8, 8)),
        ((40, 8), (20, 8), (5, 8)),  # It divides the shards.
        ((20_014,), (10_007,), (10_007,)),  # A prime, where a chunk of 1 would be absurd.
    ],
)
def test_large_chunks_are_cut_along_their_grid(monkeypatch, shape, stored, expected):
    monkeypatch.setattr(zarr_writing, "CHUNK", 64)
    assert zarr_writing._smaller_chunk(shape, stored, grow=False) == expected


def pruned(n):
    return {"params": {"w": np.float32([n]), "keep": np.float32([n > 2, n < 2])}, "step": n}


def test_a_mask_takes_leaves_from_the_last(capsys):
    paths, expected = write(pruned), pruned(3)["params"] | {"w": np.float32([2])}
    for mask in (select(exclude="keep"), {"w": True, "keep": False}):
        chex.assert_trees_all_equal(checkpoint.average(paths, mask=mask), expected)
        chex.assert_trees_all_equal(checkpoint.average(paths, mask=mask, like=expected), expected)
    for flags in ("--exclude=keep", "--exclude=*/keep --format=same"):
        assert main(["average", *paths, "-o", "out", *flags.split()]) == 0
        chex.assert_trees_all_equal(checkpoint.load("out"), expected)
    assert main(["average", *paths, "-o", "other", "--exclude=kep"]) == 1
    assert "'kep' matches no leaf" in capsys.readouterr().err


def test_a_dry_run_shows_the_plan_and_writes_nothing(capsys):
    write(lambda n: {"params": w(n), "opt_state": adam(n)})
    assert main(["average", ".", "--all", "--format=same", "--dry-run", "-o", "new/out"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["params", "weights", "averaged", "1", "8"] in [row[:5] for row in rows]
    assert "opt_state optimizer of params copied 3 24".split() in [row[:7] for row in rows]
    assert " ".join(rows[-1]) == "Would write new/out, the average of step_1, step_3"
    assert main(["average", ".", "--all", "--dry-run", "-o", "step_1"]) == 1
    assert sorted(os.listdir()) == ["step_1", "step_3"]


def test_one_model_may_leave_out_only_its_mirrors(capsys):
    state = {"step": 1, "params_ema": w(0), "old": w(0)}
    assert checkpoint.average(write(lambda n: {"params": w(n), **state}))["w"][0] == 2
    paths = write(lambda n: {"state": {"params": w(n), "head": {"b": np.ones(3)}, **state}})
    command = ["average", *paths, "-o", "out"]
    assert main([*command, *advice(capsys, command, "--item")]) == 0
    chex.assert_trees_all_equal(checkpoint.load("out"), w(2))


def test_schedule_free_is_refused(tmp_path):
    tx = optax.contrib.schedule_free_sgd(0.1)
    path = saved(tmp_path / "c", {"params": w(1), "opt_state": tx.init(w(1))})
    for call in (checkpoint.average, lambda x: checkpoint.write_average("out", x, format="same")):
        with pytest.raises(ValueError, match="schedule_free_eval_params.*item='params'"):
            call([path])
    chex.assert_trees_all_equal(checkpoint.average([path], item="params"), w(1))


@pytest.mark.parametrize("name", ["x.pt", "x.ckpt", "x.weights.h5", "x.keras", "x.eqx", "x.zarr"])
def test_a_name_that_promises_another_format_is_refused(name):
    for call in (
        lambda: checkpoint.save(name, w(1)),
        lambda: checkpoint.write_average(name, write(w)),
    ):
        with pytest.raises(ValueError, match=f"{name} would hold safetensors"):
            call()
        assert not os.path.exists(name)


def test_an_explicit_format_wins_over_the_suffix():
    checkpoint.write_average("x.npz", write(w), format="msgpack")
    assert serialization.msgpack_restore(pathlib.Path("x.npz").read_bytes())["w"][0] == 2
    with pytest.raises(ValueError, match="'keras' takes its layout from the last input"):
        checkpoint.write_average("x.keras", write(w), format="keras")
    with pytest.raises(ValueError, match="`format` must be.*'same'"):
        checkpoint.write_average("x", write(w), format="pickle")


def test_every_tensor_that_is_written_is_aligned():
    sizes = {"a": "i1", "b": "f8", "c": jnp.bfloat16, "d": "f4"}
    for length in range(1, 9):  # Headers of every length modulo 8.
        checkpoint.save(
            "x",
            {key * length: np.ones(3, dtype) for key, dtype in sizes.items()}
            | {"z" * length: True},
        )
        content = pathlib.Path("x").read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        for key, entry in json.loads(content[8:start]).items():
            assert (start + entry["data_offsets"][0]) % np.dtype(
                sizes.get(key[0], bool)
            ).itemsize == 0


def test_a_file_that_is_not_our_output_needs_force(capsys):
    command = ["average", *write(w), "-o", "out.safetensors"]
    checkpoint.save("out.safetensors", w(9))
    assert main(command) == 1
    assert "--force" in capsys.readouterr().err
    assert checkpoint.load("out.safetensors")["w"][0] == 9
    assert main([*command, "--force"]) == main(command) == 0
    assert checkpoint.load("out.safetensors")["w"][0] == 2


def test_a_leaf_that_one_input_lacks_is_refused_with_advice_that_works(capsys):
    checkpoint.save("base", {"h.0.attn.bias": np.ones(2), **w(1)})
    checkpoint.save("tuned", w(3))
    command = "average base tuned -o out".split()
    assert main([*command, *advice(capsys, command, "--exclude")]) == 0
    chex.assert_trees_all_equal(checkpoint.load("out"), w(2))


def test_swins_table_of_indexes_is_no_quantised_weight():
    def attention(n):
        return {"logit_scale": np.float32([n]), "relative_position_index": np.eye(4, dtype="i8")}

    chex.assert_trees_all_equal(checkpoint.average(write(attention)), attention(2))
