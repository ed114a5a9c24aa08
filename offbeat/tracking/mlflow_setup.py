"""Finding the MLflow store, and keeping MLflow to it. Importing this does not import MLflow."""

import os
from pathlib import Path

from offbeat.core.uris import public_uri
from offbeat.tracking.run_files import RunFiles

PRIVATE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",  # a price list of language models, which it would download
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}
# The queue tries again by itself, and MLflow's own patience would last for minutes.
_IMPATIENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


def prepare_environment() -> None:
    """Before MLflow is imported."""
    os.environ.update(_IMPATIENT | os.environ | PRIVATE)


def tracking_uri(given: str | None, files: RunFiles | None = None) -> str:
    """`given`, `MLFLOW_TRACKING_URI`, the store that the run is in, or mlflow.db in this folder."""
    from_environment = os.environ.get("MLFLOW_TRACKING_URI")
    if from_environment and public_uri(from_environment) == given:
        return from_environment  # a stored job has lost its credentials
    uri = (
        given or from_environment or (files and files.link().tracking_uri) or "sqlite:///mlflow.db"
    )
    database = uri.removeprefix("sqlite:///")
    return uri if database == uri else f"sqlite:///{Path(database).expanduser().absolute()}"
