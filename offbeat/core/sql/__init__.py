"""SQL over a row's own columns. Only what has some imports this, as it needs DuckDB and Arrow."""
