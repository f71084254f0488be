import json
import pathlib
import pickle
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from flax.training import checkpoints

from ema_jax import checkpoint
from ema_jax.cli import main
from tests.checkpoints import advice, printed_json, saved

LOSSES = {2: 5.0, 9: 1.0, 10: float("nan"), 30: 2.0, 31: 7.0}


def weights(n):
    return {"w": np.full(1, n, np.float32)}


def managed(folder, **options):
    options = ocp.CheckpointManagerOptions(best_fn=lambda x: x["eval"]["loss"], **options)
    with ocp.CheckpointManager(folder, options=options) as manager:
        for step, loss in LOSSES.items():
            manager.save(
                step, args=ocp.args.StandardSave(weights(step)), metrics={"eval": {"loss": loss}}
            )
    return folder


def by_trainer(folder):
    log = []
    for step, loss in LOSSES.items():
        checkpoint.save(folder / f"checkpoint-{step}/model.safetensors", weights(step))
        log += [{"step": step, "loss": -step}, {"step": step, "eval/loss": loss}]
        state = {"global_step": step, "log_history": log}
        (folder / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))
    checkpoint.save(folder / "model.safetensors", weights(99))
    checkpoint.save(folder / "tmp-checkpoint-40/model.safetensors", weights(99))
    return folder


@pytest.fixture(scope="module", params=["orbax", "trainer"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    if request.param == "trainer":
        return by_trainer(folder)
    return managed(folder, step_prefix="ckpt-v2", step_format_fixed_length=4)


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("--last 2", [30, 31]),
        ("--until 10", [2, 9, 10]),
        ("--every 2", [2, 10, 31]),
        ("--until 30 --every 2 --last 2", [9, 30]),
        ("--best 2 --metric eval/loss --mode min", [9, 30]),
        ("--best 2 --metric eval/loss --mode max", [2, 31]),
        ("--last 3 --best 1 --metric eval/loss --mode min", [30]),
    ],
)
def test_choosing(run, capsys, flags, steps):
    assert main(["average", str(run), "-o", "out.safetensors", *flags.split()]) == 0
    assert checkpoint.load("out.safetensors")["w"] == np.float32(np.mean(steps))
    paths = [str(checkpoint.steps(run)[step]) for step in steps]
    assert capsys.readouterr().out.endswith(f"of {', '.join(paths)}\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--best 1 --metric acc --mode max", "'eval/loss'"),
        ("--best 5 --metric eval/loss --mode max", "holds 4 checkpoints"),
        ("--best 1 --metric eval/loss", "go together"),
        ("--until 1", "no finished checkpoint"),
        ("--every 0", "--every is 0"),
        ("--every 100", "counts checkpoints"),
    ],
)
def test_bad_choices(run, capsys, flags, message):
    assert main(["average", str(run), "-o", "out.safetensors", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_what_orbax_would_choose(tmp_path):
    managed(tmp_path)
    saved(tmp_path / "best_99", weights(99))
    saved(tmp_path / "x", weights(99)).rename(tmp_path / "40.orbax-checkpoint-tmp")
    theirs = ocp.path.step.standard_name_format().find_all(tmp_path)
    with pytest.raises(ValueError, match="several series.*--match '{step}'"):
        checkpoint.steps(tmp_path)
    steps = list(checkpoint.steps(tmp_path, match="{step}"))
    assert steps == sorted(each.step for each in theirs) == list(LOSSES)
    shutil.rmtree(tmp_path / "best_99")
    with pytest.raises(ValueError, match="is a run.*--last"):
        checkpoint.average([tmp_path])
    for step in LOSSES:
        for folder in ("", "default"):  # As Orbax has done since release 0.12.
            (tmp_path / f"{step}" / folder / "commit_success.txt").touch()
    (tmp_path / "31/commit_success.txt").unlink()
    assert list(checkpoint.steps(tmp_path)) == [2, 9, 10, 30]
    assert checkpoint.steps(tmp_path / "30") == {}


def test_a_checkpoint_that_is_not_chosen_is_not_written_over(capsys):
    for step in (1, 2):
        checkpoint.save(f"step_{step}.safetensors", weights(step))
    assert main(["average", ".", "--last=1", "-o", "step_1.safetensors"]) == 1
    assert "one of the run's" in capsys.readouterr().err


def test_what_flax_would_choose(tmp_path):
    for step in ("-1", "1e-05", "9.5", "10", "tmp"):
        (tmp_path / f"checkpoint_{step}").write_bytes(serialization.to_bytes(weights(0)))
    found = checkpoint.steps(tmp_path)
    assert list(found) == checkpoints.available_steps(tmp_path, step_type=float)
    assert str(found[10]) == checkpoints.latest_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("m_0.25M m_0.5M m_0.75M m_1M", [250_000, 500_000, 750_000, 1_000_000]),
        ("m_900k m_1.5M", [900_000, 1_500_000]),
        ("llama-7B-v1.5-9 llama-7B-v1.5-10", [9, 10]),
        ("weights.02-0.35 weights.10-0.3", [2, 10]),
        ("m_3_val_loss=9 m_4_val_loss=8.5", [3, 4]),
        ("epoch=0-step=500 epoch=0-step=900 epoch=1-step=1500", [500, 900, 1500]),
        ("m_0.35 m_0.4", "unclear"),
        ("loss_3 loss_4", "unclear"),
        ("m_1 m_01", "unclear"),
        ("step_1 best_2", "several series"),
        ("model-00001-of-00002 model-00002-of-00002", "no index"),
    ],
)
@pytest.mark.parametrize("suffix", [".safetensors", ".SAFETENSORS"])
def test_names(names, steps, suffix):
    for name in names.split():
        pathlib.Path(name + suffix).touch()
    pathlib.Path("events.out.tfevents.17").write_text("a log")
    if isinstance(steps, str):
        with pytest.raises(ValueError, match=steps):
            checkpoint.steps(".")
    else:
        found = [(step, path.stem) for step, path in checkpoint.steps(".").items()]
        assert found == list(zip(steps, names.split(), strict=False))


