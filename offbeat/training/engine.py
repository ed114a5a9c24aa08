"""The part of a job that a checkpoint brings back: data, learners and progress."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.storage.places import Place
from offbeat.errors import InputError, TrainingError, WorkerLost
from offbeat.learners.group import LearnerGroup
from offbeat.learners.learner import has_kernels
from offbeat.learners.state import LearnerState, Report
from offbeat.runtime.startup import start_ray
from offbeat.training.config.job import Job
from offbeat.training.fitted import check_log, is_fitted
from offbeat.training.inputs import make_prelearner, make_streams
from offbeat.training.progress import Progress, Recoverable, StopRules
from offbeat.training.saving.checkpoints import Checkpoint, Checkpointer, CheckpointFolder
from offbeat.training.saving.origin import Origin
from offbeat.training.saving.resuming import refuse_anothers, refuse_changed_data, resumed_state
from offbeat.training.saving.run_folder import RunFolder
from offbeat.training.suiting import suited_job
from offbeat.training.surveying import traits_of

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Outcome = Report | TrainingError

# Updates run in stretches this long, between which a signal or the clock can stop the job.
STRETCH_SECONDS = 0.5
AUTO_COMPILE_FROM = 50_000  # by then a job has shown that it is not about to be called off


@dataclass
class Asked:
    """The least that the iteration under way is to do."""

    updates: int = 0
    seconds: float = 0.0
    past_end: bool = False


class Engine:
    """Creating one checks the job against its data and checkpoints; `start` brings up learners."""

    saved: Checkpoint  # where the job goes back to if a worker is lost

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        callbacks: Sequence[Recoverable],
        make_data: Callable[[], OfflineData],
        make_learners: Callable[..., LearnerGroup],
    ) -> None:
        started = time.perf_counter()
        place = Place.parse(job.checkpoint.folder or folder.checkpoints)
        checkpoints = CheckpointFolder(place)
        if not job.resume and checkpoints.updates():
            raise InputError(f"{place.name}: it holds another job's checkpoints. Pass --resume.")
        resumed = checkpoints.newest()
        if resumed and job.checkpoint.folder:
            refuse_anothers(resumed, folder, place.name)
        if not resumed and checkpoints.updates():
            logger.warning("No checkpoint in %s is whole, so the job starts over.", place.name)
        self._origin = None
        if job.init_from and not resumed:
            self._origin = Origin(job.init_from, job.mlflow.tracking_uri)

        self.data = make_data()
        if resumed:
            refuse_changed_data(job, resumed.state.data_digest, self.data.digest)
        check_log(job, self.data)
        stored = resumed.state.job if resumed else None
        origin = self._origin.policy if self._origin else None
        job = suited_job(job, partial(traits_of, self.data), self.data.spec, stored, origin)
        earlier = resumed if resumed and resumed.state.job["init_from"] else self._origin
        self.prelearner = make_prelearner(job, self.data, earlier.policy if earlier else None)
        if self._origin:
            self._origin.grow_to(job.algo, self.prelearner.spec)
        self.streams = make_streams(job, self.data, self.prelearner, resumed)
        kernels = _has_kernels(job)
        compile_from = _compile_from(job, resumed, kernels)
        settled = {
            "out": folder.path,
            "kernels": kernels,
            "compile": False if compile_from is None else compile_from,
            "data_seed": self.data.data_seed,
            "window_rows": self.streams[0].window_rows,
            "increments": self.data.increments,
            "init_from": resumed.state.job["init_from"] if resumed else job.init_from,
        }
        self.job = job.model_copy(update=settled)

        self.checkpointer = Checkpointer(self.job, checkpoints, self.data.digest, callbacks)
        self.progress = deepcopy(resumed.state.progress) if resumed else Progress()
        self._state: LearnerState | None = None
        if resumed:
            scalers = self.prelearner.scalers
            self._state = resumed_state(resumed, self.job, self.data.digest, scalers)
            self.checkpointer.restore_callbacks(resumed)
            logger.info("Resuming from update %s.", f"{self.progress.updates:,}")
        phases = [phase.name for phase in job.algo.phases(self.prelearner.spec.for_networks)]
        self.rules = StopRules(job, self.progress, len(self.streams[0]), phases)
        self.restarts, self.first_update_at = 0, 0.0
        self.in_step = True  # false while the learners may be ahead of `progress`
        self._failure: TrainingError | None = None
        self._writing: tuple[Future[None], Checkpoint] | None = None
        self._callbacks, self.stretch = callbacks, 1
        self._clock_zero = started - self.progress.seconds
        self.group = make_learners(
            job.algo,
            self.prelearner.spec,
            job.learners,
            gpus_per_learner=job.gpus_per_learner,
            cpus_per_learner=job.cpus_per_learner,
            placement_strategy=job.placement_strategy,
            deadline=job.faults.deadline,
            start=False,
            seed=job.seed,
            total_updates=self.rules.last_update,
            precision=job.precision,
            backend=job.backend,
            trace=job.trace,
            cuda_graph=job.cuda_graph,
            kernels=kernels,
            compile_from=compile_from,
        )

    def start(self) -> None:
        if self.streams[0].on_ray:
            start_ray()
        self.recovering(self.take_restore_point, learners_are_up=False)

    def next_stretch(self, asked: Asked, until: int | None = None) -> int:
        """How many updates to do before looking again; 0 once what was asked is done."""
        progress, current = self.progress, self.progress.current
        is_done = current.updates >= asked.updates and current.seconds >= asked.seconds
        is_over = current.updates and self.rules.reason(progress) and not asked.past_end
        if is_done or is_over or self._failure or progress.updates == until:
            return 0
        ends = (end - progress.updates for end in (until, self.rules.last_update) if end)
        limits = self.stretch, asked.updates - current.updates, *ends
        return min(each for each in limits if each > 0)

    def advance(self, most: int | None, at_once: bool = False) -> None:
        """Do a stretch of at most `most` updates or, `at_once`, of just that many."""
        count = most if at_once and most else min(self.stretch, most or self.stretch)
        do_stretch([self], count, lambda _, count: [self.update_alone(count)])
        self.raise_failure()

    def update_alone(self, count: int) -> Outcome:
        try:
            return self.group.update_from_iterator(self.streams, count)
        except TrainingError as error:
            return error

    def raise_failure(self) -> None:
        """A member's error waits for this call, so that it stops no other member."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def record(self, report: Outcome, count: int, seconds: float) -> None:
        if isinstance(report, TrainingError):
            self._failure = report
            return
        progress, self.first_update_at = self.progress, self.first_update_at or time.time()
        progress.current.add(report, count, seconds)
        progress.updates += count
        progress.rows = int(report["num_rows_trained_lifetime"])
        progress.passes += count / (1 if is_fitted(self.job) else len(self.streams[0]))
        self.in_step = True
        self.read_clock()
        if not is_fitted(self.job):
            self.stretch = max(1, min(int(count * STRETCH_SECONDS / seconds), 8 * self.stretch))

    def read_clock(self) -> float:
        self.progress.seconds = time.perf_counter() - self._clock_zero
        return self.progress.seconds

    def take_restore_point(self) -> None:
        self.saved = self.checkpointer.take(self.group, self.progress)
        self._state = self.saved.learner

    def save(self, wait: bool = True) -> None:
        """Without `wait`, a thread writes it, and it counts as `saved` after `finish_writing`."""
        self.finish_writing()
        checkpoint = self.checkpointer.take(self.group, self.progress)
        if wait:  # here, since Python starts no thread once it has begun to exit
            self.checkpointer.save(checkpoint)
            self.saved, self._state = checkpoint, checkpoint.learner
            return
        writer = ThreadPoolExecutor(1, "offbeat-checkpoint")
        self._writing = writer.submit(self.checkpointer.save, checkpoint), checkpoint
        writer.shutdown(wait=False)

    def finish_writing(self) -> None:
        if not self._writing:
            return
        written, checkpoint = self._writing
        failure, self._writing = written.exception(), None
        if failure:
            raise failure
        self.saved, self._state = checkpoint, checkpoint.learner

    def save_if_changed(self) -> None:
        self.finish_writing()
        if self.in_step and self.saved.state.progress != self.progress:
            self.save()

    def recovering(self, work: Callable[[], Result], learners_are_up: bool = True) -> Result:
        """Do `work`. If a worker is lost, go back to the last checkpoint and do it again."""
        while True:
            try:
                if not learners_are_up:
                    self._bring_up_learners()
                return work()
            except WorkerLost as error:
                self.in_step, learners_are_up = False, False
                self._go_back(error)

    def _bring_up_learners(self) -> None:
        self.group.rebuild()
        if self._state:
            self.group.set_state(self._state)
        elif self._origin:
            sources = {name: target.source for name, target in self.job.algo.targets().items()}
            self.group.set_state(self._origin.seed_state(self.group.get_state(), sources))
        self.group.attach(self.streams)
        self.in_step = True

    def _go_back(self, error: WorkerLost) -> None:
        self.finish_writing()
        allowed = self.job.faults.max_restarts
        if self.restarts >= allowed:
            raise TrainingError(
                f"{error} No restarts are left (faults.max_restarts is {allowed}); "
                "--resume carries on from the last checkpoint."
            ) from error
        self.restarts += 1
        if hasattr(self, "saved"):
            self.progress = deepcopy(self.saved.state.progress)
            self.checkpointer.restore_callbacks(self.saved)
            for callback in self._callbacks:
                callback.after_recovery(self.progress)
        update = f"{self.progress.updates:,}"
        logger.warning(
            "%s Restart %d of %d, from update %s.", error, self.restarts, allowed, update
        )


