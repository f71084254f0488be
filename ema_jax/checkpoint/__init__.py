"""Weights in files: saving, loading, and averaging a run's checkpoints."""

from ema_jax.checkpoint._average import average, steps, write_average
from ema_jax.checkpoint._export import export, load, resume, save
from ema_jax.checkpoint._inputs import as_far_as, check_alike
from ema_jax.checkpoint._load_ema import StoredAverage, load_ema, open_run_state
from ema_jax.checkpoint._products import refuse_quantised
from ema_jax.checkpoint._soup import Soup, soup

__all__ = [
    "Soup",
    "average",
    "export",
    "load",
    "load_ema",
    "resume",
    "save",
    "soup",
    "steps",
    "write_average",
]
