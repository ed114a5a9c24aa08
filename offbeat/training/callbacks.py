"""Hooks into a job."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offbeat.training.trainer import Trainer


class Callback:
    """Override the hooks that you need. They run in the driver."""

    def after_setup(self, trainer: "Trainer") -> None:
        """The data, the learner and the run folder are ready."""

    def after_result(self, trainer: "Trainer", result: dict[str, float]) -> None:
        """An iteration has ended. Metrics added to `result` are recorded with it."""

    def on_close(self, trainer: "Trainer") -> None:
        """The job has ended, however that came about: see `trainer.status`."""
