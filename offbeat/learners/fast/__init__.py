"""Optional speed. Eager torch defines what is correct, and only this uses its private names."""
