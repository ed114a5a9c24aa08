"""Ending a private Ray that a job has no more use for."""

from offbeat.runtime.startup import stop_ray
from offbeat.training.callbacks import Callback, TrainerView


class ReleaseRay(Callback):
    """Ray's idle processes hold a gigabyte, and each time one wakes, all learner threads wait.

    It is for the command line, where nothing else in the process can be using Ray.
    """

    def after_result(self, trainer: TrainerView, result: dict[str, float]) -> None:
        job = trainer.job
        if trainer.engine.streams[0].resident and not (job.learners or job.callbacks):
            stop_ray(only_private=True)
