"""The callbacks that keep a job's records."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from offbeat.tracking.console import ProgressDisplay
from offbeat.tracking.html.report import write_report
from offbeat.tracking.progress_file import ProgressFile
from offbeat.tracking.run_files import Link, RunFiles
from offbeat.tracking.tracker import Tracker
from offbeat.tracking.ui import mlflow_ui, tensorboard_ui
from offbeat.training.callbacks import Callback, TrainerView
from offbeat.training.hooks.facts import compare_actions, gather_facts
from offbeat.training.progress import Progress
from offbeat.training.signals import Stopped

logger = logging.getLogger(__name__)

STOPPED_FLUSH_SECONDS = 9


class WriteProgress(Callback):
    def __init__(self, trainer: TrainerView) -> None:
        self._progress = ProgressFile(trainer.folder.progress_file)
        self._scalars = ProgressFile(trainer.folder.scalars_file)

    def rewind(self, progress: Progress) -> None:
        self._progress.rewind(progress.iteration)
        self._scalars.rewind(progress.updates, by="updates")

    after_recovery = rewind

    def after_result(self, trainer: TrainerView, result: dict[str, float]) -> None:
        self._progress.append({**result, "timestamp": int(time.time())})

    def add_scalar(self, updates: int, step: int, tag: str, value: float) -> None:
        self._scalars.append(
            {"updates": updates, "step": step, "timestamp": int(time.time()), tag: value}
        )


class ShowProgress(Callback):
    def __init__(self) -> None:
        self._display: ProgressDisplay | None = None

    def after_setup(self, trainer: TrainerView) -> None:
        self._display = ProgressDisplay(trainer.engine.rules.last_update, trainer.updates)

    def after_result(self, trainer: TrainerView, result: dict[str, float]) -> None:
        if self._display:
            self._display.show(result)

    def on_close(self, trainer: TrainerView) -> None:
        if self._display:
            self._display.close()


class Track(Callback):
    """Writes the facts and the report, and has the folder sent to MLflow and TensorBoard."""

    def __init__(self, trainer: TrainerView) -> None:
        self._tracker = Tracker(trainer.folder, trainer.job.mlflow, trainer.job.tensorboard)
        self._folder = trainer.folder

    def get_state(self) -> Any:
        return self._folder.link().run_id

    def set_state(self, state: Any) -> None:
        """For checkpoints that outlived their run's folder."""
        if not self._folder.link().run_id:
            self._folder.write_link(Link(run_id=state))

    def before_setup(self, trainer: TrainerView) -> None:
        trainer.resources.enter_context(self._tracker.started())

    def after_setup(self, trainer: TrainerView) -> None:
        self._facts = gather_facts(trainer.data)
        self._folder.write_facts(self._facts)
        self._tracker.begin()
        open_ui(trainer.job.ui, self._folder, self._tracker, trainer.resources)

    def after_result(self, trainer: TrainerView, result: dict[str, float]) -> None:
        self._tracker.post()

    def on_close(self, trainer: TrainerView) -> None:
        folder = self._folder
        with never_fatal("The report cannot be written"):
            if trainer.status == "finished":
                folder.write_facts(replace(self._facts, actions=compare_actions(trainer.engine)))
            write_report(folder)
        self._tracker.flush(STOPPED_FLUSH_SECONDS if trainer.status == "stopped" else None)
        if self._tracker.uri and trainer.result:
            trainer.result |= folder.link().entries()
            folder.write_result(trainer.result)


def open_ui(kind: str | None, files: RunFiles, tracker: Tracker, resources: ExitStack) -> None:
    if kind == "tensorboard":
        pages = tensorboard_ui(files.path, wait=False)
    elif kind == "mlflow" and tracker.uri:
        pages = mlflow_ui(tracker.uri, wait=False)
    else:
        return
    logger.info("Follow the job at %s", resources.enter_context(pages))


@contextmanager
def never_fatal(what: str) -> Iterator[None]:
    """For records that are not worth a finished job."""
    try:
        yield
    except Exception as error:
        logger.warning("%s: %s", what, error)


def summary(trainer: TrainerView, error: BaseException | None) -> dict[str, Any]:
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
        "engine": "ray" if engine.streams[0].on_ray else "local",
        "updates": progress.updates,
        "weights_sha256": engine.saved.learner.weights_sha256(),
        **trainer.folder.link().entries(),
        "out": str(trainer.folder.path),
        "best_checkpoint": best,
        "restarts": engine.restarts,
        "data_digest": engine.data.digest,
        "logged_return_mean": engine.data.return_mean,
        "return_mean": progress.last_result.get("evaluation/return_mean"),
        "setup_seconds": trainer.setup_seconds,
        "first_update_at": engine.first_update_at or None,
        "seconds": progress.seconds,
        "metrics": progress.last_result,
    }
