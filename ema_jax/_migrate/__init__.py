"""Changing the averages of a run in progress. Start with `migrate.py`."""
