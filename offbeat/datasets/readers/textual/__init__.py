"""CSV and JSON, as people and programs save them."""
