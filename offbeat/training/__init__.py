"""Whole jobs: their settings, their loop and their folder."""
