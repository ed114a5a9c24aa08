"""Members of one shape: each an ordinary job, whose updates are done for all of them at once."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import OffbeatError, TrainingError, WorkerLost
from offbeat.learners.feeding.feeds import Windowed
from offbeat.learners.group import LearnerGroup
from offbeat.learners.learner import Batches
from offbeat.training.config.job import Job
from offbeat.training.engine import Asked
from offbeat.training.inputs import open_data
from offbeat.training.loop import Loop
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
        self._jobs, self._signals, self._loop = jobs, signals, Loop(signals, check)

    def run(self) -> None:
        """A member that diverges ends as failed. Any other error ends them all."""
        data = open_data(self._jobs[0])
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
