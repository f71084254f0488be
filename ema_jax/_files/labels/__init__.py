"""What a checkpoint holds: which leaves and files are what, and why. Start with `rules.py`."""
