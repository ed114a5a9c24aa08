"""Settling how a log is read: by its layout, and by checks against its rows."""
