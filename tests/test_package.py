"""The public API, and what importing it costs. Run as a module, this prints the API."""

import dataclasses
import importlib
import inspect
import os
import pathlib
import re
import subprocess
import sys
import tomllib

import flax
import pytest

import ema_jax
from ema_jax.cli import main

MODULES = ["schedules", "presets", "momentum", "nnx", "keras", "checkpoint", "posthoc"]
OUTPUT = "output format dtype force dry-run leaves json"
JOB = "distributed coordinator processes process-id"
LEAVES = "item ema include exclude"
CHOOSING = "match all from until every last"


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r"<class '.*\.(\w+)'>", r"\1", str(inspect.Signature(bare)))


def public_api():
    for module in (ema_jax, *(getattr(ema_jax, name) for name in MODULES)):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                yield name + signature(value)
            elif inspect.isclass(value):
                if hasattr(value, "_fields"):
                    yield f"{name}: {', '.join(value._fields)}"
                elif not dataclasses.is_dataclass(value):
                    yield name + signature(value.__init__)
                for key, member in vars(value).items():
                    if not key.startswith("_") and isinstance(member, property):
                        yield f"{name}.{key}"
                    elif not key.startswith("_") and inspect.isroutine(getattr(value, key)):
                        yield f"{name}.{key}{signature(getattr(value, key))}"
            elif not inspect.ismodule(value):
                yield name


def test_names_and_signatures_are_pinned():
    pinned = pathlib.Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert list(public_api()) == pinned


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("demo", "seed steps decay output"),
        ("horizon", "steps decay sigma-rel swa schedule flat start-step every plot json"),
        ("average", f"{OUTPUT} {JOB} {LEAVES} {CHOOSING} weights best metric mode"),
        ("search", f"{OUTPUT} {LEAVES} {CHOOSING} eval mode metric budget log plot"),
        ("follow", f"{LEAVES} output dtype match from until sigma-rel decay once json"),
        (
            "rebuild",
            f"{OUTPUT} {JOB} decay sigma-rel swa schedule flat step item tracked match max-error",
        ),
        ("inspect", "match leaves json"),
    ],
)
def test_flags_are_pinned(capsys, command, flags):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(re.findall(r"--([a-z-]+)", capsys.readouterr().out)) == {"help", *flags.split()}


def test_the_version(capsys):
    project = tomllib.loads((pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text())
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"ema-jax {project['project']['version']}\n"


def test_training_loads_nothing_heavy_and_touches_no_device():
    program = """
import sys, jax, optax, flax.training.train_state
jax.config.update("jax_platforms", "no such platform")  # Opening a backend would now raise.
before = set(sys.modules)
from ema_jax import *
print(*(set(sys.modules) - before))
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = "orbax", "flax.nnx", "keras", "matplotlib", "safetensors", "tqdm"
    heavy += "ema_jax.cli", "ema_jax._files"
    assert "ema_jax._kernel" in loaded
    assert [name for name in loaded if name.startswith(heavy)] == []


def test_a_broken_nnx_names_the_cause(monkeypatch):
    monkeypatch.delattr(flax, "nnx", raising=False)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    monkeypatch.delitem(sys.modules, "ema_jax.nnx", raising=False)
    with pytest.raises(ImportError, match=r"cannot import NNX with JAX .*\[nnx\]"):
        importlib.import_module("ema_jax.nnx")


def test_no_test_module_imports_another():
    for file in pathlib.Path(__file__).parent.rglob("*.py"):
        assert not re.search(r"^ *(from|import) tests\b.*\btest_", file.read_text("utf-8"), re.M), (
            file
        )


@pytest.mark.slow
def test_safetensors_need_no_orbax(tmp_path):
    program = """
import logging, sys
from ema_jax import checkpoint, cli
checkpoint.save("a", {"w": 1.0})
assert cli.main(["average", "a", "a", "-o", "b"]) == cli.main(["inspect", "b"]) == 0
assert checkpoint.load("b") == {"w": 1.0}
assert "orbax.checkpoint" not in sys.modules and not logging.root.handlers
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_a_program_can_register_ordered_dict_itself():
    program = """
import collections
from ema_jax import ema
from flax import serialization
serialization.register_serialization_state(collections.OrderedDict, len, None, override=True)
assert serialization.to_state_dict(collections.OrderedDict(a=1)) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "jax"
    print(*public_api(), sep="\n")
