import pickle
import tracemalloc
from unittest.mock import ANY

import chex
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from ema_jax import checkpoint
from ema_jax.cli import main
from tests.checkpoints import model, write_shards


def test_weights_dtypes_and_metadata():
    for n in (0, 4, 8):
        save_file(model(n), f"{n}.safetensors", {"format": "pt", "n": str(n)})
    files = ["0.safetensors", "4.safetensors", "8.safetensors"]
    chex.assert_trees_all_equal(
        checkpoint.average(files), model(4) | {"count": model(8)["count"]}, strict=True
    )
    assert main(["average", *files, "--weights", "3", "1", "0", "-o", "out.safetensors"]) == 0
    expected = model(1) | {"count": model(8)["count"]}
    chex.assert_trees_all_equal(load_file("out.safetensors"), expected, strict=True)
    with safetensors.safe_open("out.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt", "n": "8", "ema_jax": ANY}


def test_fp8_and_complex():
    for n in (1, 3):
        save_file({"a": np.full(2, n, jnp.float8_e4m3fn), "z": np.full(2, n * 1j, "c8")}, f"{n}")
    expected = {"a": np.full(2, 2, jnp.float8_e4m3fn), "z": np.full(2, 2j, "c8")}
    chex.assert_trees_all_equal(checkpoint.average(["1", "3"]), expected, strict=True)


@pytest.mark.parametrize(
    "pattern",
    ["epoch{0}-loss0.{1}", "step_{0}", "v2-epoch={0}", "step={0}-loss=0.{1}"],
)
def test_the_last_of_a_folder_in_numeric_order(tmp_path, pattern):
    for n in (2, 9, 10, 30):
        save_file(model(n), pattern.format(n, 99 - n) + ".safetensors")
    save_file(model(99), "best.safetensors")
    (tmp_path / "._step_99.safetensors").write_bytes(b"a macOS sidecar")
    assert main(["average", ".", "--last", "2", "-o", "out.safetensors"]) == 0
    assert load_file("out.safetensors")["w"][0] == 20


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sharded_models(tmp_path, encoding):
    for n in (8, 10, 12):
        write_shards(tmp_path / f"checkpoint-{n}", n, encoding)
    assert main(["average", ".", "--last", "2", "-o", "out"]) == 0
    assert main(["average", "checkpoint-10", "checkpoint-12", "-o", "one.safetensors"]) == 0
    expected = model(11) | {"count": model(12)["count"]}
    chex.assert_trees_all_equal(checkpoint.load("out"), load_file("one.safetensors"), expected)
    assert set(load_file("out/model-00002-of-00002.safetensors")) == {"brain", "count"}


def test_memory_does_not_grow_with_the_files():
    save_file({f"w{i}": np.ones(100_000, np.float32) for i in range(4)}, "w")

    def peak(files):
        tracemalloc.start()
        checkpoint.average(["w"] * files)
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    # Each file's listing takes about 5 kB. One more array in memory would take 400 kB.
    assert peak(20) < peak(2) + 200_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a missing\x1b[2J", r"no file missing\x1b[2J"),
        ("a cut", "cut is not a whole safetensors file"),
        ("a empty", "empty is not a whole"),
        ("a pickled", "another format"),
        ("a fewer", "'w' is float32[2] in a but missing in fewer"),
        ("a longer", "but float32[3] in longer"),
        ("a a --weights 1", "do not suit 2 models"),
        ("a a --weights 1 nan", "finite"),
        ("a a --weights 1 -1", "a sum above 0"),
        ("a a -o link", "also an input"),
        ("shards shards -o shards/model-00001-of-00002.safetensors", "also an input"),
        ("shards shards -o pairs", "folder that exists"),
        ("shards holed", "no file holed/model-00002"),
        ("a escape.json", "not a safetensors index"),
        ("pairs", "--last"),
        ("pairs --last 1", "several series"),
        ("unclear --last 1", "is unclear"),
        ("shards --last 2", "holds 0 checkpoints"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(tmp_path, capsys, arguments, message):
    save_file(model(1), "a")
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "cut").write_bytes((tmp_path / "a").read_bytes()[:-1])
    (tmp_path / "empty").touch()
    (tmp_path / "pickled").write_bytes(pickle.dumps(model(1)))
    (tmp_path / "escape.json").write_text('{"weight_map": {"w": "../a"}}')
    save_file({key: x for key, x in model(1).items() if key != "w"}, "fewer")
    save_file(model(1) | {"w": np.ones(3, np.float32)}, "longer")
    write_shards(tmp_path / "shards", 1)
    write_shards(tmp_path / "holed", 1)
    (tmp_path / "holed/model-00002-of-00002.safetensors").unlink()
    for name in ("pairs/1.ema", "pairs/1.original", "unclear/1-9", "unclear/2-8"):
        checkpoint.save(f"{name}.safetensors", model(1))

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    assert main(["average", "-o", "out.safetensors", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert contents() == before


@pytest.mark.network
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "timm/resnet18.a1_in1k"])
def test_published_weights(name):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(name, "model.safetensors")
    published = load_file(path)
    save_file({key: np.asarray(x * 3) for key, x in published.items()}, "tripled")
    assert main(["average", "tripled", path, "-o", "out.safetensors"]) == 0
    for key, mean in load_file("out.safetensors").items():
        factor = 2 if mean.dtype.kind == "f" else 1
        np.testing.assert_allclose(
            mean, published[key] * factor, rtol=2e-7, atol=1e-44, strict=True
        )


@pytest.mark.parametrize(("key", "value"), [("w", np.nan), ("brain", np.inf)])
def test_a_diverged_input_is_named(key, value):
    save_file(model(0), "good.safetensors")
    save_file(model(0) | {key: np.full_like(model(0)[key], value)}, "bad.safetensors")
    with pytest.raises(ValueError, match=f"'{key}'.* in bad.safetensors"):
        checkpoint.average(["good.safetensors", "bad.safetensors"])
