"""Importing Keras, with an error that says how to get it and its JAX backend."""

from _ema_jax.text import require

_NEEDS_JAX = "ema_jax.keras needs Keras's JAX backend. Set KERAS_BACKEND=jax before Python starts."

try:
    import keras
except ModuleNotFoundError as error:
    # Importing Keras imports its backend, which is TensorFlow unless the user chose another.
    # https://github.com/keras-team/keras/blob/v3.16.0/keras/src/backend/__init__.py
    if str(error.name).startswith(("tensorflow", "torch")):
        raise ImportError(_NEEDS_JAX) from error
    keras = require("keras", "keras")


def check_backend() -> None:
    """Refuses any backend but JAX."""
    backend = keras.config.backend()
    if backend != "jax":
        raise ValueError(f"The backend is {backend!r}, but {_NEEDS_JAX}")
