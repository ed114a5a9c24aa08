"""Bringing an MLflow run up to date with its folder. Doing it again adds nothing twice."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from offbeat.core.settings import flattened
from offbeat.core.uris import public_uri
from offbeat.errors import OffbeatError, TrainingError
from offbeat.tracking.run_files import DatasetRecord, Link, RunFiles
from offbeat.tracking.sinks.mlflow_verdict import (
    METRIC_NAMES,
    TAG_NAMES,
    verdict_metrics,
    verdict_tags,
)
from offbeat.tracking.tracker import patience, prepare_environment

prepare_environment()

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param  # noqa: E402
from mlflow.exceptions import MlflowException  # noqa: E402

from offbeat.tracking.sinks.mlflow_client import (  # noqa: E402
    as_key,
    as_tags,
    client_for,
    experiment_id,
    failures_explained,
)
from offbeat.tracking.sinks.mlflow_model import log_policy, register  # noqa: E402

_DIGEST_LENGTH = 32  # MLflow refuses more than 36 characters
_STATUS = {"finished": "FINISHED", "failed": "FAILED"}  # a job that left no result was killed
_TOO_BUSY = re.compile(r"too many (408|429|5\d\d) error|error code (408|429|5\d\d)")
_BUSY_SECONDS = 60
_NO_METRICS = ("timestamp", "step")


class Sink:
    """Continues the folder's run if the store has it, and otherwise starts one."""

    def __init__(self, folder: Path, tracking_uri: str, register_as: str | None = None) -> None:
        self._files, self._uri = RunFiles(folder), tracking_uri
        self._settings = self._files.settings()
        self._own = self._settings.get("mlflow") or {}
        self._register_as = register_as or self._own.get("register_as")
        self._client: Any = None
        self._run: Any = None  # as it was when opened; None again after a failure
        self._last_step, self._has_parent = -1, False
        self._scalar_steps: dict[str, set[int]] = {}

    def send(self, is_running: bool) -> None:
        """A running job's next call tries again. Its last waits for a store that was ever there."""
        until = time.monotonic() + _BUSY_SECONDS
        for attempt in count():  # MLflow never repeats a request that creates something
            is_patient = not is_running and (attempt or self._files.link().run_id)
            try:
                with patience() if is_patient else nullcontext():
                    self._catch_up(is_running)
                return
            except TrainingError as error:
                if is_running or not _TOO_BUSY.search(str(error)) or time.monotonic() > until:
                    raise
            time.sleep(2**attempt / 10)

    def _catch_up(self, is_running: bool) -> None:
        try:
            with failures_explained(self._uri):
                if self._run is None:
                    self._open(is_running)
                    self._describe()
                self._adopt()
                self._send_metrics()
                if not is_running:
                    self._conclude()
        except OffbeatError:
            self._run = None
            raise

    @property
    def _id(self) -> str:
        return str(self._run.info.run_id)

    def _open(self, is_running: bool) -> None:
        self._client = client_for(self._uri)
        client, link, run = self._client, self._files.link(), None
        try:
            run = client.get_run(link.run_id) if link.run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        if run is None or run.info.lifecycle_stage != "active":
            experiment = experiment_id(client, self._uri, self._own.get("experiment"))
            name = self._own.get("run_name") or self._files.path.name
            run = client.create_run(experiment, self._start_time(), run_name=name)
            self._files.write_link(Link(public_uri(self._uri), run.info.run_id, experiment))
        elif is_running:
            client.update_run(run.info.run_id, status="RUNNING")
        self._run, self._last_step = run, int(run.data.metrics.get("updates", -1))
        self._has_parent, self._scalar_steps = "mlflow.parentRunId" in run.data.tags, {}

    def _start_time(self) -> int:
        files = self._files
        return int(1000 * (files.sweep_file if files.is_sweep else files.job_file).stat().st_mtime)

    def _describe(self) -> None:
        """MLflow never changes a param, so one that differs after a resume becomes a tag."""
        known, facts = self._run.data.params, self._files.facts()
        texts = {as_key(name): str(v)[:6000] for name, v in flattened(self._settings).items()}
        tags = {f"resumed.{k}": text for k, text in texts.items() if known.get(k, text) != text}
        if facts:
            tags |= {f"version.{name}": text for name, text in facts.versions.items()}
        tags["offbeat.folder"] = str(self._files.path)
        if commit := tags.get("version.git_commit"):
            tags["mlflow.source.git.commit"] = commit
        params = [Param(*pair) for pair in texts.items() if pair[0] not in known]
        self._client.log_batch(self._id, params=params, tags=as_tags(tags))
        if facts and self._last_step < 0:
            self._client.log_inputs(self._id, datasets=list(map(_dataset, facts.datasets)))
            if facts.logged_return_mean is not None:
                self._log_changed({"logged_return_mean": facts.logged_return_mean}, 0)

    def _adopt(self) -> None:
        sweep = RunFiles(self._files.path.parent)
        if not self._has_parent and sweep.is_sweep and (parent := sweep.link().run_id):
            self._client.set_tag(self._id, "mlflow.parentRunId", parent)
            self._has_parent = True

    def _send_metrics(self) -> None:
        # Steps that are done again after a fault are already there.
        rows = [row for row in self._files.progress() if row["updates"] > self._last_step]
        for first in range(0, len(rows), 20):
            chunk = rows[first : first + 20]
            points = [point for row in chunk for point in _points(row, row["updates"])]
            points.sort(key=lambda point: point.key == "updates")  # it marks a row as sent
            self._client.log_batch(self._id, metrics=points)
            self._last_step = int(chunk[-1]["updates"])
        by_hand = [
            point
            for row in self._files.scalars()
            for point in _points(row, row["step"])
            if point.key not in ("iteration", "updates") and self._is_new(point)
        ]
        if by_hand:
            self._client.log_batch(self._id, metrics=by_hand)

    def _is_new(self, point: Metric) -> bool:
        if point.key not in self._scalar_steps:
            history = self._client.get_metric_history(self._id, point.key)
            self._scalar_steps[point.key] = {earlier.step for earlier in history}
        is_new = point.step not in self._scalar_steps[point.key]
        self._scalar_steps[point.key].add(point.step)
        return is_new

    def _conclude(self) -> None:
        """The status goes first, since a job that is being stopped has little time."""
        files, client = self._files, self._client
        result, evaluation = files.result(), files.evaluation()
        status = _STATUS.get(result.get("status", ""), "KILLED")
        if client.get_run(self._id).info.status != status:
            client.set_terminated(self._id, status)
        if evaluation:
            self._send_verdict(evaluation)
        settings = files.sweep_file if files.is_sweep else files.job_file
        others = files.result_file, files.members_file, files.facts_file, files.evaluation_file
        pages = files.report_file, files.explanation_file, files.choice_file
        for file in filter(
            Path.exists,
            (*pages, settings, files.distributions_file, *others),
        ):
            client.log_artifact(self._id, str(file))
        if status == "FINISHED" and files.policy.is_dir():
            self._log_model(result["weights_sha256"])

    def _send_verdict(self, evaluation: Mapping[str, Any]) -> None:
        """What only an earlier evaluation had must go. MLflow deletes no metric, so it gets NaN."""
        files, known = self._files, self._client.get_run(self._id).data
        of_training = {
            as_key(name) for row in (*files.progress(), *files.scalars()) for name in row
        }
        earlier = filter(METRIC_NAMES.match, known.metrics.keys() - of_training)
        metrics = dict.fromkeys(earlier, math.nan) | verdict_metrics(evaluation)
        self._log_changed(metrics, max(self._last_step, 0))
        tags = verdict_tags(evaluation)
        for name in filter(TAG_NAMES.match, known.tags.keys() - tags.keys()):
            self._client.delete_tag(self._id, name)
        self._client.log_batch(self._id, tags=as_tags(tags))

    def _log_model(self, checksum: str) -> None:
        files, link = self._files, self._files.link()
        if link.model_of != checksum or not link.model_uri:
            uri = log_policy(self._client, self._run, files.policy, max(self._last_step, 0))
            files.write_link(link := replace(link, model_uri=uri, model_of=checksum, registered={}))
        if self._register_as:
            version = register(self._client, self._register_as, str(link.model_uri), self._id)
            registered = link.registered | {self._register_as: version}
            files.write_link(replace(link, registered=registered))

    def _log_changed(self, values: Mapping[str, float], step: int) -> None:
        known, now = self._client.get_run(self._id).data.metrics, int(time.time() * 1000)
        points = [
            Metric(name, value, now, step)
            for name, value in values.items()
            if str(known.get(name)) != str(float(value))  # as text, NaN equals NaN
        ]
        self._client.log_batch(self._id, metrics=points)


def _points(row: Mapping[str, float], step: float) -> Iterator[Metric]:
    moment = int(1000 * row.get("timestamp", time.time()))
    for name, value in row.items():
        if name not in _NO_METRICS:
            yield Metric(as_key(name), value, moment, int(step))


def _dataset(record: DatasetRecord) -> DatasetInput:
    kind = record.source.partition("://")[0] if "://" in record.source else "local"
    profile = json.dumps({"num_rows": record.accounting["rows"], **record.accounting})
    source = json.dumps({"uri": record.source})
    name, digest = record.name[:500], record.digest[:_DIGEST_LENGTH]
    dataset = Dataset(name, digest, kind, source, None, profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])
