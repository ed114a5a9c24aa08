"""Last stage: a prepared store becomes a stream of batches for each learner."""
