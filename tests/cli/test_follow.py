"""`ema-jax follow`."""

import json
import os
import pathlib
import random
import re
import shutil
import signal
import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from ema_jax import checkpoint, schedules
from ema_jax._files.follow import follower
from ema_jax._files.storage import listing
from ema_jax.cli import follow as command
from ema_jax.cli import main
from tests.checkpoints import COMMAND, folder, saved
from tests.cli import toy_trainer
from tests.cli.toy_trainer import STEPS, save, steps_taken, weights


def once(*flags):
    """The plain mean, unless a flag says otherwise."""
    return main(["follow", "run", "-o", "kept", "--once", "--decay=1", *flags])


def kept():
    (name,) = (name for name in os.listdir("kept") if not name.startswith((".", "latest")))
    return name, load_file("kept/latest/model.safetensors")["w"]


@pytest.mark.parametrize(("flags", "shares"), [([], [1, 1, 1]), (["--decay=0.5"], [1, 2, 8])])
def test_it_goes_on_from_where_it_was(capsys, flags, shares):
    for step in (1, 2, 3, 5):
        save(step, step)
        assert once("--from=2", *flags) == once("--from=2", *flags) == 0
        shutil.rmtree(f"run/checkpoint-{step - 1}", ignore_errors=True)
    assert kept() == ("checkpoint-5", pytest.approx(np.average([2, 3, 5], weights=shares)))
    assert sorted(os.listdir("kept/checkpoint-5")) == ["config.json", "model.safetensors"]
    capsys.readouterr()
    assert main(["inspect", "kept", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)["record"]
    assert (record["follow"]["count"], record["follow"]["first_step"]) == (3, 2)


def test_the_json_gives_the_share_of_each_new_input(capsys):
    for step in (1, 2):
        save(step)
    assert once("--json", "--decay=0.5") == 0
    found = json.loads(capsys.readouterr().out)
    assert [x["weight"] for x in found["inputs"]] == pytest.approx([1 / 3, 2 / 3])
    assert [x["action"] for x in found["groups"]] == ["averaged"]
    assert kept()[1].dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(
    "name",
    [
        "safetensors",
        "msgpack",
        "npz",
        "orbax",
        "orbax step",
        "zarr",
        "folder",
        "eqx",
        "h5",
        "keras",
    ],
)
def test_its_step_loads_as_the_last_checkpoint_does(name):
    from tests.libraries import LIBRARIES

    library = LIBRARIES[name][0]
    os.mkdir("run")
    for step in (1, 2, 3):
        library.save(f"run/step_{step}{library.suffix}", step)
    assert once() == 0
    inputs = [library.load(f"run/step_{step}{library.suffix}") for step in (1, 2, 3)]
    found, optimizer = library.load(f"kept/step_3{library.suffix}")
    assert os.readlink(f"kept/latest{library.suffix}") == f"step_3{library.suffix}"
    assert list(checkpoint.steps("kept")) == [3]
    for array, *arrays in zip(found, *(each[0] for each in inputs), strict=True):
        assert array.dtype == arrays[0].dtype
        eps = float(ml_dtypes.finfo(array.dtype).eps)
        np.testing.assert_allclose(np.float64(array), np.float64(arrays).mean(0), rtol=2 * eps)
    np.testing.assert_equal(optimizer, inputs[-1][1])


def test_ema_item_and_exclude():
    from flax import serialization

    os.mkdir("run")
    for n in (1, 3):
        tree = {
            key: {"w": np.float32([n * k]), "keep": np.float32([n])}
            for k, key in enumerate(["params", "ema"], 1)
        }
        pathlib.Path(f"run/{n}").write_bytes(serialization.msgpack_serialize(tree | {"step": n}))
    assert once("--ema", "--item=params", "--exclude=keep") == 0
    found = serialization.msgpack_restore(pathlib.Path("kept/3").read_bytes())
    assert found == {"params": {"w": 4, "keep": 3}, "ema": {"w": 4, "keep": 3}, "step": 3}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", [1, 2, 3])
def test_a_checkpoint_that_is_not_finite_is_skipped(doubts, bad, place):
    for step in (1, 2, 3):
        save(step, bad if step == place else step)
    assert once() == 0
    doubt = doubts.pop()
    assert f"checkpoint-{place} is skipped. 'w' has NaN" in doubt and "Leave" not in doubt
    assert kept()[1] == (6 - place) / 2


def test_a_checkpoint_that_vanishes_while_it_is_read(monkeypatch, doubts):
    for step in (1, 2, 3):
        save(step, step**2)
        pathlib.Path(f"run/checkpoint-{step}/README.md").write_text("Not yet opened.")
    real = follower.check

    def after_rotation(plan):
        if plan.models[-1].path.name == "checkpoint-2":
            shutil.rmtree("run/checkpoint-2")
        return real(plan)

    monkeypatch.setattr(follower, "check", after_rotation)
    assert once() == 0
    assert "checkpoint-2 is skipped" in doubts.pop()
    assert kept() == ("checkpoint-3", 5)


def test_it_waits_for_a_step_that_is_half_written(doubts):
    assert once() == 1 and not os.path.exists("kept")  # There is no run.
    for step in (1, 3):
        save(step, step)
    os.truncate("run/checkpoint-3/model.safetensors", 20)
    assert once() == 0
    assert "tried again" in doubts.pop()
    save(3, 3)
    assert once() == 0 and kept() == ("checkpoint-3", 2)


def test_a_step_from_before_a_restart_is_refused_until_it_is_moved_out(capsys):
    for step, loss in [(1, 0.5), (2, 0.5), (4, 0.7)]:
        save(step, step)
        state = {"global_step": step, "log_history": [{"step": 1, "loss": loss}]}
        pathlib.Path(f"run/checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))
    assert once() == 1
    assert re.search("checkpoint-4 records another loss.*move it out", capsys.readouterr().err)
    os.rename("run/checkpoint-4", "old")
    save(3, 6)
    assert once() == 0 and kept() == ("checkpoint-3", 3)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda: None, ["--decay=0.9"], "began with --decay 1.0, and this is with --decay 0.9"),
        (lambda: None, ["--exclude=w"], "began without --exclude"),
        (lambda: save(2, 7), [], "nothing shows that run is that run"),
        (lambda: shutil.rmtree("run") or save(1, 1), [], "nothing shows that run is that run"),
        (lambda: save(4), [], "'w' is float32.1. in .* but bfloat16.300."),
        (lambda: save(4, 4) or os.mkdir("kept/checkpoint-4"), [], "in the way"),
    ],
)
def test_what_would_make_the_average_wrong_is_refused(capsys, change, flags, message):
    for step in (2, 3):
        save(step, step)
    assert once() == 0
    change()
    assert once(*flags) == 1
    assert re.search(message, capsys.readouterr().err)
    assert load_file("kept/checkpoint-3/model.safetensors")["w"] == 2.5


