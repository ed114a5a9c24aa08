"""Members of one shape: each an ordinary job, whose updates are done for all of them at once."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import OffbeatError, TrainingError, WorkerLost
from offbeat.learners.feeding.feeds import Windowed
from offbeat.learners.group import LearnerGroup
from offbeat.learners.learner import Batches
from offbeat.learners.report import Report
from offbeat.learners.stack import LearnerStack
from offbeat.training.config.job import Job
from offbeat.training.inputs import open_data
from offbeat.training.signals import SignalGuard
from offbeat.training.trainer import Trainer

logger = logging.getLogger(__name__)


class _Unfed(LearnerGroup):
    """It loads no rows of its own: the cohort's one stream feeds it."""

    def attach(self, streams: Sequence[Batches]) -> None:
        assert self.local is not None and isinstance(streams[0], Windowed)
        self.local.adopt(streams[0].prelearner)


class _Member(Trainer):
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
        self, jobs: Sequence[Job], signals: SignalGuard, check: Callable[[], None]
    ) -> None:
        self._jobs, self._signals, self._check = jobs, signals, check
        self._stack: LearnerStack | None = None
        self._can_stack, self._has_stacked = True, False

    def run(self) -> None:
        """A member that diverges ends as failed. Any other error ends them all."""
        data = open_data(self._jobs[0])
        with ExitStack() as stack:
            members = [stack.enter_context(_Member(job, data)) for job in self._jobs]
            self._stream = members[0].engine.streams[0]
            try:
                while live := [member for member in members if member.status == "running"]:
                    self._check()
                    self._step(live)
            except BaseException:
                self._save(members)  # all of them, before any waits for its tracking server
                raise

    def _step(self, live: list[_Member]) -> None:
        for member in [each for each in live if each.done]:
            return member.close()
        if live[0].job.learners or live[0].job.profile:
            return self._conclude(live[0])
        # After a kill, some members may have a newer checkpoint than others.
        behind = min(member.updates for member in live)
        level = [member for member in live if member.updates == behind]
        for member in [each for each in level if not _left_in_iteration(each)]:
            return self._conclude(member)
        ahead = [member.updates - behind for member in live if member.updates > behind]
        count = min(level[0].engine.stretch, *map(_left_in_iteration, level), *ahead)
        for member in level:
            member.begin_iteration()
        with self._signals.deferred():
            self._advance(level, count)
        return None

    def _advance(self, members: list[_Member], count: int) -> None:
        started = time.perf_counter()
        for member in members:
            member.engine.in_step = False
        outcomes = self._update([member.group.local for member in members], count)
        seconds = time.perf_counter() - started
        for member, outcome in zip(members, outcomes, strict=True):
            if not isinstance(outcome, TrainingError):
                member.engine.record(outcome, count, seconds)
        for member, outcome in zip(members, outcomes, strict=True):
            if isinstance(outcome, TrainingError):
                member.close(outcome)

    def _update(self, learners: list[Any], count: int) -> list[Report | TrainingError]:
        if len(learners) > 1 and self._can_stack:
            if self._stack is None or self._stack.learners != learners:
                self._stack = LearnerStack(learners)
            before = [] if self._has_stacked else [each.get_state() for each in learners]
            try:
                outcomes = self._stack.update_from_iterator(self._stream, count)
            except (RuntimeError, TypeError, ValueError) as error:
                if self._has_stacked or isinstance(error, OffbeatError):
                    raise
                cause = str(error).partition("\n")[0]
                logger.warning("These members cannot be batched, and train in turn: %s", cause)
                self._can_stack = False
                for learner, state in zip(learners, before, strict=True):
                    learner.set_state(state)
            else:
                self._has_stacked = True
                return outcomes
        self._stack = None
        return [self._update_alone(learner, count) for learner in learners]

    def _update_alone(self, learner: Any, count: int) -> Report | TrainingError:
        stretch = learner.run(learner.update, self._stream, count)
        try:
            report: Report = learner.report(stretch)
        except TrainingError as error:
            return error
        return report

    def _conclude(self, member: _Member) -> None:
        """`train` finds the iteration's updates done, and goes on to score, record and save."""
        try:
            with self._signals.deferred():
                member.train()
        except WorkerLost:
            raise
        except TrainingError as error:
            logger.warning("%s: %s", member.folder.path.name, error)

    def _save(self, members: list[_Member]) -> None:
        for engine in (member.engine for member in members if member.status == "running"):
            if engine.in_step and engine.saved.state.progress != engine.progress:
                with suppress(OffbeatError, OSError):
                    engine.save()


def _left_in_iteration(member: Trainer) -> int:
    job, progress, rules = member.job, member.engine.progress, member.engine.rules
    if progress.current.updates and rules.reason(progress):
        return 0
    left = member.iteration_updates - progress.current.updates
    if left <= 0 and progress.current.seconds < job.min_iteration_seconds:
        left = member.engine.stretch
    return max(min(left, (rules.last_update or 2**62) - progress.updates), 0)
