"""Third stage: rows become episodes, in shards."""
