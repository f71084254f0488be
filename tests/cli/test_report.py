"""What the command shows of its decision, and what an output records of its inputs."""

import os
import pathlib
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from ema_jax import checkpoint
from ema_jax.cli import main
from tests.checkpoints import (
    COMMAND,
    adam,
    files_of,
    folder,
    net,
    pair,
    printed_json,
    resume_files,
    with_buffer,
    write,
)
from tests.libraries import LIBRARIES


@pytest.fixture
def gpt2():
    """A transformers run with the 148 arrays of GPT-2."""
    parts = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
    layers = [f"h.{n}.{part}" for n in range(12) for part in parts] + ["ln_f"]
    names = [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]
    for step in (100, 200):
        path = f"run/checkpoint-{step}"
        state = {"global_step": step, "log_history": [{"step": step, "eval_loss": 500 / step}]}
        files = dict.fromkeys(["config.json", "tokenizer.json"], "{}") | resume_files(step)
        del files["optimizer.safetensors"]
        folder(path, files | {"trainer_state.json": state})
        tree = dict.fromkeys([*names, "wte.weight", "wpe.weight"], np.ones(2, jnp.bfloat16))
        checkpoint.save(f"{path}/model.safetensors", tree)


@pytest.mark.parametrize("command", ["inspect run", "average run --all --dry-run -o out/"])
def test_one_screen_and_then_the_leaves(gpt2, capsys, command):
    assert main(command.split()) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24
    assert lines[0].endswith("eval_loss") and lines[2].endswith("2.5")
    assert "(all) weights averaged 148 592".split() in [line.split()[:5] for line in lines]
    assert main([*command.split(), "--leaves"]) == 0
    assert capsys.readouterr().out.count("bfloat16") == 148


def test_the_json_of_a_folder(gpt2, capsys):
    found = printed_json(capsys, "inspect", "run")
    assert (found["version"], found["doubts"]) == (1, [])
    steps = [
        (x["name"], x["step"], x["finished"], x["metrics"]["eval_loss"]) for x in found["steps"]
    ]
    assert steps == [("checkpoint-100", 100, True, 5), ("checkpoint-200", 200, True, 2.5)]
    found = printed_json(capsys, *"average run --all --weights 1 3 -o out/".split())
    assert [(x["step"], x["weight"]) for x in found["inputs"]] == [(100, 0.25), (200, 0.75)]
    actions = {x["name"]: x["action"] for x in found["files"]}
    assert actions.pop("model.safetensors") == "averaged"
    copied = {name for name, action in actions.items() if action == "copied"}
    assert (
        copied
        == set(os.listdir("out")) - {"model.safetensors"}
        == {"config.json", "tokenizer.json"}
    )
    assert actions["optimizer.pt"] == "dropped"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("average . --all", dict(params="averaged", opt_state="dropped", step="dropped")),
        ("average . --all --ema", dict(params="dropped", ema_params="averaged")),
        ("average . --all --format same", dict(ema_params="averaged", opt_state="copied")),
        ("average . --all --format same --exclude params/head", {"params/head": "copied"}),
        ("average . --all --format same --include */mu", {"opt_state/0/mu": "averaged"}),
        ("rebuild . --decay 0 --format same", dict(params="averaged", opt_state="copied")),
    ],
)
def test_a_dry_run_gives_each_groups_action(capsys, command, expected):
    paths = write(
        lambda n: {"params": net(n), "ema_params": net(n), "opt_state": adam(n), "step": n}
    )
    groups = printed_json(capsys, *command.split(), "--dry-run")["groups"]
    assert expected.items() <= {x["path"]: x["action"] for x in groups}.items()
    assert sorted(os.listdir()) == paths


def test_doubts_are_listed_once_wherever_the_decision_is_shown(capsys, doubts):
    write(lambda n: with_buffer(n, n, 0))
    pathlib.Path("step_2").mkdir()
    (doubt,) = printed_json(capsys, *"average . --all --format same -o out".split())["doubts"]
    assert doubts == [doubt] and "step_2 is passed over" in doubts.pop()
    for command in ("inspect .", "average . --all --format same --dry-run"):
        assert main(command.split()) == 0
        assert capsys.readouterr().out.count(doubt) == 1


def test_the_json_of_horizon(capsys):
    found = printed_json(capsys, *"horizon --steps 9 --decay 1 --flat".split())
    assert (found["half_life"], found["initial_share"]) == (None, 1)


