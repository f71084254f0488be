"""Runs each page's Python samples and `ema-jax` commands, in order."""

import os
import pathlib
import re
import shlex
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from ema_jax.cli import main

ROOT = pathlib.Path(__file__).parent.parent


def samples(page):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [(kind, code) for kind, code in blocks if kind == "python" or "ema-jax " in code]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if samples(page)]


def make_readers_own_files():
    """What the README's commands expect: a run as transformers saves it, and a scoring program."""
    for step in range(100, 801, 100):
        folder = pathlib.Path("run", f"checkpoint-{step}")
        folder.mkdir(parents=True)
        save_file({"w": np.full(4, step, np.float32)}, folder / "model.safetensors")
        (folder / "config.json").write_text("{}")
    pathlib.Path("score.py").write_text("print(1)")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # For --eval.
    if page.name == "README.md":
        make_readers_own_files()
    namespace = {"__name__": "__main__"}
    for kind, code in samples(page):
        if kind == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for line in re.findall(r"^ema-jax (.*)", code, re.MULTILINE):
            assert main(shlex.split(line, comments=True)) == 0, line
