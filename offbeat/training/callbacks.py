"""Hooks into a job."""

from contextlib import ExitStack
from typing import Any, Protocol

from offbeat.datasets.offline_data import OfflineData
from offbeat.learners.group import LearnerGroup
from offbeat.policy.policy import Policy
from offbeat.training.config.job import Job
from offbeat.training.engine import Engine
from offbeat.training.progress import Progress
from offbeat.training.saving.run_folder import RunFolder


class TrainerView(Protocol):
    """A `Trainer`, as a callback sees it."""

    job: Job
    folder: RunFolder
    engine: Engine
    status: str
    result: dict[str, Any]
    resources: ExitStack
    setup_seconds: float

    @property
    def data(self) -> OfflineData: ...
    @property
    def group(self) -> LearnerGroup: ...
    @property
    def updates(self) -> int: ...
    def update(self, count: int, seconds: float = 0) -> dict[str, float]: ...
    def policy(self) -> Policy: ...
    def log_scalar(self, tag: str, value: float, step: int | None = None) -> None: ...


class Callback:
    """Override the hooks that you need. They run in the driver."""

    def before_setup(self, trainer: TrainerView) -> None:
        """Nothing has been read or started yet."""

    def after_setup(self, trainer: TrainerView) -> None:
        """The data, the learners and the run folder are ready."""

    def before_iteration(self, trainer: TrainerView) -> None:
        """An iteration is about to begin. One that a resume finds half done has had this call."""

    def after_updates(self, trainer: TrainerView, result: dict[str, float]) -> None:
        """An iteration's updates are done. Metrics added to `result` are recorded with it."""

    def before_evaluation(self, trainer: TrainerView) -> None:
        """The policy is about to be scored."""

    def after_result(self, trainer: TrainerView, result: dict[str, float]) -> None:
        """An iteration has ended. Metrics added to `result` are recorded with it."""

    def after_recovery(self, progress: Progress) -> None:
        """A worker was lost, and the job has gone back to `progress`, its last checkpoint."""

    def on_close(self, trainer: TrainerView) -> None:
        """The job has ended, however that came about: see `trainer.status`."""

    def get_state(self) -> Any:
        """Anything that JSON can hold, to be kept in checkpoints."""

    def set_state(self, state: Any) -> None:
        """Take back what `get_state` gave, on resuming and on recovery."""
