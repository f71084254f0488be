"""Averaging checkpoints. Nothing here imports JAX, so the commands on files start quickly."""
