"""The `ema-jax` command. Its commands that need JAX are here, and the rest in `_ema_jax`."""

from _ema_jax.cli import main as main