def test_a_name_cannot_drive_the_terminal(capsys):
    checkpoint.save("a", {"params": {"\x1b[2J": np.ones(1)}, "\x1b[1m": np.ones(2), "step": 1})
    assert main(["inspect", "a", "--leaves"]) == 0
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.slow
def test_files_need_no_jax_and_bfloat16_no_ml_dtypes(gpt2):
    program = """
import sys, ema_jax.cli
for command in sys.argv[1:]:
    assert not ema_jax.cli.main(command.split())
    assert not {"jax", "flax", "optax"} & sys.modules.keys()
    assert "orbax" in command or not {"ml_dtypes", "tensorstore"} & sys.modules.keys()
"""
    commands = ["inspect run", "average run --all -o out/", "follow run -o kept --once"]
    commands.append("average run --all --format orbax -o orbax")
    subprocess.run([sys.executable, "-c", program, *commands], check=True)


@pytest.mark.slow
def test_a_reader_that_stops_early(gpt2):
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "inspect", "run", "--leaves"], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize(
    "name", ["safetensors", "npz", "orbax", "orbax step", "zarr", "h5", "keras"]
)
def test_the_record(tmp_path, capsys, name):
    library = LIBRARIES[name][-1]
    pathlib.Path("secret").mkdir()
    for step in (1, 2):
        library.save(f"secret/step_{step}{library.suffix}", step)
    a, b, c = (name + library.suffix for name in "abc")
    for output in (a, b):
        flags = "--all --weights 1 3 --format same --exclude *bias*".split()[
            : 6 if name in ("h5", "keras") else 8
        ]
        assert main(["average", str(tmp_path / "secret"), *flags, "-o", output]) == 0
    assert files_of(a) == files_of(b)
    assert not any(b"secret" in content for content in files_of(a).values())
    record = printed_json(capsys, "inspect", a)["record"]
    assert [tuple(x.values()) for x in record["inputs"]] == [
        (f"step_1{library.suffix}", 1, 0.25),
        (f"step_2{library.suffix}", 2, 0.75),
    ]
    assert record["options"] == ({} if name in ("h5", "keras") else {"exclude": ["*bias*"]})

    checkpoint.write_average(c, [f"secret/step_1{library.suffix}", a], format="same")
    assert not any(b"step_2" in content for content in files_of(c).values())
    assert main(["inspect", c]) == 0
    assert "Made by ema-jax" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["-o out/", "-o out --format orbax"])
def test_force_replaces_our_own_folder_and_no_other(capsys, flags):
    first, last = pair(lambda n: {"model.safetensors": n, "config.json": {}})
    assert main(["average", first, *flags.split(), "--force"]) == 0
    assert main(["average", last, *flags.split()]) == 1
    assert "use --force" in capsys.readouterr().err
    assert main(["average", last, *flags.split(), "--force"]) == 0
    assert checkpoint.load("out")["w"][0] == 3

    pathlib.Path("out/results.txt").write_text("theirs")
    assert main(["average", first, "-o", "holder/model.safetensors"]) == 0
    for output in ("out/", "holder/", f"{first}/"):
        before = files_of(output)
        assert main(["average", last, "-o", output, "--force"]) == 1
        assert files_of(output) == before


def test_a_glob_outside_the_one_model_names_the_way_there(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", **{"params/w": np.ones(2), "step": 1, "log": 0.5})
    assert main(["average", str(tmp_path / "a.npz"), "--exclude=log", "--dry-run"]) == 1
    assert "within the one model that is taken" in capsys.readouterr().err


def test_a_run_with_no_flag_is_told_so_once(gpt2, capsys, doubts):
    assert main("average run -o out/".split()) == 1
    assert (capsys.readouterr().err.count("--last"), doubts) == (1, [])
    checkpoint.save("run/model.safetensors", {"w": np.ones(1)})  # The trainer's final model.
    assert main("average run -o out/".split()) == 1
    assert main("average run/model.safetensors -o out/".split()) == 0


def test_force_spares_an_output_that_holds_an_input(capsys):
    first, _ = pair(lambda n: {"model.safetensors": n, "config.json": {}})
    assert main(["average", first, "-o", "out/"]) == 0
    before = files_of("out")
    assert main("average out/model.safetensors -o out/ --force".split()) == 1
    assert "holds an input" in capsys.readouterr().err
    assert files_of("out") == before
