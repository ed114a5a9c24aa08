"""Gradient updates for any algorithm. Nothing here names one."""
