"""Sending a run's folder to MLflow and TensorBoard."""
