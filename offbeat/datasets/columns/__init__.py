"""Second stage: a reader's tables become uniform, checked rows."""
