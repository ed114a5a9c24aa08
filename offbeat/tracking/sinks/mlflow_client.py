"""A client for a store and its registry, and what every user of one needs."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from offbeat.core.uris import public_uri
from offbeat.errors import OffbeatError, TrainingError
from offbeat.tracking.tracker import PRIVATE

os.environ.update(PRIVATE)

from mlflow import MlflowClient
from mlflow.entities import Metric as Metric
from mlflow.entities import RunTag
from mlflow.exceptions import MlflowException

_USUAL_EXPERIMENT = "offbeat"
_FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}  # not for language models


def registry_uri(store: str) -> str:
    return os.environ.get("MLFLOW_REGISTRY_URI") or store


def database_of(uri: str) -> Path | None:
    return Path(uri.removeprefix("sqlite:///")) if uri.startswith("sqlite:///") else None


def client_for(store: str) -> Any:
    # Two processes that both create the tables would leave a broken store.
    with _creating(store):
        client = MlflowClient(store, registry_uri(store))
    if database_of(registry := registry_uri(store)) and registry != store:
        with _creating(registry):
            client.search_registered_models(max_results=1)
    return client


def _creating(uri: str) -> Any:
    file = database_of(uri)
    return FileLock(file.with_name(f".{file.name}.lock")) if file else nullcontext()


def experiment_id(client: Any, store: str, name: str | None) -> str:
    if name in (None, "", _USUAL_EXPERIMENT):
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _USUAL_EXPERIMENT
    if client.get_experiment_by_name(name) is None:
        artifacts = (file.parent / "mlruns").as_uri() if (file := database_of(store)) else None
        try:
            client.create_experiment(name, artifacts, _FOR_TRAINING)
        except MlflowException:
            if client.get_experiment_by_name(name) is None:  # another job may have just made it
                raise
    return str(client.get_experiment_by_name(name).experiment_id)


@contextmanager
def failures_explained(store: str, prefix: str = "") -> Iterator[None]:
    """In one line, and without the credentials that a URI may hold."""
    try:
        yield
    except OffbeatError:
        raise
    except Exception as error:  # from a database's driver, a web client or an object store
        cause = str(error)
        for uri in (store, registry_uri(store)):
            cause = cause.replace(uri, public_uri(uri))
        cause = cause.strip().partition("\n")[0] or type(error).__name__
        raise TrainingError(prefix + cause) from error


def as_tags(texts: Mapping[str, str]) -> list[RunTag]:
    return [RunTag(as_key(name), text[:8000]) for name, text in texts.items()]


def as_key(name: str) -> str:
    parts = re.sub(r"[^\w.\-/ ]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:250]
