"""`ema-jax search`, with evaluation programs that are real processes."""

import json
import math
import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from ema_jax import checkpoint
from ema_jax._files import search
from ema_jax.cli import main
from tests.checkpoints import COMMAND, files_of, folder, printed_json, write
from tests.libraries import LIBRARIES

# It scores the distance of a safetensors file's last number from 8, and notes each call.
SCORER = """
import json, os, struct, sys
path = sys.argv[1].removeprefix("model=")
(w,) = struct.unpack("f", open(path, "rb").read()[-4:])
others = [name for _, _, names in os.walk(os.path.dirname(os.path.dirname(path))) for name in names]
with open("calls", "a") as calls:
    print(json.dumps([path, others.count(os.path.basename(path)), dict(os.environ)]), file=calls)
print("Loading")
"""


def scorer(last="print(abs(w - 8))", argument="{}"):
    pathlib.Path("score.py").write_text(f"{SCORER}{last}\n")
    return ["--eval", f"{shlex.quote(sys.executable)} -S score.py {argument}"]


def calls():
    lines = pathlib.Path("calls").read_text().splitlines() if os.path.exists("calls") else []
    return list(map(json.loads, lines))


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in range(1, 11):
        checkpoint.save(f"run/step_{step}.safetensors", {"w": np.float32([step])})


def test_it_finds_the_best_and_says_how_to_make_it(capsys):
    output = 'new folder/it\'s "$HOME" {}.safetensors'
    command = ["search", "run", *scorer(argument="model={}"), "--mode=min", "-o", output]
    found = printed_json(capsys, *command, "--plot=plot.png")
    assert found["candidates"][0]["name"] == "last checkpoint"
    for each in found["candidates"]:
        mean = sum(x["step"] * x["weight"] for x in each["inputs"])
        assert each["score"] == pytest.approx(abs(mean - 8), abs=1e-6)
    assert (found["best"]["name"], found["best"]["gain"]) == ("mean of the last 5", 2)
    assert len(found["candidates"]) == len(calls()) <= 12
    for path, on_disk, environment in calls():
        assert (os.path.basename(path), on_disk) == (os.path.basename(output), 1)
        assert environment.items() >= os.environ.items()
    assert os.listdir("new folder") == [os.path.basename(output)]
    assert pathlib.Path("plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("target", [8, 7.857143, 10])  # A window, a power, and the baseline.
def test_the_printed_command_gives_the_same_bytes(capsys, target):
    flags = scorer(f"print(json.dumps(dict(fit=-abs(w - {target}))))")
    assert main(["search", "run", *flags, "--metric=fit", "--mode=max", "-o", "best"]) == 0
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert ("--weights" in command) == (target % 1 > 0)
    assert checkpoint.load("best")["w"] == pytest.approx(target, abs=0.1)
    assert main([*command[1:-1], "again"]) == 0
    assert files_of("again") == files_of("best")


def test_a_rerun_repeats_only_the_baseline_unless_something_has_changed():
    def new_calls(*flags, argument="{}"):
        before = len(calls())
        command = ["search", "run", *scorer(argument=argument), "--mode=min", "--budget=4"]
        assert main([*command, "--log=log", "-o", "best", *flags]) == 0
        return len(calls()) - before

    assert (new_calls(), new_calls()) == (4, 1)
    assert new_calls(argument="model={}") == new_calls("--dtype=float32") == 4
    checkpoint.save("run/step_10.safetensors", {"w": np.float32([11])})
    os.utime("run/step_10.safetensors", (0, 0))  # The clock may not have moved.
    assert new_calls() == 4


@pytest.mark.parametrize("failure", ["sys.exit('Out of memory')", "print('nan')", "print('?')"])
def test_a_later_failure_is_reported_and_never_wins(capsys, doubts, failure):
    flags = scorer(f"print(w) if w == 10 else {failure}")
    found = printed_json(capsys, "search", "run", *flags, "--mode=min", "--budget=3", "-o", "best")
    assert [each["score"] for each in found["candidates"]] == [10, None, None]
    assert checkpoint.load("best")["w"] == 10 and len(doubts) == 2
    doubts.clear()


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("sys.exit('No GPU\\nat all')", "status 1.\n  No GPU\n  at all"),
        ("print('loss: 3')", "is 'loss: 3', and must be a number"),
        ("print('nan')", "not finite"),
    ],
)
def test_a_failure_on_the_baseline_stops_it(capsys, last, message):
    assert main(["search", "run", *scorer(last), "--mode=min", "-o", "best"]) == 1
    assert message in capsys.readouterr().err
    assert len(calls()) == 1 and sorted(os.listdir()) == ["calls", "run", "score.py"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--eval", "true"], "no {}"),
        (["--eval", "no-such-program {}"], "no program that can be run"),
        (["--eval", "true '{}"], "Check its quotes"),
        (["--eval", "true {} | tail -1"], "holds |, but runs without a shell"),
        (["--last=1"], "only one checkpoint"),
        (["-o", "run/"], "folder that exists"),
        (["-o", "run/step_1.safetensors"], "also an input"),
        (["--budget=0"], "at least 1"),
        (["--log=score.py"], "no entry of a search's log"),
        (["-o", "best/", "--log=best/log"], "lies in another output"),
        (["--plot=run/step_2.safetensors"], "also an input"),
        (["--plot=plot.doc"], "cannot draw"),
    ],
)
def test_bad_input_is_refused_before_any_evaluation(capsys, flags, message):
    assert main(["search", "run", *scorer(), "--mode=min", "-o", "best", *flags]) == 1
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["run", "score.py"]


