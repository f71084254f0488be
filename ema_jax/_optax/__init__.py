"""The transform, and finding, checking and changing its state."""
