"""The record of a run: on screen, in its folder and in MLflow."""
