"""Work that spans jobs: sweeps, choosing among their policies, and the chain of the two."""
