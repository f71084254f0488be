"""Weights in files: saving, loading, and averaging a run's checkpoints."""

from ema_jax.checkpoint._average import average, load, steps, write_average
from ema_jax.checkpoint._export import export, resume, save
from ema_jax.checkpoint._load_ema import load_ema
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
