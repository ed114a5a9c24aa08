"""The layouts that other tools write."""
