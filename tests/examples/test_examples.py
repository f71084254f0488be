"""Runs each script of examples/ as a user would, and then a probe that reads what it stored.

`EMA_JAX_TRAINERS` names a folder with one virtual environment for each trainer, as `.ci/run
trainers` makes it. Each example is one test, since its start-up costs far more than its checks.
"""

import os
import pathlib
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tests.reference import float64_average, warm_decays

ROOT = pathlib.Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PROBES = pathlib.Path(__file__).with_name("probes")
SCRIPTS = {
    "tunix": "tunix_lora.py",
    "maxtext": "maxtext_pretrain.py",
    "kauldron": "kauldron_mlp.py",
    "levanter": "levanter_gpt2.py",
    "nnx": "nnx_loop.py",
}
# Trainers reach for clouds and trackers, so they get a network of their own with loopback alone.
LOOPBACK_ALONE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def python_of(trainer):
    if "EMA_JAX_TRAINERS" not in os.environ:
        pytest.fail("Run `.ci/run trainers`, or set EMA_JAX_TRAINERS to the trainers' folder.")
    return pathlib.Path(os.environ["EMA_JAX_TRAINERS"]).resolve() / trainer / "bin" / "python"


def run_example(name, folder):
    """The probe's readings, with the loss that the example printed for its average."""
    python = pathlib.Path(sys.executable) if name == "nnx" else python_of(name)
    isolation = [] if name == "nnx" else LOOPBACK_ALONE
    environment = os.environ | {
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}{os.pathsep}{EXAMPLES}",
        "JAX_PLATFORMS": "cpu",
        # The probe's runs repeat the example's, so they need not compile again.
        "JAX_COMPILATION_CACHE_DIR": str(folder / "jax_cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "HOME": str(folder),
    }

    def run(script):
        process = subprocess.run(
            [*isolation, python, script, folder],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        assert process.returncode == 0, process.stdout[-8000:]
        return process.stdout

    output = run(EXAMPLES / SCRIPTS[name])
    assert re.findall(r"(?:UserWarning: .*average|ema-jax: warning).*", output) == []
    run(PROBES / f"{name}_probe.py")
    with np.load(folder / "readings.npz") as stored:
        readings = {key: np.float64(value) for key, value in stored.items()}
    readings["printed_loss"] = float(re.findall(r"Loss of the average: ([\d.]+)", output)[0])
    return readings


def expected_average(weights):
    """Of `ema(0.999)`, started at the first row."""
    return float64_average(weights[0], weights[1:], warm_decays(0.999, len(weights) - 1))[-1]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def check_run(readings):
    """Row `n` of the weights is after `n` steps."""
    weights = readings["weights"]
    assert abs(readings["average"] - weights[-1]).max() > 1e-3  # Or the rest would show nothing.
    assert_close(readings["average"], expected_average(weights))
    assert_close(readings["mean"], weights[-4:].mean(axis=0))

    np.testing.assert_array_equal(weights[-1], readings["unbroken_weights"])
    np.testing.assert_array_equal(readings["average"], readings["unbroken_average"])

    assert abs(readings["average_loss"] - readings["mean_loss"]) > 1e-4  # The weights matter.
    assert readings["printed_loss"] == pytest.approx(readings["average_loss"], abs=1e-5)


def check_added_after_four_steps(readings):
    weights = readings["weights"]
    assert_close(readings["late_weights"], weights[-1])
    assert_close(readings["late_average"], expected_average(weights[4:]))


@pytest.mark.trainers
def test_maxtext(tmp_path):
    readings = run_example("maxtext", tmp_path)
    check_run(readings)
    check_added_after_four_steps(readings)
    # The fine-tune's average has nothing of the random weights that its optimizer was built on.
    assert abs(readings["tuned_weights"][0] - readings["mean"]).max() < 0.02  # One step of AdamW.
    assert_close(
        readings["tuned_average"], expected_average([readings["mean"], *readings["tuned_weights"]])
    )


@pytest.mark.trainers
@pytest.mark.parametrize("trainer", ["kauldron", "tunix", "levanter"])
def test_trainer(trainer, tmp_path):
    readings = run_example(trainer, tmp_path)
    check_run(readings)
    check_added_after_four_steps(readings)


@pytest.mark.slow
def test_nnx_loop(tmp_path):
    readings = run_example("nnx", tmp_path)
    check_run(readings)
    expected = readings["weights"][1:].mean(axis=0)
    np.testing.assert_allclose(readings["rebuilt_mean"], expected, rtol=0, atol=1e-4)


def page_sections():
    """Each section of the page "Your trainer" that names an example, by that example."""
    sections = (ROOT / "docs" / "trainers.md").read_text("utf-8").split("\n## ")[1:]
    return {
        name: section for section in sections for name in re.findall(r"examples/(\w+\.py)", section)
    }


@pytest.mark.parametrize("script", SCRIPTS.values())
def test_the_page_shows_the_examples_own_lines(script):
    source = (EXAMPLES / script).read_text("utf-8")
    marked = re.findall(r"^ *# >>> (.*?\n)(.*?)^ *# <<<$", source, re.DOTALL | re.MULTILINE)
    blocks = [f"# {title}{textwrap.dedent(lines)}" for title, lines in marked]
    section = page_sections()[script]
    (shown,) = re.findall(r"```py\n(.*?)```", section, re.DOTALL)
    assert re.findall(".+", shown) == re.findall(".+", "".join(blocks))  # Blank lines aside.

    (command,) = re.findall(r'command = "(ema-jax .*)"', source)
    assert f"`{command}`" in section


@pytest.mark.parametrize("trainer", ["tunix", "maxtext", "kauldron", "levanter"])
def test_the_page_gives_the_pinned_version(trainer):
    requirements = (EXAMPLES / "requirements" / f"{trainer}.txt").read_text()
    (pin,) = re.findall(rf"^[\w-]*{trainer}==\S+", requirements, re.MULTILINE)
    assert f"`{pin}`" in page_sections()[SCRIPTS[trainer]]


@pytest.mark.slow
def test_in_flow_matching_the_averages_beat_the_raw_weights(tmp_path):
    command = [sys.executable, EXAMPLES / "flow_matching.py", tmp_path / "snapshots"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    raw, tracked, rebuilt = (float(line.rpartition(": ")[2]) for line in printed.splitlines())
    assert max(tracked, rebuilt) < raw