@pytest.mark.parametrize(("best", "steps"), [(1.0, [9, 30]), (7.0, [2, 31])])
def test_best_defaults_to_what_the_trainer_ranked_by(tmp_path, capsys, best, steps):
    file = by_trainer(tmp_path) / "checkpoint-31/trainer_state.json"
    state = json.loads(file.read_text())
    state["log_history"].append({"step": 31, "eval_runtime": 0.5})
    file.write_text(json.dumps(state | {"best_metric": best}))
    assert main(["average", ".", "--best=2", "-o", "out.safetensors"]) == 0
    assert checkpoint.load("out.safetensors")["w"] == np.mean(steps)
    assert main(["average", ".", "--best=1", "--metric=eval_runtime", "-o", "out"]) == 1
    assert "which way 'eval_runtime' is better" in capsys.readouterr().err


def test_best_takes_orbaxs_only_metric(tmp_path):
    assert (
        main(["average", str(managed(tmp_path / "run")), "--best=1", "--mode=min", "-o", "out"])
        == 0
    )
    assert checkpoint.load("out")["w"] == 9


@pytest.mark.filterwarnings("ignore:--best")
def test_best_names_the_checkpoints_that_it_passes_over(tmp_path, capsys):
    (by_trainer(tmp_path) / "checkpoint-9/trainer_state.json").unlink()
    assert main(["average", ".", "--best=1", "--metric=eval/loss", "--mode=min", "-o", "out"]) == 0
    assert "passes over checkpoint-9, where no 'eval/loss'" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:--best")
def test_best_names_a_checkpoint_whose_metric_is_text(tmp_path, capsys):
    file = by_trainer(tmp_path) / "checkpoint-9/trainer_state.json"
    state = {"global_step": 9, "log_history": [{"step": 9, "eval/loss": "0.1"}]}
    file.write_text(json.dumps(state))
    assert main(["average", ".", "--best=1", "--metric=eval/loss", "--mode=min", "-o", "out"]) == 0
    assert "checkpoint-9, where no 'eval/loss' was recorded as a number" in capsys.readouterr().err


