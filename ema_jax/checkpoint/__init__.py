"""Weights in files: plain safetensors, and the average inside an Orbax checkpoint."""

from ema_jax.checkpoint._average import average, write_average
from ema_jax.checkpoint._export import export, load, resume, save, write_together
from ema_jax.checkpoint._load_ema import StoredAverage, load_ema, open_run_state

__all__ = ["average", "export", "load", "load_ema", "resume", "save"]
