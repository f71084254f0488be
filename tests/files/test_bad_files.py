"""Files that are not read are named, and archives are read within limits."""

import gzip
import io
import json
import os
import pathlib
import pickle
import re
import zipfile

import chex
import equinox as eqx
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
from flax import serialization
from safetensors import safe_open
from safetensors.numpy import save_file

from ema_jax import checkpoint, posthoc
from ema_jax._files.formats import safetensors
from ema_jax._files.storage import archives
from ema_jax.cli import main
from tests.libraries import KerasModel, KerasWeights, Orbax, Zarr


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".pt", zipped({"a/data.pkl": b"", "a/data/0": b""}), "a PyTorch pickle.*safetensors"),
        (".bin", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "a PyTorch pickle"),
        (".pkl", pickle.dumps({"w": 1}), "a pickle"),
        (".gguf", b"GGUF\3\0\0\0", "GGUF"),
        (".onnx", b"\x08\x07", "ONNX"),
        (".data-00000-of-00001", b"\0", "TensorFlow"),
        (".weights.json", b"{}", "max_shard_size"),
        (".tar.gz", gzip.compress(b"x"), "Unpack it"),
        (".safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (".safetensors", b"<!DOCTYPE html>", "a web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_is_not_read_is_named(capsys, suffix, content, message):
    for name in (f"files/step_1{suffix}", f"folders/checkpoint-1/model{suffix}"):
        pathlib.Path(name).parent.mkdir(parents=True)
        pathlib.Path(name).write_bytes(content)
    for path in (f"files/step_1{suffix}", "folders/checkpoint-1"):
        with pytest.raises(ValueError, match=message):
            checkpoint.load(path)
    for run in ("files", "folders"):
        with pytest.raises(ValueError, match=message):
            posthoc.rebuild(run, 0.9)
        assert main(["average", run, "--last=1", "-o", "out"]) == 1
        assert "another format" in capsys.readouterr().err


class Explosive:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled():
    np.savez("a.npz", w=np.ones(1), other=np.array([Explosive()]))
    with open("a.eqx", "wb") as file:
        np.save(file, np.array([Explosive()]))
    for name in ("a.npz", "a.eqx"):
        with pytest.raises(ValueError, match="is a pickle"):
            checkpoint.load(name)
    assert not os.path.exists("unpickled")


def test_bytes_of_no_type_are_refused():
    np.savez("a.npz", w=np.ones(2, jnp.float8_e4m3fn))
    with pytest.raises(ValueError, match=r"'w.npy' in a.npz has the type \|V1"):
        checkpoint.load("a.npz")
    checkpoint.save("b", {"w": np.ones(2, jnp.float8_e4m3fn)})
    with pytest.raises(ValueError, match="cannot hold 'w'"):
        checkpoint.write_average("b.npz", ["b"])


def test_an_npz_keeps_its_text_and_may_be_big_endian():
    for n in (1, 3):
        np.savez(f"{n}.npz", w=np.full(2, n, ">f4"), note="x" * n, empty=np.zeros((0, 2)))
    checkpoint.write_average("out.npz", ["1.npz", "3.npz"], format="same")
    with np.load("out.npz") as file:
        assert (file["w"].tolist(), file["note"], file["empty"].shape) == ([2, 2], "xxx", (0, 2))


def test_the_limits_of_an_archive(monkeypatch):
    np.savez_compressed("zeros.npz", a=np.zeros(100_000), b=np.zeros(1))
    with h5py.File("hollow.h5", "w") as file:
        file.create_dataset("w", (1 << 40,), "f4", chunks=(1024,))
    with pytest.raises(ValueError, match="would unpack to 4,398,046,511,104 bytes"):
        checkpoint.load("hollow.h5")
    monkeypatch.setattr(archives, "MAX_UNPACKED", 1000)
    with pytest.raises(ValueError, match="would unpack to 800,"):
        checkpoint.load("zeros.npz")
    monkeypatch.setattr(archives, "MAX_MEMBERS", 1)
    with pytest.raises(ValueError, match="2 members, and the limit is 1"):
        checkpoint.load("zeros.npz")


def test_hdf5_that_was_repacked_is_read_and_links_are_not():
    for n in (1, 3):
        with h5py.File(f"{n}.weights.h5", "w") as file:
            file.create_dataset(
                "a/w", data=np.full((4, 4), n, "f4"), compression="gzip", chunks=(2, 4)
            )
            file["a/words"] = ["x", f"{n}"]
    checkpoint.write_average("out.weights.h5", ["1.weights.h5", "3.weights.h5"])
    with h5py.File("out.weights.h5", "r+") as file:
        assert (file["a/w"][...] == 2).all() and file["a/words"][1] == b"3"
        file["b"] = h5py.ExternalLink("1.weights.h5", "a")
    with pytest.raises(ValueError, match="'b' in out.weights.h5 is a link"):
        checkpoint.load("out.weights.h5")


def test_equinox_models_come_back_by_the_order_of_their_leaves():
    models = [eqx.nn.MLP(2, 2, 3, 6, key=jax.random.key(n)) for n in range(2)]  # Over ten leaves.
    for n, model in enumerate(models):
        eqx.tree_serialise_leaves(f"{n}.eqx", model)
    assert eqx.tree_equal(checkpoint.load("1.eqx", like=models[0]), models[1])
    with pytest.warns(UserWarning, match="Adam's moments"):
        beyond = checkpoint.average(["0.eqx", "1.eqx"], [-1, 2], like=models[0])
    weights = [np.float64(model.layers[-1].weight) for model in models]
    np.testing.assert_allclose(beyond.layers[-1].weight, 2 * weights[1] - weights[0], rtol=1e-7)
    with pytest.raises(ValueError, match="holds 14 arrays and numbers, but `like` has 2"):
        checkpoint.load("0.eqx", like=models[0].layers[0])


def test_a_missing_chunk_is_not_taken_for_zeros(tmp_path):
    Zarr().write(tmp_path / "zarr", {"w": np.ones(2, "f4")})
    checkpoint.write_average("orbax", ["zarr"], format="orbax")
    for name in ("zarr", "orbax"):
        (tmp_path / name / "w/0").unlink()
        with pytest.raises(ValueError, match="cannot read.*missing"):
            checkpoint.load(name)


def test_the_msgpack_file_of_a_very_old_orbax_is_not_taken_for_the_model():
    pathlib.Path("c").mkdir()
    tree = {"b": np.ones(1), "w": "PLACEHOLDER://w"}
    pathlib.Path("c/checkpoint").write_bytes(serialization.msgpack_serialize(tree))
    with pytest.raises(ValueError, match="part of an Orbax checkpoint"):
        checkpoint.load("c")


def test_a_name_cannot_lead_out_of_the_output():
    checkpoint.save("a", {"..": {"..": {"w": np.ones(1)}}})
    with pytest.raises(ValueError, match="cannot be a file's"):
        checkpoint.write_average("deep/out", ["a"], format="zarr")
    assert sorted(map(str, pathlib.Path().rglob("*"))) == ["a"]


@pytest.mark.parametrize(("module", "name"), [(tensorstore, "open"), (safetensors, "Packed")])
def test_a_fault_in_code_is_not_called_damage(tmp_path, monkeypatch, module, name):
    def gone(*_, **__):
        raise AttributeError("This call has been removed.")

    Orbax().write(tmp_path / "a", {"w": np.ones(1)})
    checkpoint.save("b", {"w": np.ones(1)})
    monkeypatch.setattr(module, name, gone)
    with pytest.raises(AttributeError, match="removed"):
        checkpoint.average(["a", "b"])


def test_a_flipped_byte_in_an_archive_is_never_a_wrong_number_or_a_traceback():
    for save in (np.savez, np.savez_compressed):
        save("a.npz", w=np.ones(4, "f4"))
        content = pathlib.Path("a.npz").read_bytes()
        for index in range(len(content)):
            flipped = bytes([content[index] ^ 0x40])
            pathlib.Path("b").write_bytes(content[:index] + flipped + content[index + 1 :])
            try:
                assert all((x == 1).all() for x in checkpoint.load("b").values())
            except (ValueError, OSError) as error:
                assert re.search(r"\bb\b", str(error)), error


def test_keras_models_that_are_quantised():
    import keras

    for name, value in (("a", -1), ("b", 1)):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
        model.set_weights([np.full((2, 2), value, "f4"), np.zeros(2, "f4")])
        model.layers[0].quantize("int8")
        model.save_weights(f"{name}.weights.h5")
    with pytest.raises(ValueError, match="quantised, as int8.*Dequantise"):
        checkpoint.write_average("out.weights.h5", ["a.weights.h5", "b.weights.h5"])
    with pytest.raises(ValueError, match="Drop --dtype"):
        checkpoint.write_average("out.weights.h5", ["a.weights.h5"], dtype="bfloat16")


def test_a_keras_model_gives_a_file_of_weights():
    KerasModel().save("a.keras", 1)
    expected = KerasModel().load("a.keras")
    checkpoint.write_average("out.weights.h5", ["a.keras"])
    chex.assert_trees_all_equal(KerasWeights().load("out.weights.h5"), expected)


def test_a_format_of_one_file_is_not_written_to_a_folders_name():
    checkpoint.save("a", {"w": np.ones(1)})
    with pytest.raises(ValueError, match="names a folder, but msgpack is one file"):
        checkpoint.write_average("out/", ["a"], format="msgpack")


def test_casting_an_equinox_model_spares_its_settings():
    model = eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=jax.random.key(0)), eqx.nn.Dropout(0.1)])
    eqx.tree_serialise_leaves("a.eqx", model)
    checkpoint.write_average("out.eqx", ["a.eqx"], dtype="bfloat16")
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if eqx.is_array(x) else x, model)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves("out.eqx", narrow), narrow)


