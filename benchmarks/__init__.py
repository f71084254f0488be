"""Measurements behind docs/benchmarks.md. Run each module from the repository's root."""
