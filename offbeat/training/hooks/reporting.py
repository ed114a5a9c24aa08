"""The callbacks that keep a job's records, and what those records say."""

import logging
import platform
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
import torch

from offbeat import __version__
from offbeat.algos.acting import decide
from offbeat.algos.fitted import FittedAlgorithm
from offbeat.algos.nets.observation import with_observations
from offbeat.core.spaces import Continuous, choices_of, entry_names
from offbeat.datasets.drift import distributions_of
from offbeat.datasets.inspection import describe_data
from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import InputError
from offbeat.learners.feeding.batches import ToTensors
from offbeat.tracking.console import ProgressDisplay
from offbeat.tracking.html.report import write_report
from offbeat.tracking.run_files import (
    ActionShares,
    Facts,
    Link,
    ProgressFile,
    RunFiles,
)
from offbeat.tracking.tracker import Tracker
from offbeat.tracking.ui import mlflow_ui, tensorboard_ui
from offbeat.training.callbacks import Callback, TrainerView
from offbeat.training.engine import Engine
from offbeat.training.fitted import is_fitted
from offbeat.training.lineage import Lineage, overlap_warnings, record_of
from offbeat.training.progress import Progress
from offbeat.training.signals import Stopped

logger = logging.getLogger(__name__)

STOPPED_FLUSH_SECONDS = 9
_PACKAGES = ("torch", "ray", "mlflow", "numpy", "pyarrow", "gymnasium")
_SAMPLE_ROWS, _MOST_PARTS, _MOST_LABELS, _BINS = 2048, 9, 20, 10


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
    def after_setup(self, trainer: TrainerView) -> None:
        if is_fitted(job := trainer.job):
            if not trainer.updates:
                unused = ", so --updates has no effect" * bool(job.updates)
                logger.info("Fitting %s in one go%s.", job.algo.name, unused)
            return
        self._display = ProgressDisplay(trainer.engine.rules.last_update, trainer.updates)
        trainer.resources.callback(self._display.close)

    def after_result(self, trainer: TrainerView, result: dict[str, float]) -> None:
        if not is_fitted(trainer.job):
            self._display.show(result)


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
        lineage = Lineage.inherited(trainer.job.init_from, store=trainer.job.mlflow.tracking_uri)
        with suppress(InputError):  # by now, the run that a resumed one started from may be gone
            if (facts := self._folder.facts()) and facts.ancestors and trainer.updates:
                lineage = Lineage((), facts.ancestors, facts.lost_ancestors)
        for warning in overlap_warnings(trainer.data, lineage):
            logger.warning("%s", warning)
            trainer.data.warnings.append(warning)
        self._facts = gather_facts(trainer.data, lineage)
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
        if trainer.status == "finished":
            with never_fatal("The columns' distributions cannot be written"):
                folder.write_distributions(distributions_of(trainer.data))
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
    signal = error.signal.name if isinstance(error, Stopped) else None
    return {
        "status": trainer.status,
        "stopped_by": signal or engine.rules.reason(progress),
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
        **_as_text(engine),
        **({"chosen_because": choice.reason} if (choice := trainer.folder.choice()) else {}),
    }


def _as_text(engine: Engine) -> dict[str, str]:
    policy = engine.saved.policy
    if not (isinstance(policy.algorithm, FittedAlgorithm) and engine.saved.state.progress.updates):
        return {}
    text = policy.algorithm.describe(policy.networks, policy.spec)
    return {"policy_text": text} if text else {}


def gather_facts(data: OfflineData, lineage: Lineage | None = None) -> Facts:
    lineage = lineage or Lineage()
    return Facts(
        _versions(),
        tuple(map(record_of, data.members)),
        tuple(describe_data(data)),
        tuple(data.warnings),
        data.return_mean,
        ancestors=lineage.ancestors,
        lost_ancestors=lineage.lost,
    )


def compare_actions(engine: Engine) -> tuple[ActionShares, ...]:
    """The logged actions and the policy's, on a sample of the training rows."""
    policy, sample = engine.saved.policy, engine.streams[0].peek(_SAMPLE_ROWS)
    if "action" not in sample or policy.initial_state:
        return ()
    if "candidates" in sample:  # their positions mean nothing
        return ()
    algorithm, wide = policy.algorithm, policy.spec.for_networks
    batch = with_observations(ToTensors(algorithm, wide, torch.device("cpu"))(sample))
    chosen = decide(algorithm, wide, policy.networks, batch["obs"])[0].mode()
    firsts = (
        each.reshape(len(each), policy.spec.chunk, -1)[:, 0] for each in (batch["action"], chosen)
    )
    both = np.stack(list(firsts))
    space, parts = policy.spec.actions, []
    if policy.scalers.action:
        both = policy.scalers.action.invert(both)
    for index, name in enumerate(entry_names(engine.data.manifests[0].action_fields)[:_MOST_PARTS]):
        codes = both[..., index]
        choices = {each.entry: each.labels for each in getattr(space, "choices", ())}
        if index in choices:
            labels, codes = list(map(str, choices[index])), codes.round().astype(int)
        elif isinstance(space, Continuous):
            edges = np.linspace(space.low[index], space.high[index], _BINS + 1)
            labels = [f"{edges[n]:.3g} to {edges[n + 1]:.3g}" for n in range(_BINS)]
            codes = np.digitize(codes, edges[1:-1])
        else:
            labels = list(map(str, choices_of(space)[index].labels))
        shares = np.stack([np.bincount(each, minlength=len(labels)) / len(each) for each in codes])
        shown = np.sort(np.argsort(-shares.sum(0), kind="stable")[:_MOST_LABELS])
        logged, learned = map(tuple, shares[:, shown].tolist())
        parts.append(ActionShares(name, tuple(labels[n] for n in shown), logged, learned))
    return tuple(parts)


@cache
def _versions() -> dict[str, str]:
    """With the commit of the working folder, which holds the user's job files and modules."""
    found = {"offbeat": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "HEAD"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
        found["git_commit"] = done.stdout.strip()
    return found
