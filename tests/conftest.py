import warnings

import pytest

import ema_jax.cli


@pytest.fixture(autouse=True)
def doubts(monkeypatch):
    """What the command warned of. It prints warnings whatever the filters say, so a test would not
    notice one. Those that a test leaves in this list are raised again at its end."""
    shown = []
    show = ema_jax.cli.show_warning
    monkeypatch.setattr(ema_jax.cli, "show_warning", lambda text: shown.append(text) or show(text))
    yield shown
    for text in shown:
        warnings.warn(text, stacklevel=1)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
