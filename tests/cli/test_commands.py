import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from ema_jax import checkpoint, posthoc
from ema_jax.cli import main
from ema_jax.cli.arguments import parse_arguments
from tests.models import make_state

PNG = b"\x89PNG"


@pytest.mark.slow
def test_the_demo_learns_under_pmap(tmp_path, capsys):
    pytest.importorskip("mnist1d")
    assert main(["demo", "--steps", "400", "--seed", "1", "-o", str(tmp_path / "new")]) == 0
    raw, averaged = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert 60 < raw < averaged
    assert (tmp_path / "new" / "accuracy.png").read_bytes().startswith(PNG)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--decay 0.99999 --flat", ["longer than the run", "77.9%", "Lower the decay"]),
        ("--decay 0.999", ["693 steps", "999.0 steps", "0.0%"]),
        ("--swa 0.2", ["2,500 steps", "2,499.5 steps"]),
        ('--schedule {"name":"half_life","examples":100} --every 4', ["97 steps"]),
        ("--decay 1 --flat", ["100.0%"]),
    ],
)
def test_horizon(tmp_path, capsys, flags, expected):
    plot = tmp_path / "weights.png"
    assert main(["horizon", "--steps", "25000", "--plot", str(plot), *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in expected), printed
    assert plot.read_bytes().startswith(PNG)


def test_inspect_an_exported_file(tmp_path, capsys):
    checkpoint.export(tmp_path / "run", make_state())
    assert main(["inspect", str(tmp_path / "run.ema.safetensors"), "--leaves"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"params/Dense_0/kernel +averaged +\(4, 8\) +float32 +128", printed)
    assert "\nstep: 0\n" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo --decay 1.5", "[0, 1]"),
        ("demo --steps 0", "--steps"),
        ("demo", 'pip install ".[demo]"'),
        ("horizon --steps 9 --decay 0.9 --plot a.png", 'pip install ".[plot]"'),
        ("horizon --steps 200000000 --decay 0.9", "past the limit"),
        ("horizon --steps 9 --sigma-rel 0.4", "0.3003"),
        ("horizon --steps 9 --swa 25", "such as 0.25"),
        ("horizon --steps 9 --swa 1 --flat", "--flat"),
        ("horizon --steps 9 --schedule power", "not JSON"),
        ("inspect missing", "no file missing"),
        ("inspect .", "no Orbax checkpoint"),
        ("rebuild . --decay 0.9 -o a.safetensors", "no posthoc.json"),
    ],
)
def test_bad_input_is_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    for module in ("mnist1d.data", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, module, None)
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_truncated_snapshot_is_one_line(tmp_path):
    tracker, params = posthoc.Tracker(tmp_path), list(np.random.default_rng(0).random((60, 20_000)))
    tracker.save(tracker.transform.update(params, tracker.transform.init(params), params)[1])
    tracker.wait()
    for file in tmp_path.glob("step_1/ocdbt*/d/*"):
        file.write_bytes(file.read_bytes()[:100_000])
    program = "import sys, ema_jax.cli; sys.exit(ema_jax.cli.main())"
    command = [sys.executable, "-c", program, "rebuild", ".", "--sigma-rel=0.1", "-o=a.safetensors"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch("ema-jax: error: Orbax cannot read .*step_1.*\n", result.stderr)
    assert not (tmp_path / "a.safetensors").exists()


@pytest.mark.parametrize("name", "average search follow inspect rebuild horizon demo".split())
def test_help_ends_with_examples_that_parse(capsys, name):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    examples = capsys.readouterr().out.split("examples:")[1].strip().splitlines()
    assert [parse_arguments(shlex.split(x)[1:]).command for x in examples] in (
        [name] * 2,
        [name] * 3,
    )
