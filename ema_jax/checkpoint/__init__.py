"""Weights in files: plain safetensors, and the average inside an Orbax checkpoint."""

from ema_jax.checkpoint._average import average
from ema_jax.checkpoint._export import export, load, resume, save
from ema_jax.checkpoint._orbax import load_ema

__all__ = ["average", "export", "load", "load_ema", "resume", "save"]
