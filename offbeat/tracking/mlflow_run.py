"""A job's MLflow run. Logging happens on a thread, and its failures never fail the job."""

import json
import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offbeat.datasets.places import public_uri

logger = logging.getLogger(__name__)

_DIGEST_LENGTH = 32  # MLflow refuses more than 36 characters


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
    """Continues the run `run_id` if the store has it, and otherwise starts one.

    `on_open` is told the run's id, on the logging thread.
    """

    def __init__(
        self,
        tracking_uri: str,
        experiment: str,
        name: str,
        run_id: str | None = None,
        on_open: Callable[[str], None] = lambda run_id: None,
    ) -> None:
        self.tracking_uri, self.run_id = tracking_uri, run_id
        self._client: Any = None  # set once the run is open
        self._params: dict[str, str] = {}
        self._last_step = -1
        self._has_warned = False
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        _import_mlflow()
        self._calls.put(lambda: on_open(self._open(experiment, name)))
        self._thread = threading.Thread(target=self._work, name="offbeat-mlflow", daemon=True)
        self._thread.start()

    def log_params(self, params: Mapping[str, Any]) -> None:
        """MLflow never changes a param, so one that differs after a resume becomes a tag."""
        from mlflow.entities import Param, RunTag

        def send() -> None:
            texts = {_key(name): str(value)[:6000] for name, value in params.items()}
            new = [Param(*pair) for pair in texts.items() if pair[0] not in self._params]
            changed = [
                RunTag(f"resumed.{name}"[:250], text)
                for name, text in texts.items()
                if self._params.get(name, text) != text
            ]
            self._client.log_batch(self.run_id, params=new, tags=changed)

        self._when_open(send)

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

        def send() -> None:
            if step > self._last_step:  # steps done again after a fault are already there
                self._client.log_batch(self.run_id, metrics=entries)
                self._last_step = step

        self._when_open(send)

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

    def close(self, status: str, seconds: float) -> None:
        """End the run as FINISHED, FAILED or KILLED."""
        self._later("set_terminated", status=status)
        self._calls.put(None)
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._warn(f"no answer within {seconds} s")

    def _open(self, experiment: str, name: str) -> str:
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException

        client, run = MlflowClient(self.tracking_uri), None
        try:
            run = client.get_run(self.run_id) if self.run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        if run is not None and run.info.lifecycle_stage == "active":
            client.update_run(run.info.run_id, status="RUNNING")
            self._params, self._last_step = run.data.params, int(run.data.metrics.get("updates", 0))
        else:
            if client.get_experiment_by_name(experiment) is None:
                with suppress(MlflowException):  # another job may have just created it
                    client.create_experiment(experiment, _artifact_folder(self.tracking_uri))
            if (found := client.get_experiment_by_name(experiment)) is None:
                raise MlflowException(f"the experiment {experiment!r} cannot be created")
            run = client.create_run(found.experiment_id, run_name=name)
        self._client, self.run_id = client, run.info.run_id
        return str(self.run_id)

    def _later(self, method: str, **arguments: Any) -> None:
        self._when_open(lambda: getattr(self._client, method)(self.run_id, **arguments))

    def _when_open(self, call: Callable[[], object]) -> None:
        self._calls.put(lambda: self._client and call())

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


def _artifact_folder(tracking_uri: str) -> str | None:
    """Beside a SQLite store, and not wherever its first job happened to be started."""
    database = tracking_uri.removeprefix("sqlite:///")
    return (
        None if database == tracking_uri else (Path(database).absolute().parent / "mlruns").as_uri()
    )


def _key(name: str) -> str:
    return re.sub(r"[^\w.\-/ ]", "_", name)[:250]
