"""Nothing is lost: where and how a file is written."""

import builtins
import contextlib
import errno
import fcntl
import io
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import threading
import time

import chex
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

from ema_jax import _text as text
from ema_jax import checkpoint, posthoc
from ema_jax._files.checkpoints import open_checkpoint
from ema_jax._files.mix import jobs
from ema_jax._files.mix.mix import Mix
from ema_jax._files.storage import commits, drafts, files
from ema_jax.cli import main
from tests.checkpoints import saved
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


def meanwhile(monkeypatch, action):
    """Acts once, when a write has summed everything and is about to commit."""
    check = Mix.check_unchanged

    def once(mix):
        monkeypatch.setattr(Mix, "check_unchanged", check)
        action()

    monkeypatch.setattr(Mix, "check_unchanged", once)


@pytest.fixture
def inputs():
    for n in (1, 2):
        checkpoint.save(f"{n}", {"w": np.float32([n])})


def test_of_two_writers_of_a_file_the_later_wins_whole(monkeypatch, inputs):
    meanwhile(monkeypatch, lambda: checkpoint.write_average("out", ["2"]))
    checkpoint.write_average("out", ["1"])
    assert checkpoint.load("out")["w"] == 1
    assert sorted(os.listdir()) == ["1", "2", "out"]


def test_of_two_writers_of_a_folder_the_later_fails(monkeypatch, inputs):
    meanwhile(monkeypatch, lambda: checkpoint.write_average("out", ["2"], format="orbax"))
    with pytest.raises(ValueError, match="out is a folder that exists"):
        checkpoint.write_average("out", ["1"], format="orbax")
    assert checkpoint.load("out")["w"] == 2
    assert sorted(os.listdir()) == ["1", "2", "out"]


@pytest.mark.parametrize("format", ["safetensors", "orbax"])
def test_a_writer_that_was_taken_for_dead_commits_nothing(monkeypatch, inputs, format):
    def another_clears_the_draft():
        monkeypatch.setattr(drafts.fcntl, "flock", lambda *_: None)  # As from another host.
        with contextlib.suppress(KeyError), commits.drafting("out"):
            raise KeyError

    meanwhile(monkeypatch, another_clears_the_draft)
    with pytest.raises(OSError, match="cleared this one's draft"):
        checkpoint.write_average("out", ["1"], format=format)
    assert sorted(os.listdir()) == ["1", "2"]


@pytest.mark.parametrize(
    ("busy", "message"), [("out", "mount point"), ("trial", "mounted buckets")]
)
def test_a_folder_that_could_not_be_committed_is_refused_before_the_sums(
    monkeypatch, inputs, busy, message
):
    def rename(source, target, rename=os.rename):
        if busy in (pathlib.Path(source).parent.name, pathlib.Path(source).name.split("-")[-1]):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    os.mkdir("out")
    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(Mix, "run", pytest.fail)
    with pytest.raises((ValueError, OSError), match=message):
        checkpoint.write_average("out/", ["1"])
    assert (sorted(os.listdir()), os.listdir("out")) == (["1", "2", "out"], [])


def test_an_empty_folder_is_filled_and_keeps_its_permissions(inputs):
    os.mkdir("out", 0o700)
    checkpoint.write_average("out/", ["1"])
    assert (os.listdir("out"), os.stat("out").st_mode & 0o777) == (["model.safetensors"], 0o700)


def test_each_file_is_opened_once_and_flushed_once(monkeypatch):
    for name in "ab":
        checkpoint.save(name, {f"w{n}": np.ones(100_000, "f4") for n in range(3)})
    monkeypatch.setattr(jobs, "PIECE", 1000)
    opened, flushed, real = [], [], io.open
    for module in (io, builtins):
        monkeypatch.setattr(
            module, "open", lambda x, *a, **k: opened.append(str(x)) or real(x, *a, **k)
        )
    monkeypatch.setattr(os, "fsync", flushed.append)
    checkpoint.write_average("out", ["a", "b"])
    assert ([os.path.basename(name) for name in opened], len(flushed)) == (
        ["a", "b", ".ema-jax-lock", "out"],
        1,
    )


@pytest.mark.parametrize("how", ["renamed", "in place", "without preadv"])
def test_more_files_than_may_stay_open(monkeypatch, inputs, how):
    monkeypatch.setattr(files, "_may_stay_open", threading.Semaphore(0))
    if how == "without preadv":
        monkeypatch.delattr(os, "preadv", raising=False)
    assert checkpoint.average(["1", "2"])["w"] == 1.5
    source = open_checkpoint("1").stored
    if how == "in place":
        pathlib.Path("1").write_bytes(pathlib.Path("2").read_bytes())
    else:
        checkpoint.save("1", {"w": np.float32([101])})
    os.utime("1", (0, 0))  # The clock may not have moved since the first version.
    with pytest.raises(ValueError, match="1 was replaced"):
        source.leaves["w",].read()


