"""Hooks into a job."""

from typing import TYPE_CHECKING, Any

from offbeat.training.progress import Progress

if TYPE_CHECKING:
    from offbeat.training.trainer import Trainer


class Callback:
    """Override the hooks that you need. They run in the driver."""

    def before_setup(self, trainer: "Trainer") -> None:
        """Nothing has been read or started yet."""

    def after_setup(self, trainer: "Trainer") -> None:
        """The data, the learners and the run folder are ready."""

    def before_iteration(self, trainer: "Trainer") -> None:
        """An iteration is about to begin. One that a resume finds half done has had this call."""

    def after_updates(self, trainer: "Trainer", result: dict[str, float]) -> None:
        """An iteration's updates are done. Metrics added to `result` are recorded with it."""

    def before_evaluation(self, trainer: "Trainer") -> None:
        """The policy is about to be scored."""

    def after_result(self, trainer: "Trainer", result: dict[str, float]) -> None:
        """An iteration has ended. Metrics added to `result` are recorded with it."""

    def after_recovery(self, progress: Progress) -> None:
        """A worker was lost, and the job has gone back to `progress`, its last checkpoint."""

    def on_close(self, trainer: "Trainer") -> None:
        """The job has ended, however that came about: see `trainer.status`."""

    def get_state(self) -> Any:
        """Anything that JSON can hold, to be kept in checkpoints."""

    def set_state(self, state: Any) -> None:
        """Take back what `get_state` gave, on resuming and on recovery."""
