"""Checkpoints, resuming and the run's folder."""