def test_a_stored_average_is_tried(capsys):
    paths = write(
        lambda n: {"params": {"w": np.float32([n])}, "ema": {"w": np.float32([8])}, "step": n}
    )
    found = printed_json(capsys, "search", *paths, *scorer(), "--mode=min", "-o", "best")
    assert found["best"] == found["candidates"][1] and "--ema" in found["command"]
    assert checkpoint.load("best")["w"] == 8


@pytest.mark.parametrize("name", LIBRARIES)
def test_every_format(name):
    library = LIBRARIES[name][0]
    os.mkdir("steps")
    for step in (1, 2):
        library.save(f"steps/step_{step}{library.suffix}", step)
    # The second call scores best, and keeps a copy of what it was given.
    script = 'if [ -e seen ]; then cp -r "$0" copy; echo 0; else touch seen; echo 1; fi'
    flags = ["--eval", f"sh -c '{script}' {{}}", "--mode=min", "--budget=2", "--format=same"]
    assert main(["search", "steps", *flags, "-o", f"best{library.suffix}"]) == 0
    assert files_of("copy") == files_of(f"best{library.suffix}")
    first, second, best = (
        library.load(x + library.suffix)[0][-1] for x in ("steps/step_1", "steps/step_2", "best")
    )
    np.testing.assert_array_equal(best, np.float64([first, second]).mean(0).astype(best.dtype))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_command_too(number):
    flags = ["--eval", "sh -c 'sleep 600 & echo $! > started; mv started pid; wait' {}"]
    # A job in the background of a shell inherits an ignored SIGINT.
    program = f"import signal; signal.signal(2, signal.default_int_handler); {COMMAND[-1]}"
    command = [*COMMAND[:-1], program, "search", "run", *flags, "--mode=min", "-o", "best/"]
    with subprocess.Popen(command) as process:
        while not os.path.exists("pid"):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    assert sorted(os.listdir()) == ["pid", "run"]
    command_line = pathlib.Path("/proc", pathlib.Path("pid").read_text().strip(), "cmdline")
    deadline = time.time() + 30
    while command_line.exists() and command_line.read_bytes():  # That of a zombie is empty.
        assert time.time() < deadline


@pytest.mark.parametrize("budget", [1, 2, 5, 12, 500])
@pytest.mark.parametrize(
    "steps", [[0, 1], [5, 10, 15], range(0, 2000, 10), range(10**6, 10**6 + 30)]
)
def test_the_budget_is_kept_and_no_candidate_comes_twice(budget, steps):
    tried = []
    best_lag = (steps[-1] - steps[0]) / 7

    def loss(candidate):
        tried.append(candidate)
        return abs(candidate.mean_lag(steps) - best_lag)

    search.explore(steps, loss, budget, has_average=False)
    assert len(set(tried)) == len(tried) <= budget
    if budget >= 12 and len(steps) > 3:
        assert math.isclose(min(tried[:], key=loss).mean_lag(steps), best_lag, rel_tol=0.15)