def do_stretch(
    members: Sequence[Engine], count: int, update: Callable[[Sequence[Engine], int], list[Outcome]]
) -> None:
    started = time.perf_counter()
    for member in members:
        member.in_step = False
    outcomes = update(members, count)
    seconds = time.perf_counter() - started
    for member, outcome in zip(members, outcomes, strict=True):
        member.record(outcome, count, seconds)


def _has_kernels(job: Job) -> bool:
    """Learners on a cluster build their own, so there this machine decides nothing."""
    if not job.kernels or job.gpus_per_learner or job.backend == "eager" or is_fitted(job):
        return False
    return bool(job.learners and job.address) or has_kernels()


def _compile_from(job: Job, resumed: Checkpoint | None, kernels: bool) -> int | None:
    """A fixed rule, never a timing. A run keeps its choice, on which its exact weights depend."""
    setting = False if job.backend == "eager" else job.compile
    if setting == "auto" and resumed:
        setting = resumed.state.job.get("compile", False)
    elif setting == "auto":
        has_compiler = shutil.which(os.environ.get("CXX", "g++"))
        is_long = (job.updates or 0) >= 4 * AUTO_COMPILE_FROM
        gains = not (kernels or job.gpus_per_learner)
        setting = AUTO_COMPILE_FROM if is_long and has_compiler and gains else False
    return None if setting is False else 0 if setting is True else int(setting)
