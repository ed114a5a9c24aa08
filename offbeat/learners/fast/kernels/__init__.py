"""The learner's heaviest arithmetic on a CPU, in C. Training never requires it."""