def test_equal_scores_are_pointed_out_and_a_quoted_operator_is_text(capsys):
    command = "sh -c 'echo 1 | cat' {} '|' \\> \"a && b\""
    assert main(["search", "run", "--eval", command, "--mode=min", "--budget=2", "-o", "best"]) == 0
    assert "All scores are equal" in capsys.readouterr().out


def test_the_log_is_not_trusted_after_the_program_is_edited(capsys, doubts):
    def scores(target, budget):
        flags = [*scorer(f"print(abs(w - {target}))"), "--mode=min", f"--budget={budget}"]
        found = printed_json(capsys, "search", "run", *flags, "--log=log", "-o", "best")
        for each in found["candidates"]:
            mean = sum(x["step"] * x["weight"] for x in each["inputs"])
            assert each["score"] == pytest.approx(abs(mean - target), abs=1e-6)

    scores(8, 4), scores(3, 1), scores(3, 4), scores(8, 4)
    assert ["log's scores are not used" in text for text in doubts] == [True] * 2
    doubts.clear()


@pytest.mark.parametrize("target", [3, 3.5])
def test_the_recorded_best_and_the_windows_around_it(capsys, target):
    for step in range(1, 21):
        state = {"global_step": step, "best_model_checkpoint": "/elsewhere/checkpoint-4"}
        folder(f"hf/checkpoint-{step}", {"model.safetensors": step, "trainer_state.json": state})
    command = ["search", "hf", *scorer(f"print(abs(w - {target}))"), "--mode=min"]
    found = printed_json(capsys, *command, "-o", "best.safetensors", "--plot=plot.png")
    assert found["candidates"][1]["name"] == "recorded best, step 4"
    assert checkpoint.load("best.safetensors")["w"][0] == 3.5
    assert main([*shlex.split(found["command"])[1:-1], "again.safetensors"]) == 0
    assert files_of("again.safetensors") == files_of("best.safetensors")
    assert main([*command, "-o", "best.safetensors", "--budget=1"]) == 1


def models(**values):
    for name, value in values.items():
        checkpoint.save(name, {"w": np.float32([value])})
    return list(values)


def test_a_soup_does_not_depend_on_the_order(capsys, doubts):
    a, b, c, d, e = models(a=7, b=10, c=50, d=5, e=np.nan)
    for order in ([a, c, d, b, e], [e, d, c, b, a]):
        command = ["search", *order, *scorer(), "--mode=min", "-o", "best", "--plot=plot.svg"]
        found = printed_json(capsys, *command)
        assert (found["best"]["name"], found["best"]["gain"]) == ("a + b", 0.5)
        assert checkpoint.load("best")["w"] == 8.5
    assert checkpoint.soup([a, b, c, d], lambda x: abs(x["w"][0] - 8)).members == [a, b]
    assert all(text in pathlib.Path("plot.svg").read_text() for text in ("a + b", "in the soup"))
    doubts.clear()
    before = len(calls())
    assert main([*command, "--budget=4"]) == 1
    assert "--budget 5" in capsys.readouterr().err and len(calls()) == before


@pytest.mark.parametrize(("base", "tuned"), [(8, 40), (7, 15), (40, 8)])
def test_two_models_are_searched_from_end_to_end(base, tuned):
    command = ["search", *models(base=base, tuned=tuned), *scorer(), "--mode=min", "-o", "best"]
    assert main([*command, "--plot=plot.png"]) == 0
    assert checkpoint.load("best")["w"] == 8


@pytest.mark.filterwarnings("ignore:The candidate")
def test_the_scores_are_printed_if_an_input_is_replaced(capsys):
    flags = scorer("open('run/step_10.safetensors', 'w'); print(123.5)")
    assert main(["search", "run", *flags, "--mode=min", "-o", "best"]) == 1
    assert re.search("last checkpoint +123.5", capsys.readouterr().err)
