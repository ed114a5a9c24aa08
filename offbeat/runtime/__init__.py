"""Starting Ray privately, and running work on it."""
