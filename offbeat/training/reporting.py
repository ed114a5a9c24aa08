"""The callbacks that keep a job's records."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from offbeat.datasets.manifest import Manifest
from offbeat.datasets.places import public_uri
from offbeat.tracking.console import ProgressDisplay
from offbeat.tracking.mlflow_run import DatasetRecord, MlflowRun, default_tracking_uri
from offbeat.tracking.progress_file import ProgressFile
from offbeat.training.callbacks import Callback
from offbeat.training.job_files import flattened
from offbeat.training.progress import Progress
from offbeat.training.signals import Stopped

if TYPE_CHECKING:
    from offbeat.training.trainer import Trainer

_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_MLFLOW_START_SECONDS = 20
_MLFLOW_FLUSH_SECONDS = {"finished": 10, "stopped": 4, "failed": 10}


class WriteProgress(Callback):
    def after_setup(self, trainer: "Trainer") -> None:
        self._file = ProgressFile(trainer.folder.progress_file)
        self.after_recovery(trainer.engine.progress)

    def after_recovery(self, progress: Progress) -> None:
        self._file.rewind(progress.iteration)

    def after_result(self, trainer: "Trainer", result: dict[str, float]) -> None:
        self._file.append(result)


class ShowProgress(Callback):
    def __init__(self) -> None:
        self._display: ProgressDisplay | None = None

    def after_setup(self, trainer: "Trainer") -> None:
        self._display = ProgressDisplay(trainer.engine.rules.last_update, trainer.updates)

    def after_result(self, trainer: "Trainer", result: dict[str, float]) -> None:
        if self._display:
            self._display.show(result)

    def on_close(self, trainer: "Trainer") -> None:
        if self._display:
            self._display.close()


class LogToMlflow(Callback):
    def __init__(self) -> None:
        self.run: MlflowRun | None = None
        self._run_id: str | None = None

    def get_state(self) -> Any:
        return self.run.run_id if self.run else self._run_id

    def set_state(self, state: Any) -> None:
        self._run_id = state

    def after_setup(self, trainer: "Trainer") -> None:
        settings, folder = trainer.job.mlflow, trainer.folder
        # The file covers a job that was killed before its first checkpoint.
        with suppress(OSError, ValueError, KeyError, TypeError):
            self._run_id = json.loads(folder.mlflow_file.read_bytes())["run_id"]
        self.run = MlflowRun(
            settings.tracking_uri or default_tracking_uri(),
            settings.experiment,
            settings.run_name or folder.path.absolute().name,
            self._run_id,
            on_open=lambda run_id: folder.write_json(folder.mlflow_file, {"run_id": run_id}),
        )
        self.run.log_params(flattened(trainer.job.to_dict()))
        self.run.log_datasets([_dataset_record(manifest) for manifest in trainer.data.manifests])
        if (logged := trainer.data.return_mean) is not None:
            self.run.log_metrics({"logged_return_mean": logged}, 0)
        # Opening a store is seconds of Python, which would hold the learner up from its thread.
        self.run.wait(_MLFLOW_START_SECONDS)

    def after_result(self, trainer: "Trainer", result: dict[str, float]) -> None:
        if self.run:
            self.run.log_metrics(result, trainer.updates)

    def on_close(self, trainer: "Trainer") -> None:
        if not self.run:
            return
        folder = trainer.folder
        for path in (folder.job_file, folder.result_file, folder.policy):
            if trainer.status == "finished" and path.exists():
                self.run.log_file(path)
        self.run.close(_MLFLOW_STATUS[trainer.status], _MLFLOW_FLUSH_SECONDS[trainer.status])


def summary(
    trainer: "Trainer", error: BaseException | None, run: MlflowRun | None
) -> dict[str, Any]:
    """What result.json holds. It describes the last checkpoint, which a finished job ends on."""
    engine = trainer.engine
    progress = engine.saved.state.progress
    best = progress.best and engine.checkpointer.folder.path(progress.best.updates).name
    return {
        "status": trainer.status,
        "stopped_by": error.signal.name
        if isinstance(error, Stopped)
        else engine.rules.reason(progress),
        "error": str(error) if isinstance(error, Exception) else None,
        "algorithm": trainer.job.algo.name,
        "updates": progress.updates,
        "weights_sha256": engine.saved.learner.weights_sha256(),
        "mlflow_run_id": run.run_id if run else None,
        "mlflow_tracking_uri": public_uri(run.tracking_uri) if run else None,
        "out": str(trainer.folder.path),
        "best_checkpoint": best,
        "restarts": engine.restarts,
        "data_digest": engine.data.digest,
        "logged_return_mean": engine.data.return_mean,
        "return_mean": progress.last_result.get("evaluation/return_mean"),
        "setup_seconds": trainer.setup_seconds,
        "seconds": progress.seconds,
        "metrics": progress.last_result,
    }


def _dataset_record(manifest: Manifest) -> DatasetRecord:
    source = manifest.sources[0]
    profile = json.dumps({"num_rows": manifest.accounting.rows, **asdict(manifest.accounting)})
    return DatasetRecord(PurePosixPath(source).name or source, source, manifest.digest, profile)
