"""Types and helpers that every other folder shares."""
