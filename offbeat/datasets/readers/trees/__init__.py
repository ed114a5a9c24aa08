"""Trees of named arrays, whatever holds them: where the steps are, and how they become rows."""
