"""Boosted trees, as the models of logs that are tables."""
