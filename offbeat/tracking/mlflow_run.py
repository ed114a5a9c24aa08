"""A job's MLflow run. Logging happens on a thread, and its failures never fail the job."""

import json
import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offbeat.datasets.places import public_uri

logger = logging.getLogger(__name__)

START_WAIT_SECONDS = 30
FLUSH_SECONDS = 10
_DIGEST_LENGTH = 32  # MLflow refuses more than 36 characters
_PARAMS_A_REQUEST = 100


@dataclass(frozen=True)
class DatasetRecord:
    name: str
    source: str
    digest: str
    profile: str  # JSON


def default_tracking_uri() -> str:
    """`MLFLOW_TRACKING_URI`, or the SQLite file that `mlflow ui` opens in this folder."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{Path('mlflow.db').absolute()}"


class MlflowRun:
    def __init__(self, tracking_uri: str, experiment: str, name: str) -> None:
        self.tracking_uri = tracking_uri
        self.run_id: str | None = None
        self._client: Any = None
        self._has_warned = False
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        _import_mlflow()
        self._thread = threading.Thread(target=self._work, name="offbeat-mlflow", daemon=True)
        self._calls.put(lambda: self._create(experiment, name))
        self._thread.start()

    def log_params(self, params: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        entries = [Param(_key(name), str(value)[:6000]) for name, value in params.items()]
        for start in range(0, len(entries), _PARAMS_A_REQUEST):
            self._later("log_batch", params=entries[start : start + _PARAMS_A_REQUEST])

    def log_datasets(self, records: Sequence[DatasetRecord]) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        inputs = [
            DatasetInput(
                Dataset(
                    record.name[:500],
                    record.digest[:_DIGEST_LENGTH],
                    record.source.partition("://")[0] if "://" in record.source else "local",
                    json.dumps({"uri": record.source}),
                    profile=record.profile,
                ),
                [InputTag("mlflow.data.context", "training")],
            )
            for record in records
        ]
        self._later("log_inputs", datasets=inputs)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        entries = [Metric(_key(name), float(value), now, step) for name, value in metrics.items()]
        self._later("log_batch", metrics=entries)

    def log_file(self, path: Path) -> None:
        if path.is_dir():
            self._later("log_artifacts", local_dir=str(path), artifact_path=path.name)
        else:
            self._later("log_artifact", local_path=str(path))

    def wait(self, seconds: float) -> bool:
        """Whether everything logged so far was dealt with in time."""
        reached = threading.Event()
        self._calls.put(reached.set)
        return reached.wait(seconds)

    def close(self, status: str) -> None:
        """End the run as FINISHED, FAILED or KILLED."""
        self._later("set_terminated", status=status)
        self._calls.put(None)
        self._thread.join(FLUSH_SECONDS)
        if self._thread.is_alive():
            self._warn(f"no answer within {FLUSH_SECONDS} s")

    def _create(self, experiment: str, name: str) -> None:
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException

        self._client = client = MlflowClient(self.tracking_uri)
        if (found := client.get_experiment_by_name(experiment)) is not None:
            experiment_id = found.experiment_id
        else:
            try:
                experiment_id = client.create_experiment(experiment)
            except MlflowException:  # another job may have just created it
                if (found := client.get_experiment_by_name(experiment)) is None:
                    raise
                experiment_id = found.experiment_id
        self.run_id = client.create_run(experiment_id, run_name=name).info.run_id

    def _later(self, method: str, **arguments: Any) -> None:
        self._calls.put(
            lambda: self.run_id and getattr(self._client, method)(self.run_id, **arguments)
        )

    def _work(self) -> None:
        for call in iter(self._calls.get, None):
            try:
                call()
            except Exception as error:
                self._warn(str(error).partition("\n")[0])

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            where = public_uri(self.tracking_uri)
            logger.warning(
                "MLflow at %s misses some or all of this run (%s). The run folder is complete.",
                where,
                cause.replace(self.tracking_uri, where),
            )


def _import_mlflow() -> None:
    """On the calling thread: imports that race with Ray's or torch's can deadlock."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    import mlflow  # noqa: F401

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)


def _key(name: str) -> str:
    return re.sub(r"[^\w.\-/ ]", "_", name)[:250]