def test_a_side_file_that_changes_while_it_is_copied(monkeypatch):
    checkpoint.save("m/model.safetensors", ONE)
    pathlib.Path("m/notes.txt").write_text("first")
    read = files.read_at

    def rewriting(handle, offset, buffer, path):
        read(handle, offset, buffer, path)
        if path.name == "notes.txt":
            path.write_text("the second")

    monkeypatch.setattr(files, "read_at", rewriting)
    with pytest.raises(ValueError, match="notes.txt was replaced"):
        checkpoint.write_average("out/", ["m"])


def test_a_small_chunk_that_cannot_be_written_fails_the_output(monkeypatch, inputs):
    run = Mix.run

    def with_a_file_in_the_way(*arguments, **options):
        next(pathlib.Path().glob(".ema-jax-*/out")).joinpath("w/0").mkdir(parents=True)
        run(*arguments, **options)

    monkeypatch.setattr(Mix, "run", with_a_file_in_the_way)
    with pytest.raises(OSError, match="Could not write"):
        checkpoint.write_average("out", ["1"], format="orbax")
    assert sorted(os.listdir()) == ["1", "2"]


@pytest.mark.parametrize("output", ["out", "out/"])
def test_a_filesystem_without_chmod_or_locks(monkeypatch, inputs, output):
    def refused(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "chmod", refused)
    monkeypatch.setattr(drafts.fcntl, "flock", refused)
    os.mkdir("out") if output == "out/" else pathlib.Path("out").touch()
    checkpoint.write_average(output, ["1", "2"])
    assert checkpoint.load("out")["w"] == 1.5


def test_an_empty_folder_is_not_renamed_over(monkeypatch, inputs):
    def as_on_windows(source, target, rename=os.rename):
        if os.path.isdir(target):
            raise FileExistsError(errno.EEXIST, "Cannot create a file that exists")
        rename(source, target)

    os.mkdir("out")
    monkeypatch.setattr(os, "rename", as_on_windows)
    monkeypatch.setattr(os, "replace", as_on_windows)
    checkpoint.write_average("out/", ["1"])
    assert checkpoint.load("out")["w"] == 1


def test_a_full_disk_is_named(monkeypatch, inputs):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"in {os.getcwd()}, for out .No space left.*Make room"):
        checkpoint.write_average("out", ["1"])
    assert sorted(os.listdir()) == ["1", "2"]


AWKWARD = [["Head", "head"], ["\u00e9", "e\u0301"], ["w" * 256], ["checkpoint"], ["_METADATA"]]


@pytest.mark.parametrize("names", AWKWARD, ids=range(len(AWKWARD)))
def test_names_that_no_folder_can_have(tmp_path, monkeypatch, names):
    tree = {name: np.full(2, n, "f4") for n, name in enumerate([*names, "other"])}
    checkpoint.save("flat", tree)
    checkpoint.write_average("new", ["flat"], format="orbax")
    checkpoint.write_average("same", [saved(tmp_path / "theirs", tree)], format="same")
    for output in ("new", "same"):
        assert os.path.exists(f"{output}/manifest.ocdbt")
        chex.assert_trees_all_equal(
            ocp.StandardCheckpointer().restore(tmp_path / output, tree), tree
        )
        chex.assert_trees_all_equal(checkpoint.load(output), tree)
    if len(names[0]) > 255 or len(names) > 1:
        monkeypatch.setattr(Mix, "run", pytest.fail)
        with pytest.raises(ValueError, match="zarr stores each array in a folder of its name"):
            checkpoint.write_average("zarr", ["flat"], format="zarr")


def test_threads_go_by_the_cores_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    for quota, cores in (("max 100000", 4), ("150000 100000", 2)):
        monkeypatch.setattr(pathlib.Path, "read_text", lambda _, quota=quota: quota)
        assert jobs.usable_cores.__wrapped__() == cores


@pytest.mark.parametrize("output", ["out", "out/"])
def test_a_terminal_shows_progress_even_while_a_write_only_waits(monkeypatch, inputs, output):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def flush_slowly(_):
        deadline = time.time() + 30
        while "100%" not in sys.stderr.getvalue():
            assert time.time() < deadline
            time.sleep(0.01)

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(text, "_PROGRESS_DELAY", 0)
    monkeypatch.setattr(os, "fsync", flush_slowly)
    checkpoint.write_average(output, ["1", "2"])
    assert "Writing: 100%" in sys.stderr.getvalue()


def test_without_locks_one_upload_does_not_clear_anothers_folder(monkeypatch, tmp_path):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with drafts.temporary_folder() as first, drafts.temporary_folder() as second:
        assert first.is_dir() and second.is_dir()
