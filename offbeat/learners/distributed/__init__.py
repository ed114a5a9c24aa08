"""Learners in Ray actors."""
