"""The callbacks that keep a job's records."""

import json
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from offbeat.datasets.manifest import Manifest
from offbeat.tracking.console import ProgressDisplay
from offbeat.tracking.mlflow_run import (
    START_WAIT_SECONDS,
    DatasetRecord,
    MlflowRun,
    default_tracking_uri,
)
from offbeat.tracking.progress_file import ProgressFile
from offbeat.training.callbacks import Callback
from offbeat.training.job_files import flattened

if TYPE_CHECKING:
    from offbeat.training.trainer import Trainer

_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class WriteProgress(Callback):
    def after_setup(self, trainer: "Trainer") -> None:
        self._file = ProgressFile(trainer.folder.progress_file)

    def after_result(self, trainer: "Trainer", result: dict[str, float]) -> None:
        self._file.append(result)


class ShowProgress(Callback):
    def after_setup(self, trainer: "Trainer") -> None:
        self._display = ProgressDisplay(trainer.job.updates, trainer.updates)

    def after_result(self, trainer: "Trainer", result: dict[str, float]) -> None:
        self._display.show(result)

    def on_close(self, trainer: "Trainer") -> None:
        self._display.close()


class LogToMlflow(Callback):
    def __init__(self) -> None:
        self.run: MlflowRun | None = None

    def after_setup(self, trainer: "Trainer") -> None:
        settings = trainer.job.mlflow
        self.run = MlflowRun(
            settings.tracking_uri or default_tracking_uri(),
            settings.experiment,
            settings.run_name or trainer.folder.path.absolute().name,
        )
        self.run.log_params(flattened(trainer.job.to_dict()))
        self.run.log_datasets([_dataset_record(manifest) for manifest in trainer.data.manifests])
        if (logged := trainer.data.return_mean) is not None:
            self.run.log_metrics({"logged_return_mean": logged}, 0)
        # Opening a store is seconds of Python, which would hold the learner up from its thread.
        self.run.wait(START_WAIT_SECONDS)

    def after_result(self, trainer: "Trainer", result: dict[str, float]) -> None:
        if self.run:
            self.run.log_metrics(result, trainer.updates)

    def on_close(self, trainer: "Trainer") -> None:
        if self.run:
            for path in (
                trainer.folder.job_file,
                trainer.folder.result_file,
                trainer.folder.policy,
            ):
                if path.exists():
                    self.run.log_file(path)
            self.run.close(_MLFLOW_STATUS[trainer.status])


def _dataset_record(manifest: Manifest) -> DatasetRecord:
    source = manifest.sources[0]
    profile = json.dumps({"num_rows": manifest.accounting.rows, **asdict(manifest.accounting)})
    return DatasetRecord(PurePosixPath(source).name or source, source, manifest.digest, profile)
