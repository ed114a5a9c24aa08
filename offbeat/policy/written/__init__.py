"""Policies that are written down, not trained: uniform, a constant, a rule or a function."""

from offbeat.policy.written.names import is_written, policy_name

__all__ = ["is_written", "policy_name"]
