"""Launching and planning from Python: `toolkit.run` and `toolkit.estimate`."""