@pytest.mark.parametrize(("save", "kind"), [(np.savez, 0), (np.savez_compressed, 8)])
def test_an_npz_keeps_its_compression(save, kind):
    save("a.npz", w=np.ones(2))
    checkpoint.write_average("out.npz", ["a.npz"], format="same")
    with zipfile.ZipFile("out.npz") as archive:
        assert archive.getinfo("w.npy").compress_type == kind


def test_flaxs_complex_scalars():
    for n in (1, 3):
        tree = {"z": n + 1j, "y": np.complex64(n * 1j)}
        pathlib.Path(f"{n}").write_bytes(serialization.msgpack_serialize(tree))
    checkpoint.write_average("out", ["1", "3"], format="same")
    found = serialization.msgpack_restore(pathlib.Path("out").read_bytes())
    assert found == {"z": 2 + 1j, "y": 2j} and type(found["z"]) is complex


@pytest.mark.parametrize(("code", "size"), [("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6)])
def test_tensors_of_less_than_a_byte_are_copied(code, size):
    def entry(dtype, shape, start, stop):
        return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}

    header = {"w": entry("F32", [1], 0, 4), "q": entry(code, [2, 4], 4, 4 + size)}
    text = json.dumps(header).encode()
    for name, value, packed in (("a", 1, b"x"), ("b", 3, b"x"), ("c", 3, b"y")):
        content = (
            len(text).to_bytes(8, "little") + text + np.float32(value).tobytes() + packed * size
        )
        pathlib.Path(name).write_bytes(content)
    checkpoint.write_average("out", ["a", "b"])
    content = pathlib.Path("out").read_bytes()
    assert json.loads(content[8 : -4 - size])["q"] == header["q"]
    assert content.endswith(np.float32(2).tobytes() + b"x" * size)
    with pytest.raises(ValueError, match=f"'q' is {code}.*can only be copied, and differs"):
        checkpoint.write_average("out", ["a", "c"])
    with pytest.raises(ValueError, match="cannot hold 'q'"):
        checkpoint.write_average("out.msgpack", ["a", "b"])


def test_metadata_that_is_not_text_becomes_text():
    tensor = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
    header = json.dumps({"__metadata__": {"step": 5}, "w": tensor}).encode()
    pathlib.Path("a").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    checkpoint.write_average("out.safetensors", ["a"])
    with safe_open("out.safetensors", "numpy") as file:
        assert file.metadata()["step"] == "5"


@pytest.mark.parametrize("target", ["nowhere", "latest"])
def test_a_link_that_leads_nowhere_is_no_part_of_a_run(target):
    checkpoint.save("run/step_1.safetensors", {"w": np.ones(1)})
    os.symlink(target, "run/latest")
    assert list(checkpoint.steps("run")) == [1]


def deep_msgpack(path):
    path.write_bytes(b"\x81\xa1a" * 300 + b"\x01")


def deep_key(path):
    checkpoint.save(path, {".".join("a" * 5000): np.ones(1)})


def deep_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_group("/".join("a" * 1200))["w"] = np.ones(1)


@pytest.mark.parametrize("make", [deep_msgpack, deep_key, deep_hdf5])
def test_nesting_past_the_limit(tmp_path, make):
    make(tmp_path / "deep")
    with pytest.raises(ValueError, match="deep is nested past the limit of 100"):
        checkpoint.load("deep")


def test_a_shape_that_no_array_can_have():
    header = json.dumps({"w": {"dtype": "F32", "shape": [0, 2**70], "data_offsets": [0, 0]}})
    pathlib.Path("huge").write_bytes(len(header).to_bytes(8, "little") + header.encode())
    with pytest.raises(ValueError, match="huge"):
        checkpoint.load("huge")


@pytest.mark.parametrize("record", ["[1]", '{"version": 1, "inputs": 3, "entries": [[]]}'])
def test_a_record_of_the_wrong_types(record):
    pathlib.Path("out").mkdir()
    save_file({"w": np.ones(1)}, "out/model.safetensors", {"ema_jax": record})
    checkpoint.save("a", {"w": np.ones(1)})
    assert main(["inspect", "out"]) in (0, 1)  # And no traceback.
    assert main(["average", "a", "-o", "out/", "--force"]) == 1
