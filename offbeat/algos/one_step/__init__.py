"""Algorithms for logs in which a decision has no bearing on the next."""