def test_an_earlier_step_that_someone_has_added_to_stays(doubts):
    save(1, 1)
    assert once() == 0
    pathlib.Path("kept/checkpoint-1/results.txt").write_text("theirs")
    save(3, 3)
    assert once() == 0 and "checkpoint-1 stays" in doubts.pop()
    assert os.path.exists("kept/checkpoint-1/results.txt")
    assert load_file("kept/checkpoint-3/model.safetensors")["w"] == 2


def test_a_folder_that_it_did_not_make_is_refused(capsys):
    save(1)
    os.makedirs("kept/checkpoint-0")
    assert once() == 1 and "did not make" in capsys.readouterr().err
    assert os.listdir("kept") == ["checkpoint-0"]


@pytest.mark.slow
def test_a_kill_before_any_operation_loses_nothing_and_counts_nothing_twice():
    program = """
import os, sys, ema_jax.cli
left = int(sys.argv[1])
def hook(event, _):
    global left
    left -= event in ("os.rename", "os.remove", "os.rmdir")
    if left < 0:
        os._exit(9)
sys.addaudithook(hook)
sys.exit(ema_jax.cli.main("follow run -o kept --once --decay 1".split()))
"""
    for operations in range(200):
        for name in ("run", "kept"):
            shutil.rmtree(name, ignore_errors=True)
        save(1, 1)
        assert once() == 0
        save(2, 2)
        if not subprocess.run([sys.executable, "-c", program, str(operations)]).returncode:
            break
        assert any(os.path.exists(f"kept/checkpoint-{n}/model.safetensors") for n in (1, 2))
        save(3, 6)
        assert once() == 0 and kept() == ("checkpoint-3", 3)
        assert len(os.listdir("kept")) == 5  # With the link, the state, the average and the lock.
    assert 10 < operations < 199


