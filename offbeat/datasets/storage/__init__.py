"""Where logs and prepared stores live."""
