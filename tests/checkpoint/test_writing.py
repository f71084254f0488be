"""Nothing is lost: where and how a file is written."""

import os
import pathlib
import signal
import subprocess
import sys

import numpy as np
import pytest
from flax import serialization

from ema_jax import checkpoint, posthoc
from ema_jax.cli import main
from tests.checkpoint.test_orbax import saved
from tests.models import make_state

ONE = {"w": np.ones((), np.float32)}


@pytest.mark.parametrize("output", ["new/../a.safetensors", "./a.safetensors", "c/x", "c", "hard"])
def test_an_input_is_never_written_over(tmp_path, output):
    checkpoint.save("a.safetensors", ONE)
    os.link("a.safetensors", "hard")
    with pytest.raises(ValueError, match="also an input"):
        checkpoint.write_average(output, ["a.safetensors", saved(tmp_path / "c", ONE)])
    assert not os.path.exists("new")


@pytest.mark.parametrize(
    "write", [lambda x: checkpoint.save(x, ONE), lambda x: checkpoint.write_average(x, ["a"])]
)
def test_links_permissions_and_home(tmp_path, monkeypatch, write):
    checkpoint.save("a", ONE)
    (tmp_path / "blob").write_text("cached")
    (tmp_path / "link").symlink_to("blob")
    (tmp_path / "private").touch(0o600)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("link", "private", "~/x"):
        write(name)
        assert checkpoint.load(name) == ONE
    assert (tmp_path / "blob").read_text() == "cached"
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "home/x").stat().st_mode == (tmp_path / "blob").stat().st_mode


@pytest.mark.parametrize("url", ["memory://b/x.safetensors", pathlib.Path("s3://b/x")])
def test_other_schemes_are_refused(url):
    for call in (
        lambda x: checkpoint.save(x, ONE),
        checkpoint.load,
        checkpoint.steps,
        posthoc.Tracker,
    ):
        with pytest.raises(ValueError, match=":// is not supported"):
            call(url)
    assert os.listdir() == []


def test_a_folder_is_no_name_for_a_file():
    with pytest.raises(ValueError, match="is a folder"):
        checkpoint.export("folder/", make_state())
    with pytest.raises(IsADirectoryError, match="is a folder"):
        checkpoint.save("folder/", ONE)
    assert os.listdir() == []


def test_an_unreadable_input_gives_the_true_cause(monkeypatch, capsys):
    def denied(path, *_):
        raise PermissionError(13, "Permission denied", str(path))

    checkpoint.save("a", ONE)
    monkeypatch.setattr(pathlib.Path, "open", denied)  # Permissions do not bind root.
    assert main(["average", "a", "-o", "b"]) == 1
    assert "Permission denied: 'a'" in capsys.readouterr().err


@pytest.mark.parametrize(("output", "format"), [("out/", "safetensors"), ("out", "orbax")])
def test_a_refusal_half_way_leaves_nothing(output, format):
    checkpoint.save("a", ONE)
    checkpoint.save("b", {"w": np.float32("nan")})
    with pytest.raises(ValueError, match="NaN"):
        checkpoint.write_average(output, ["a", "b"], format=format)
    assert sorted(os.listdir()) == ["a", "b"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-o out", "-o out/", "-o out --format orbax"])
def test_a_rerun_clears_a_killed_runs_draft(flags):
    checkpoint.save("a", ONE)
    program = "import os, ema_jax.cli as c; os.fsync = lambda _: os.kill(os.getpid(), 9); c.main()"
    command = ["average", "a", *flags.split()]
    assert subprocess.run([sys.executable, "-c", program, *command]).returncode == -signal.SIGKILL
    assert [name[0] for name in sorted(os.listdir())] == [".", "a"]
    assert main(command) == 0
    assert sorted(os.listdir()) == ["a", "out"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("flags", ["-o out", "-o out --format orbax"])
def test_memory_is_bounded(flags):
    tree = {"w": np.ones((2, 85_000_000), np.float32)}  # Each input, and each row, is too large.
    checkpoint.save("a", tree)
    pathlib.Path("b").write_bytes(serialization.to_bytes(tree))
    program = (
        "import ema_jax.cli as c; assert not c.main(); print(open('/proc/self/status').read())"
    )
    command = [sys.executable, "-c", program, "average", "a", "b", *flags.split()]
    status = subprocess.check_output(command, text=True)
    assert int(status.partition("VmHWM:")[2].split()[0]) * 1024 < 600e6
    assert (checkpoint.load("out")["w"] == 1).all()
    subprocess.run(["rm", "-r", "a", "b", "out"], check=True)
