"""Where a folder is tracked, and its place on the queue. Importing this does not import MLflow."""

import logging
import os
import shlex
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeFloat, PlainSerializer

from offbeat.core.settings import Settings
from offbeat.core.uris import public_uri
from offbeat.errors import listing, require_extra, require_package
from offbeat.tracking.helper import Queue, background_queue
from offbeat.tracking.run_files import RunFiles

logger = logging.getLogger(__name__)

PRIVATE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",  # a price list of language models, which it would download
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}
# The queue tries again by itself, and MLflow's own patience would last for minutes.
_RETRIES = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"
_IMPATIENT = {
    _RETRIES: "0",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # it logs tracebacks of errors that we report ourselves
}


def prepare_environment() -> None:
    """Before MLflow is imported."""
    os.environ.update(_IMPATIENT | os.environ | PRIVATE)


@contextmanager
def patience(retries: int = 7) -> Iterator[None]:
    """MLflow tries a request again after a refusal that may pass, with ever longer pauses."""
    own = os.environ.get(_RETRIES, "0")
    os.environ[_RETRIES] = str(max(int(own), retries))
    try:
        yield
    finally:
        os.environ[_RETRIES] = own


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


class MlflowSettings(Settings):
    enabled: bool = True
    tracking_uri: Annotated[str, PlainSerializer(public_uri, when_used="json")] | None = None
    experiment: str = "offbeat"
    run_name: str | None = None
    register_as: str | None = None
    flush_seconds: NonNegativeFloat = 60.0  # the longest wait at the end


class TensorBoardSettings(Settings):
    enabled: bool = False
    tags: Annotated[
        tuple[str, ...], BeforeValidator(lambda tags: [tags] if isinstance(tags, str) else tags)
    ] = ("*",)
    step: str = "updates"


class Tracker:
    def __init__(
        self,
        files: RunFiles,
        mlflow: MlflowSettings,
        tensorboard: TensorBoardSettings | None = None,
    ) -> None:
        self._files, self._flush_seconds = files, mlflow.flush_seconds
        self._options: dict[str, dict[str, Any]] = {}
        self._queue: Queue | None = None
        self.uri = tracking_uri(mlflow.tracking_uri, files) if mlflow.enabled else None
        if self.uri:
            require_package("mlflow", "To do without it, pass --set mlflow.enabled=false.")
            self._options["mlflow"] = {"tracking_uri": self.uri}
        if tensorboard and tensorboard.enabled:
            require_extra("tensorboard", "tensorboard")
            self._options["tensorboard"] = {"tags": tensorboard.tags, "step": tensorboard.step}

    @contextmanager
    def started(self) -> Iterator[None]:
        """The folder need not exist yet: the helper's imports overlap the job's own start."""
        with background_queue(set(self._options)) if self._options else nullcontext() as queue:
            self._queue = queue
            yield

    def begin(self) -> None:
        if self.uri and not (link := self._files.link()).run_id:
            self._files.write_link(replace(link, tracking_uri=public_uri(self.uri)))
        self.post()

    def post(self, is_running: bool = True) -> dict[str, int]:
        return {
            sink: self._queue.post(sink, self._files.path, options, is_running)
            for sink, options in self._options.items()
            if self._queue
        }

    def flush(self, most_seconds: float | None = None) -> None:
        """Send the end of the job, and warn of what did not arrive."""
        until = time.monotonic() + min(self._flush_seconds, most_seconds or self._flush_seconds)
        folder = shlex.quote(str(self._files.path))
        for sink, ticket in self.post(is_running=False).items():
            assert self._queue is not None
            if not (cause := self._queue.wait(sink, self._files.path, ticket, until)):
                continue
            where, command = "TensorBoard", "tensorboard"
            if sink == "mlflow":
                where, command = f"MLflow at {public_uri(str(self.uri))}", "sync"
            logger.warning(
                "%s misses some or all of this run (%s). `offbeat %s %s` sends it later.",
                *(where, cause.rstrip("."), command, folder),
            )
        if "tensorboard" in self._options:
            rows = self._files.progress() + self._files.scalars()
            warn_of_absent_tags(self._options["tensorboard"]["tags"], rows)


def warn_of_absent_tags(tags: Iterable[str], rows: list[dict[str, float]]) -> None:
    names = {name for row in rows for name in row}
    absent = [
        tag for tag in tags if tag not in names and not any(fnmatchcase(n, tag) for n in names)
    ]
    if absent and names:
        logger.warning(
            "The tag %s never appeared. There are: %s.", listing(absent), listing(sorted(names), 40)
        )