def test_a_stray_safetensors_file_hides_no_step(tmp_path, capsys):
    for step in (1, 2):
        saved(tmp_path / f"folders/step_{step}/state", weights(step))
        np.savez(f"model_{step}.npz", **weights(step))
    assert main(["average", "folders", "--all", "-o", "folders/step_1/mean.safetensors"]) == 1
    assert "lies in one" in capsys.readouterr().err
    checkpoint.save("folders/step_1/mean.safetensors", weights(9))
    checkpoint.write_average("avg_5.safetensors", ["model_1.npz"])
    assert list(checkpoint.steps("folders")) == list(checkpoint.steps(".")) == [1, 2]


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("seed0_step100 seed0_step150", [100, 150]),
        ("step100_1798301824 step200_1798301999", [100, 200]),
        ("step100_2026-12-29_23-59-00 step200_2026-12-30_00-10-00", [100, 200]),
        ("step100_lr0.01 step200_lr0.001", [100, 200]),
        ("step100_loss=3.5 step200_loss=nan", [100, 200]),
        ("meanflow_100 meanflow_200", [100, 200]),
        ("step100_lr1e-3 step200_lr1e-4", [100, 200]),
        ("ep1-ba100 ep2-ba200", [100, 200]),
        ("batch32_step100 batch32_step200", [100, 200]),
        ("batch100 batch200", [100, 200]),
        ("epoch=0-step=0 epoch=0-step=100 epoch=49-step=5000", [0, 100, 5000]),
    ],
)
def test_a_run_differs_only_in_progress_and_metrics(names, steps):
    for name in names.split():
        checkpoint.save(f"{name}.safetensors", weights(1))
    assert list(checkpoint.steps(".")) == steps


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("seed0_step100 seed0_step200 seed1_step150", 2),
        ("step100_seed0 step200_seed0 step150_seed1", 2),
        ("wd0.1_step100 wd0.3_step200", 1),
        ("stage1_step10000 stage2_step2000", 1),
        ("epoch1_step500 epoch2_step100", 1),
        ("step100 step200 step100_ema step200_ema", 2),
        ("checkpoint_900 checkpoint_1000 resumed_checkpoint_1100", 2),
        ("model_v1.9 model_v1.10", 2),
        ("m_1 m_2 gpt2", 2),
        ("exp1 exp2", 2),
    ],
)
def test_other_names_are_refused_with_a_match_that_picks_one_run(capsys, names, chosen):
    for n, name in enumerate(names.split()):
        checkpoint.save(f"run/{name}.safetensors", weights(n))
    command = "average run --last 1 -o out.safetensors".split()
    flag, glob = advice(capsys, command, "--match")
    found = checkpoint.steps("run", match=glob).values()
    assert [path.stem for path in found] == names.split()[:chosen]
    assert main([*command, flag, glob]) == 0
    assert checkpoint.load("out.safetensors")["w"] == chosen - 1


def test_match_may_say_where_the_step_is():
    for name in ("llama-7B-900.r3", "llama-7B-1000.r1"):
        checkpoint.save(f"{name}.safetensors", weights(1))
    assert list(checkpoint.steps(".", match="llama-7B-{step}.*")) == [900, 1000]


def test_lerobots_steps():
    for n in (1, 3):
        step = pathlib.Path(f"run/00{n}000")
        for part, value in (("pretrained_model", n), ("pretrained_model_ema", 10 * n)):
            checkpoint.save(step / part / "model.safetensors", weights(value))
            (step / part / "config.json").write_text("{}")
        checkpoint.save(step / "training_state/optimizer_state.safetensors", weights(n))
        (step / "training_state/ema_state.pt").write_bytes(pickle.dumps(n))
    assert main("average run --all --format same -o same".split()) == 0
    assert checkpoint.load("same/pretrained_model")["w"] == 2
    assert checkpoint.load("same/training_state/optimizer_state.safetensors")["w"] == 3
    for flags, expected in (([], 2), (["--ema"], 20)):
        assert main(["average", "run", "--all", *flags, "-o", "out.safetensors"]) == 0
        assert checkpoint.load("out.safetensors")["w"] == expected


def test_match_and_from(capsys):
    for name in ("seed0_step1", "seed1_step2", "seed0_step3", "seed0_step5", "warmup_0"):
        checkpoint.save(f"{name}.safetensors", weights(int(name[-1])))
    assert list(checkpoint.steps(".", match="*")) == [0, 1, 2, 3, 5]
    assert main("average . --match seed0_* --from 2 -o out".split()) == 0
    assert checkpoint.load("out")["w"] == 4
    for flags, message in [
        ("--match seed9*", "No entry of . with a number in its name matches 'seed9*'"),
        ("--match seed0* --until 0", "steps go from 1 to 5"),
        ("--match seed0* --from 6", "--from 6 leaves no"),
    ]:
        assert main(["average", ".", "-o", "out", *flags.split()]) == 1
        assert message in capsys.readouterr().err


