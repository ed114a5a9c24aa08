"""Which of a job's moments are saved, and putting one back."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Protocol

from offbeat.learners.group import LearnerGroup
from offbeat.training.config.job import Job
from offbeat.training.progress import Best, Progress
from offbeat.training.saving.checkpoints import Checkpoint, CheckpointFolder, JobState
from offbeat.training.stopping import improves, reading


class Recoverable(Protocol):
    """The part of a callback that checkpoints concern."""

    def get_state(self) -> Any: ...
    def set_state(self, state: Any) -> None: ...
    def after_recovery(self, progress: Progress) -> None: ...


class Checkpointer:
    def __init__(
        self, job: Job, folder: CheckpointFolder, data_digest: str, callbacks: Sequence[Recoverable]
    ) -> None:
        self.folder, self._job, self._data_digest = folder, job, data_digest
        self._saved_at = time.monotonic()
        seen: Counter[str] = Counter()
        self._callbacks = {}
        for callback in callbacks:
            name = type(callback).__name__
            self._callbacks[f"{name}#{seen[name]}"] = callback
            seen[name] += 1

    def take(self, group: LearnerGroup, progress: Progress) -> Checkpoint:
        learner = group.get_state()
        states = {name: callback.get_state() for name, callback in self._callbacks.items()}
        states = {name: state for name, state in states.items() if state is not None}
        copies = deepcopy(progress), learner.counters, deepcopy(states)
        return Checkpoint(
            JobState(self._job.to_dict(), self._data_digest, *copies), learner, group.policy()
        )

    def save(self, checkpoint: Checkpoint) -> None:
        best = checkpoint.state.progress.best
        self.folder.save(checkpoint, self._job.checkpoint.keep, also=[best.updates] if best else [])
        self._saved_at = time.monotonic()

    def restore_callbacks(self, checkpoint: Checkpoint) -> None:
        for name, state in checkpoint.state.callbacks.items():
            if name in self._callbacks:
                self._callbacks[name].set_state(deepcopy(state))

    def note(
        self, progress: Progress, result: Mapping[str, float], phases: Sequence[str] = ()
    ) -> bool:
        """Whether a finished iteration is to be saved: because it is due, or the best so far."""
        settings = self._job.checkpoint
        metric = settings.best or ("evaluation/return_mean" if self._job.env else None)
        value = reading(result, metric, "checkpoint.best", phases) if metric else None
        if metric and value is not None and improves(metric, settings.mode, value, progress.best):
            progress.best = Best(value, progress.iteration, progress.updates)
            return True
        is_early = time.monotonic() - self._saved_at < settings.min_seconds
        return progress.iteration % settings.every == 0 and not is_early
