"""Running a sweep's cohorts: here in turn, or side by side as far as Ray's resources go.

A cohort is members of one shape: each an ordinary job, whose updates are done for all at once.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from offbeat.core import plugins
from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import InputError, OffbeatError, TrainingError, WorkerLost
from offbeat.learners.distributed.resources import room_for, threads_for
from offbeat.learners.feeding.feeds import Windowed
from offbeat.learners.group import LearnerGroup
from offbeat.learners.learner import Batches, TorchLearner
from offbeat.runtime.failures import explained
from offbeat.runtime.startup import live_nodes
from offbeat.training.config.job import Job
from offbeat.training.engine import Asked
from offbeat.training.inputs import open_data
from offbeat.training.loop import Loop
from offbeat.training.signals import SignalGuard, Stopped
from offbeat.training.trainer import Trainer

logger = logging.getLogger(__name__)

Opener = Callable[[Job], OfflineData]

_STOP_SECONDS = 9


class _Unfed(LearnerGroup):
    """It loads no rows of its own: the cohort's one stream feeds it."""

    def attach(self, streams: Sequence[Batches]) -> None:
        assert self.local is not None and isinstance(streams[0], Windowed)
        self.local.adopt(streams[0].prelearner)
        if isinstance(self.local, TorchLearner):
            self.local.prepare_networks(streams[0])


class _Member(Trainer):
    _writes_behind = True

    def __init__(self, job: Job, data: OfflineData) -> None:
        super().__init__(job)
        self._data = data

    def make_data(self) -> OfflineData:
        return self._data

    def make_learners(self, *arguments: Any, **options: Any) -> LearnerGroup:
        return (LearnerGroup if self.job.learners else _Unfed)(*arguments, **options)

    def announce(self) -> None:
        pass  # the sweep has done so


class Cohort:
    """`check` is called between stretches of updates, and may raise to stop them."""

    def __init__(
        self,
        jobs: Sequence[Job],
        signals: SignalGuard,
        check: Callable[[], None],
        opener: Opener = open_data,
    ) -> None:
        self._opener = opener
        self._jobs, self._signals, self._loop = jobs, signals, Loop(signals, check)

    def run(self) -> None:
        """A member that diverges ends as failed. Any other error ends them all."""
        data = self._opener(self._jobs[0])
        with ExitStack() as stack:
            members = [stack.enter_context(_Member(job, data)) for job in self._jobs]
            for member in members:
                member.engine.streams = members[0].engine.streams
            try:
                while live := [member for member in members if member.status == "running"]:
                    self._step(live)
            except BaseException:
                for member in live:  # all of them, before any waits for its tracking server
                    with suppress(OffbeatError, OSError):
                        member.engine.save_if_changed()
                raise

    def _step(self, live: list[_Member]) -> None:
        for member in [each for each in live if each.done]:
            return member.close()
        # After a kill, some members may have a newer checkpoint than others.
        behind, *ahead = sorted({member.updates for member in live})
        level = [member for member in live if member.updates == behind]
        asked = Asked(level[0].iteration_updates, level[0].job.min_iteration_seconds)
        if all(member.engine.next_stretch(asked) for member in level):
            for member in level:
                member.begin_iteration()
            self._loop.advance([each.engine for each in level], asked, min(ahead, default=None))
        for member in [each for each in level if not each.engine.next_stretch(asked)]:
            self._conclude(member)
        return None

    def _conclude(self, member: _Member) -> None:
        """`train` finds the iteration's updates done, and goes on to score, record and save."""
        try:
            with self._signals.deferred():
                member.train()
        except WorkerLost:
            raise
        except TrainingError as error:
            logger.warning("%s: %s", member.folder.path.name, error)


def plan_slots(job: Job, cohorts: int) -> tuple[int, int]:
    """How many cohorts run at once, and the threads of each."""
    nodes, cpus, gpus = live_nodes().values(), job.cpus_per_learner, job.gpus_per_learner
    room = room_for(None if gpus else cpus or 1, gpus, nodes)
    if not room:
        raise InputError("The sweep cannot run: Ray lacks the CPUs or GPUs for even one member.")
    slots = min(room, cohorts)
    return slots, cpus or threads_for(slots, gpus, nodes)


