"""Logs on disk to a checked, prepared store, and from there to streams of batches."""
