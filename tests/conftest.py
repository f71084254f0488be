import warnings

import pytest

import _ema_jax.cli


@pytest.fixture(autouse=True)
def doubts(monkeypatch):
    """What the command warned of. It prints warnings whatever the filters say, so a test would not
    notice one. Those that a test leaves in this list are raised again at its end."""
    shown = []
    show = _ema_jax.cli.show_warning
    monkeypatch.setattr(_ema_jax.cli, "show_warning", lambda text: shown.append(text) or show(text))
    yield shown
    for text in shown:
        warnings.warn(text, stacklevel=1)