@pytest.mark.slow
def test_beside_a_trainer_with_kills_of_both():
    quick = "import ema_jax.cli.follow as f; f._SECONDS_BETWEEN_LOOKS = 0.005; " + COMMAND[-1]
    commands = [
        [sys.executable, toy_trainer.__file__],
        [sys.executable, "-c", quick, *"follow run -o kept --dtype float32 --decay 1".split()],
    ]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
    rng = random.Random(0)
    deadline = time.time() + 500
    try:
        for moment in [*sorted(rng.sample(range(STEPS - 5), 16)), STEPS]:
            while steps_taken() < moment:
                assert time.time() < deadline and processes[1].poll() is None
                time.sleep(0.002)
            time.sleep(rng.random() / 30)
            victim = rng.randrange(2)
            if moment < STEPS:
                processes[victim].kill()
                processes[victim].wait()
                processes[victim] = subprocess.Popen(commands[victim], stdout=subprocess.DEVNULL)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    name, found = kept()
    true = np.float64([weights(step) for step in range(1, STEPS + 1)]).mean(0)
    assert name == f"checkpoint-{STEPS}"
    np.testing.assert_allclose(found, true, rtol=0, atol=3e-6)


@pytest.mark.slow
def test_a_second_ctrl_c_while_it_exits_prints_no_traceback():
    program = (
        "import atexit, signal, sys, time, ema_jax.cli\n"
        "interrupt = lambda *_: signal.raise_signal(signal.SIGINT)\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "atexit.register(interrupt)\n"
        "time.sleep = interrupt\n"
        "sys.exit(ema_jax.cli.main())"
    )
    save(1)
    command = [sys.executable, "-c", program, "follow", "run", "-o", "kept"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


def test_another_run_is_refused_and_a_moved_one_is_not(capsys):
    save(1, 1), save(2, 2)
    assert once() == 0
    os.rename("run", "first")
    save(3, 100)
    os.rename("run", "second")
    assert main(["follow", "second", "-o", "kept", "--once", "--decay=1"]) == 1
    assert "holds the average of ../run, and nothing shows" in capsys.readouterr().err
    assert kept()[1] == 1.5

    save(3, 6)
    os.rename("run/checkpoint-3", "first/checkpoint-3")
    assert main(["follow", "first", "-o", "kept", "--once", "--decay=1"]) == 0
    assert kept()[1] == 3


@pytest.mark.parametrize(("step", "has_gap"), [(3, False), (6, True)])
@pytest.mark.parametrize("deleted", ["run", "run/checkpoint-1", "run/checkpoint-2"])
def test_checkpoints_that_were_missed_are_a_doubt(doubts, step, has_gap, deleted):
    save(1, 1), save(2, 2)
    assert once() == 0
    shutil.rmtree(deleted)
    save(step, 6)
    assert once() == 0
    assert kept()[1] == 3
    if has_gap:
        assert "from step 2 to 6, where its checkpoints were 1 apart" in doubts.pop()


@pytest.mark.parametrize("steps", [(0, 10, 20, 30), (10, 20, 70, 75, 100), (990, 1000, 1010)])
def test_each_checkpoint_stands_for_the_steps_since_the_one_before(steps):
    for step in steps:
        save(step, step)
    assert main("follow run -o kept --once --sigma-rel 0.1".split()) == 0
    by_step = schedules.step_weights(schedules.power(0.1), steps[-1]).cumsum()
    shares = np.diff(by_step[[max(2 * steps[0] - steps[1], 0), *steps]])
    assert kept()[1] == pytest.approx(np.average(steps, weights=shares), rel=1e-6)


def test_by_default_it_forgets_the_start():
    for step in range(11):
        save(step, 1 if step else 1e6)
    assert main("follow run -o kept --once".split()) == 0
    assert kept()[1] == 1


def test_a_resume_from_an_earlier_step_goes_on(doubts):
    for step in (1, 2, 3):
        save(step, step)
    assert once() == 0
    save(2, 20), save(3, 30), save(4, 6)
    assert once() == 0 and kept() == ("checkpoint-4", 3)
    assert "gone back to step 1. The average keeps the abandoned steps 2, 3" in doubts.pop()
    shutil.rmtree("run/checkpoint-1"), save(5, 8)
    assert once() == 0 and kept() == ("checkpoint-5", 4)


@pytest.mark.parametrize("deleted", [(), (30, 40, 50), (10, 20)])
def test_a_resume_that_saves_at_other_steps_is_reported(doubts, deleted):
    for step in (10, 20, 30, 40, 50):
        save(step, 1)
    assert once() == 0
    for step in deleted:
        shutil.rmtree(f"run/checkpoint-{step}")
    save(27, 100), save(55, 7)
    assert once() == 0 and kept() == ("checkpoint-55", 2)
    assert "to step 20. The average keeps the abandoned steps 30, 40, 50" in doubts.pop(0)
    save(60, 2)
    assert once() == 0 and not any("gone back" in doubt for doubt in doubts)
    doubts.clear()


@pytest.mark.parametrize("is_rotated", [False, True])
def test_a_skipped_step_that_stays_is_no_sign_of_a_resume_or_another_run(doubts, is_rotated):
    save(1, 1), save(2, np.nan), save(3, 3)
    assert once() == 0 and "is skipped" in doubts.pop()
    for step in (1, 3) * is_rotated:
        shutil.rmtree(f"run/checkpoint-{step}")
    save(4, 5)
    assert once() == 0 and kept() == ("checkpoint-4", 3)


def test_another_run_that_trains_only_its_head_is_refused():
    def save_head(step, value):
        frozen = {f"norm{n}": np.ones(2) for n in range(9)}
        checkpoint.save(f"run/step_{step}.safetensors", frozen | {"head": np.full(99, value)})

    save_head(1, 1.0)
    assert once() == 0
    save_head(1, 5.0), save_head(2, 6.0)
    assert once() == 1


HALF_WRITTEN = {
    "transformers": ({"model.safetensors": 1, "config.json": {}}, {"trainer_state.json": {}}),
    "diffusers": ({"unet_ema/model.safetensors": 1}, {"unet/model.safetensors": 1}),
}


@pytest.mark.parametrize("trainer", [*HALF_WRITTEN, "orbax", "levanter"])
def test_a_first_step_is_not_taken_until_it_is_whole(tmp_path, doubts, trainer):
    if trainer == "orbax":
        saved(tmp_path / "run/1", {"w": np.ones(1)})
        pathlib.Path("run/1/commit_success.txt").unlink(missing_ok=True)
        first = {"_CHECKPOINT_METADATA": {"commit_timestamp_nsecs": None}}
        last = {"_CHECKPOINT_METADATA": {"commit_timestamp_nsecs": 1}}
    elif trainer == "levanter":
        shutil.copytree(
            pathlib.Path(__file__).parents[1] / "trainers/levanter_ocdbt/step-2", "run/1"
        )
        first, last = {}, {"metadata.json": pathlib.Path("run/1/metadata.json").read_text()}
        os.remove("run/1/metadata.json")
    else:
        first, last = HALF_WRITTEN[trainer]
    folder("run/1", first)
    assert once() == once() == 0 and not os.path.exists("kept/1")
    doubts.clear()
    folder("run/1", last)
    assert once() == 0 and os.path.exists("kept/1")


@pytest.mark.parametrize("keeps_all", [False, True])
def test_a_loop_that_writes_no_trainer_state_does_not_stall(doubts, keeps_all):
    for step in (1, 2, 3):
        if not keeps_all:
            shutil.rmtree("run", ignore_errors=True)
        folder(f"run/checkpoint-{step}", {"model.safetensors": step, "config.json": {}})
        assert once() == 0
    assert "checkpoint-1 is not taken yet" in doubts.pop()
    assert kept()[1][0] == (2 if keeps_all else 2.5)


def test_our_own_output_is_no_step():
    save(1, 1)
    assert once() == main("average run --all -o run/checkpoint-9/".split()) == 0
    shutil.rmtree("run/checkpoint-1")
    assert once() == 0 and kept()[0] == "checkpoint-1"


@pytest.mark.parametrize("count", [3, 30])
def test_it_outlasts_an_outage_idles_cheaply_and_ends(monkeypatch, doubts, count):
    for step in range(1, count + 1):
        save(step, 1)
    real, looks = listing._list_local, [0]

    def listed(path):
        looks[-1] += 1
        if len(looks) == 6:
            raise OSError("503")
        return real(path)

    def sleep(_):
        looks.append(0)
        if len(looks) == 8:
            save(count + 1, 1), save(count + 2, 9)

    monkeypatch.setattr(listing, "_list_local", listed)
    monkeypatch.setattr(command.time, "sleep", sleep)
    assert main(f"follow run -o kept --until {count + 1}".split()) == 0
    assert kept() == (f"checkpoint-{count + 1}", 1)
    assert looks[3] == looks[4] == 3 and "look again" in doubts.pop()


@pytest.mark.parametrize("change", [{"weight": "1"}, {"taken": 3}, {"name": ".."}, {"losses": []}])
def test_a_state_of_the_wrong_types(capsys, change):
    save(1, 1)
    assert once() == 0
    file = pathlib.Path("kept/.ema-jax-follow.json")
    content = json.loads(file.read_text())
    file.write_text(json.dumps(content | {"state": content["state"] | change}))
    assert once() == 1 and "follow.json is damaged" in capsys.readouterr().err


def test_one_resume_is_reported_once(doubts):
    for step in (1, 2, 3):
        save(step, step)
    assert once() == 0
    for step in (2, 3):
        save(step, 9)
        assert once() == 0
    assert "abandoned steps 2, 3" in doubts.pop()


def test_it_ends_at_a_last_step_that_is_not_finite(monkeypatch, doubts):
    save(1, 1), save(2, np.nan)
    looks = iter(range(5))
    monkeypatch.setattr(command.time, "sleep", lambda _: next(looks))
    assert main("follow run -o kept --until 2".split()) == 0
    assert kept() == ("checkpoint-1", 1) and "is skipped" in doubts.pop()


@pytest.mark.parametrize("flags", [[], ["--once"]])
def test_an_end_before_the_first_step_is_an_error(capsys, flags):
    save(5, 1)
    assert main(["follow", "run", "-o", "kept", "--until", "2", *flags]) == 1
    assert "no step up to 2" in capsys.readouterr().err


def test_it_says_what_a_first_step_waits_for(monkeypatch, doubts):
    folder("run/checkpoint-1", {"model.safetensors": 1, "config.json": {}})
    looks = iter(range(9))

    def sleep(_):
        if next(looks) == 4:
            folder("run/checkpoint-1", {"trainer_state.json": {}})

    monkeypatch.setattr(command.time, "sleep", sleep)
    assert main("follow run -o kept --until 1".split()) == 0
    assert "it has no trainer_state.json" in doubts.pop()
