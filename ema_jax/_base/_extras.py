"""Optional dependencies."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports a module, or names the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, from ema-jax's extra '{extra}'. "
            f'In the checkout, run: pip install ".[{extra}]"'
        ) from None
