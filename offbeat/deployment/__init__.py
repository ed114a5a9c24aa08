"""A policy at work on Ray: scoring a table, and answering requests."""