def test_an_empty_step_is_a_doubt_unless_it_is_the_newest(doubts):
    for step in (1, 3, 4):
        checkpoint.save(f"checkpoint-{step}/model.safetensors", weights(step))
    pathlib.Path("checkpoint-5").mkdir()
    assert list(checkpoint.steps(".")) == [1, 3, 4]
    pathlib.Path("checkpoint-2").mkdir()
    assert main("average . --last 2 -o two".split()) == 0
    assert not doubts
    assert main("average . --last 3 -o three".split()) == 0
    assert "checkpoint-2 is passed over, since it holds no weights" in doubts.pop()


def test_a_restarted_transformers_run(tmp_path, capsys):
    file = by_trainer(tmp_path) / "checkpoint-31/trainer_state.json"
    file.write_text(file.read_text().replace('"loss": -9', '"loss": -8'))
    for words in (". --all", ". --last=1", "checkpoint-31 checkpoint-30"):
        assert main(["average", *words.split(), "-o", "out"]) == 1
        assert "loss at step 9 of -9 and of -8" in capsys.readouterr().err
    assert main("average . --until 30 -o out".split()) == 0


def test_only_the_newest_step_needs_its_trainer_state(tmp_path):
    (by_trainer(tmp_path) / "checkpoint-9/trainer_state.json").unlink()
    assert list(checkpoint.steps(".")) == list(LOSSES)
    pathlib.Path("checkpoint-31/trainer_state.json").unlink()
    assert list(checkpoint.steps(".")) == [2, 9, 10, 30]


def states(**steps):
    for name, step in steps.items():
        pathlib.Path(name).write_bytes(
            serialization.to_bytes({"params": weights(step), "step": step})
        )
    return list(steps)


def test_a_recorded_step_that_contradicts_the_names():
    with pytest.raises(ValueError, match="records step 900 and step_2 step 20"):
        checkpoint.average(states(step_1=900, step_2=20))


def test_listed_steps_of_one_run_go_in_order_each_with_its_weight():
    paths = states(step_100=100, step_80=80, step_90=90)
    checkpoint.write_average("out", paths, [3, 1, 0], format="same")
    assert checkpoint.load("out")["w"] == 95
    assert checkpoint.load("out", item="step") == 100


def test_an_averaged_orbax_step_has_no_metrics(tmp_path, capsys):
    managed(tmp_path / "run")
    assert main("average run --last 2 --format same -o averaged/31".split()) == 0
    with ocp.CheckpointManager(tmp_path / "averaged") as manager:
        assert manager.restore(31, args=ocp.args.StandardRestore(weights(0)))["w"] == 30.5
        assert not manager.metadata(31).metrics
    assert printed_json(capsys, "inspect", "averaged")["steps"][0]["metrics"] == {}


@pytest.mark.parametrize(
    "command", ["average RUN --all", "average RUN", "inspect RUN", "rebuild RUN --swa 1"]
)
def test_a_run_that_is_not_where_it_was_said_to_be(tmp_path, capsys, command):
    saved(tmp_path / "job/checkpoints/1/items", weights(1))
    output = [] if "inspect" in command else ["-o", "out"]
    for run, message in (
        ("job", "job/checkpoints does. Name that folder"),
        ("gone", "There is no"),
    ):
        assert main([*command.replace("RUN", run).split(), *output]) == 1
        assert message in capsys.readouterr().err


def test_our_own_outputs_in_a_run_raise_no_doubt(capsys):
    for step in (1, 3):
        checkpoint.save(f"run/unet_{step}.safetensors", weights(step))
    for output in ("ema_last2/", "best_2.safetensors", "top2.npz", "orbax_2 --format orbax", "x"):
        assert main(f"average run --all -o run/{output}".split()) == 0
    assert checkpoint.load("run/x")["w"] == 2
    capsys.readouterr()
    assert main("inspect run --json".split()) == 0
    found = json.loads(capsys.readouterr().out)
    assert ([each["step"] for each in found["steps"]], found["doubts"]) == ([1, 3], [])


def test_an_output_that_is_named_as_a_step_is_passed_over():
    for step in (1, 2):
        checkpoint.save(f"step_{step}.safetensors", weights(step))
    assert main("average . --all -o step_3.safetensors".split()) == 0
    assert list(checkpoint.steps(".")) == [1, 2]
