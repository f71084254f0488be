"""Runs each page's Python samples and `ema-jax` commands, in order."""

import pathlib
import re
import shlex

import pytest

from ema_jax.cli import main

ROOT = pathlib.Path(__file__).parent.parent


def samples(page):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [(kind, code) for kind, code in blocks if kind == "python" or "ema-jax " in code]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if samples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for kind, code in samples(page):
        if kind == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for line in re.findall(r"^ema-jax (.*)", code, re.MULTILINE):
            assert main(shlex.split(line, comments=True)) == 0, line
