"""Set-up for the tests and the docstrings' examples. It runs before JAX opens a backend."""

import os

import jax

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 4)
