"""What every format must do, checked against its own library in both directions."""

import os
import pathlib
import shutil

import jax
import numpy as np
import pytest

from ema_jax import checkpoint, posthoc, schedules
from ema_jax._files.checkpoints import open_checkpoint
from ema_jax._files.formats import FOLDER, FORMATS
from ema_jax._files.mix import jobs, mix
from ema_jax.cli import main
from tests.libraries import LIBRARIES, Safetensors, state

CASES = [(name, library) for name, libraries in LIBRARIES.items() for library in libraries]


class Run:
    def __init__(self, folder, name, library):
        self.folder, self.name, self.library = folder, name, library
        self.paths = [folder / f"step_{step}{library.suffix}" for step in (1, 2, 3)]
        for step, path in enumerate(self.paths, 1):
            library.save(path, step)
        self.weights, self.optimizers = zip(*map(library.load, self.paths), strict=True)

    def mean(self, shares):
        return [
            np.tensordot(shares, np.float64(each), 1).astype(each[0].dtype)
            for each in zip(*map(jax.device_get, self.weights), strict=True)
        ]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: type(case[1]).__name__)
def run(request, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("run"), *request.param)


def assert_same_arrays(found, expected):
    """In any order, since each library has its own."""

    def listed(arrays):
        return sorted((x.shape, str(x.dtype), np.asarray(x).tobytes()) for x in arrays)

    assert listed(jax.tree.leaves(found)) == listed(expected)


def test_every_format_is_covered():
    assert {format.name for format in (*FORMATS, FOLDER)} == set(LIBRARIES)


def test_it_is_recognised_by_its_content(run):
    copy = shutil.copytree if run.paths[0].is_dir() else shutil.copy
    assert open_checkpoint(copy(run.paths[0], "renamed.pt")).stored.format.name == run.name


def test_load_and_average_give_the_weights(run):
    assert_same_arrays(checkpoint.load(run.paths[0]), run.weights[0])
    mean = checkpoint.average(checkpoint.steps(run.folder), [2, 1, 1])
    assert_same_arrays(mean, run.mean([0.5, 0.25, 0.25]))


@pytest.mark.parametrize("piece", [None, 2])
def test_the_library_loads_the_same_format(run, monkeypatch, piece):
    if piece:
        monkeypatch.setattr(jobs, "PIECE", piece)
        monkeypatch.setattr(mix, "SMALL", 0)
    output = f"out{run.library.suffix}"
    assert main(["average", str(run.folder), "--last=2", "--format=same", "-o", output]) == 0
    weights, optimizer = run.library.load(output)
    for found, expected in zip(weights, run.mean([0, 0.5, 0.5]), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert_same_arrays(optimizer, run.optimizers[-1])


def test_rebuild_writes_the_same_format(run, capsys):
    output = f"out{run.library.suffix}"
    flags = ["--swa=0.67", "--format=same", "-o", output]
    if run.name in ("eqx", "h5", "keras"):
        del flags[1]  # The suffix is enough.
    assert main(["rebuild", str(run.folder), *flags]) == 0
    assert "Replaced" in capsys.readouterr().out
    weights, optimizer = run.library.load(output)
    for found, expected in zip(weights, run.mean([0, 0.5, 0.5]), strict=True):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(np.float64(found), np.float64(expected), rtol=2**-7)
    assert_same_arrays(optimizer, run.optimizers[-1])


def test_the_other_calls_take_it(run, capsys):
    assert main(["inspect", str(run.folder)]) == 0
    assert "averaged" in capsys.readouterr().out
    soup = checkpoint.soup(run.paths[1:], lambda _: 0)
    assert_same_arrays(soup.params, run.mean([0, 0.5, 0.5]))
    rebuilt = posthoc.rebuild(run.folder, schedules.constant(0)).params
    assert_same_arrays(rebuilt, [np.float32(x) for x in run.weights[-1]])


def test_a_cut_file_is_named_and_nothing_is_written(run, capsys):
    is_folder = run.paths[0].is_dir()
    cut = pathlib.Path((shutil.copytree if is_folder else shutil.copy)(run.paths[0], "cut"))
    for file in [x for x in cut.rglob("*") if x.is_file()] if is_folder else [cut]:
        os.truncate(file, file.stat().st_size * 2 // 3)
    assert main(["average", "cut", str(run.paths[1]), "--format=same", "-o", "out"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "error: " in line and "cut" in line and "again" in line.replace("copy", "again")
    assert os.listdir() == ["cut"]


@pytest.mark.parametrize("call", ["load", "write"])
def test_an_input_that_is_replaced_during_the_read_is_refused(run, monkeypatch, call):
    """The trainer saves again after the first piece."""
    path = pathlib.Path(f"live{run.library.suffix}")
    run.library.save(path, 1)
    run.library.save(f"next{run.library.suffix}", 101)
    os.utime(path, (0, 0))  # The clock may not have moved between the two.
    sum_piece = mix.Mix._sum

    def replacing_once(*arguments):
        result = sum_piece(*arguments)
        if not os.path.exists("old"):
            path.rename("old")
            os.rename(f"next{run.library.suffix}", path)
        return result

    monkeypatch.setattr(mix.Mix, "_sum", replacing_once)
    with pytest.raises(ValueError, match="replaced or removed while it was read|was changing"):
        if call == "load":
            checkpoint.load(path)
        else:
            checkpoint.write_average("out", [path, run.paths[2]], format="same")
    assert not os.path.exists("out")


@pytest.mark.parametrize("name", ["safetensors", "msgpack", "npz", "orbax", "zarr"])
def test_one_model_in_another_format(name):
    library = LIBRARIES[name][0]
    for step in (1, 2):
        Safetensors().save(f"{step}.safetensors", step)
    output = pathlib.Path(f"out{library.suffix}").absolute()
    format = None if library.suffix else name
    checkpoint.write_average(output, checkpoint.steps("."), item="params", format=format)
    expected = jax.tree.map(
        lambda a, b: np.float64([a, b]).mean(0).astype(a.dtype),
        *(state(n)["params"] for n in (1, 2)),
    )
    found = library.read(output)
    assert found.keys() == expected.keys()
    assert_same_arrays(found, jax.tree.leaves(expected))