def run_here(
    cohorts: Sequence[list[Job]],
    signals: SignalGuard,
    watch: Callable[[], None],
    opener: Opener = open_data,
) -> None:
    for jobs in cohorts:
        for restart in range(jobs[0].faults.max_restarts, -1, -1):
            try:
                Cohort(jobs, signals, watch, opener).run()
                break
            except WorkerLost as error:
                if not restart:
                    raise
                logger.warning("%s Going back to the last checkpoints.", error)


def run_on_ray(cohorts: Sequence[list[Job]], slots: int, watch: Callable[[], None]) -> None:
    """One actor a slot. They reserve no CPU, or the readers would have none."""
    import ray

    from offbeat.learners.distributed.actors import START_SECONDS
    from offbeat.learners.distributed.reservation import Reservation

    first = cohorts[0][0]
    for job in (jobs[0] for jobs in cohorts):
        parts = [each.target for each in (*job.callbacks, *job.prelearner.transforms)]
        named = job.algo.encoder, job.prelearner.subclass, job.prelearner.module_spec
        plugins.send_with_tasks(type(job.algo), *named, *parts)
    kind: Any = ray.remote(_Slot)
    room = Reservation(slots, 0, first.gpus_per_learner, first.placement_strategy)

    def start(slot: int) -> Any:
        placed = kind.options(max_concurrency=2, **room.actor_options(slot))
        return placed.remote(Path.cwd(), _own_variables())

    actors = list(map(start, range(slots)))
    waiting, idle, restarts = list(cohorts), list(range(slots)), 0
    running: dict[Any, tuple[int, list[Job]]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                room.wait(max(first.faults.deadline, START_SECONDS))  # again, if a node was lost
                slot, jobs = idle.pop(), waiting.pop(0)
                running[actors[slot].run.remote(jobs)] = slot, jobs
            for ready in ray.wait(list(running), timeout=0.2)[0]:
                slot, jobs = running.pop(ready)
                idle.append(slot)
                if not isinstance(error := _outcome(ready), WorkerLost):
                    if error:
                        raise error
                    continue
                if (restarts := restarts + 1) > first.faults.max_restarts:
                    raise TrainingError(f"{error} No restarts are left; --resume carries on.")
                logger.warning("%s Going back to the last checkpoints.", error)
                ray.kill(actors[slot])
                actors[slot] = start(slot)
                waiting.insert(0, jobs)
            watch()
    finally:
        for slot, _ in running.values():
            actors[slot].stop.remote()
        if running:
            ray.wait(list(running), num_returns=len(running), timeout=_STOP_SECONDS)
        for actor in actors:
            ray.kill(actor)
        room.close()


def _outcome(ready: Any) -> OffbeatError | None:
    import ray

    try:
        error, warnings = ray.get(ready)
    except ray.exceptions.RayError as failure:
        return explained(failure, "The process of a group of members")
    for warning in warnings:
        logger.warning("%s", warning)
    return error if isinstance(error, OffbeatError) else None


def _own_variables() -> dict[str, str]:
    return {name: v for name, v in os.environ.items() if name.startswith(("OFFBEAT_", "MLFLOW_"))}


class _Slot:
    def __init__(self, folder: Path, variables: dict[str, str]) -> None:
        """A Ray that was already running knows nothing of the driver's folder, cache or store."""
        from offbeat.learners.distributed.worker import CollectedWarnings

        with suppress(OSError):
            os.chdir(folder)
        for name in _own_variables():
            del os.environ[name]
        os.environ.update(variables)
        self._is_stopped, self._warnings = threading.Event(), CollectedWarnings()

    def run(self, jobs: list[Job]) -> tuple[OffbeatError | None, list[str]]:
        error = None
        try:
            Cohort(jobs, SignalGuard(), self._check).run()
        except OffbeatError as failure:
            error = failure
        except Stopped:
            pass
        return error, self._warnings.take()

    def stop(self) -> None:
        self._is_stopped.set()

    def _check(self) -> None:
        if self._is_stopped.is_set():
            raise Stopped(signal.SIGTERM)
