"""The public API, and what importing it costs. Run as a module, this prints the API."""

import ast
import dataclasses
import inspect
import pathlib
import re
import subprocess
import sys

import pytest

import ema_jax
from ema_jax.cli import main

PACKAGE = pathlib.Path(ema_jax.__file__).parent
MODULES = ["schedules", "presets", "momentum", "nnx", "checkpoint", "posthoc"]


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


def test_names_and_signatures_are_pinned():
    pinned = pathlib.Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert list(public_api()) == pinned


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("demo", "seed steps decay output"),
        ("horizon", "steps decay sigma-rel swa schedule flat start-step every plot"),
        ("average", "output weights last"),
        ("rebuild", "decay sigma-rel swa schedule flat step output"),
        ("inspect", ""),
    ],
)
def test_flags_are_pinned(capsys, command, flags):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(re.findall(r"--([a-z-]+)", capsys.readouterr().out)) == {"help", *flags.split()}


def test_importing_loads_nothing_heavy_and_touches_no_device():
    program = """
import sys, jax, optax, flax.training.train_state
jax.config.update("jax_platforms", "no such platform")  # Opening a backend would now raise.
before = set(sys.modules)
import ema_jax
print(*(set(sys.modules) - before))
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = "orbax", "flax.nnx", "matplotlib", "safetensors", "tqdm", "ema_jax.cli"
    assert "ema_jax._blend" in loaded
    assert [name for name in loaded if name.startswith(heavy)] == []


def test_imports_point_down_the_documented_layers():
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text()
    rows = re.findall(r"^\| [A-Z][^|]*\| (`[^|]*)\|", page, re.MULTILINE)
    layer = {name: n for n, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = layer[file.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ema_jax."):
                assert layer[node.module.split(".")[1]] >= own, (file.name, node.module)


if __name__ == "__main__":
    print(*public_api(), sep="\n")
