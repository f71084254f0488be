"""Set-up for the tests and the docstrings' examples. It runs before JAX opens a backend."""

import os

import jax

os.environ.setdefault("MPLBACKEND", "Agg")
jax.config.update("jax_num_cpu_devices", 4)
