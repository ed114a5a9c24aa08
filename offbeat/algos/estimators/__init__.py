"""Models that judge a policy. They train on the same learner as any algorithm."""
