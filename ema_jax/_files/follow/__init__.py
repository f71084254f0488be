"""Folding a run's checkpoints into a float32 average as they appear. Start with `follower.py`."""
