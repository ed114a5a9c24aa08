"""The training loop, for the members of a sweep and for a single job, which is one member."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from offbeat.errors import OffbeatError
from offbeat.learners.backend import one_call
from offbeat.learners.learner import TorchLearner
from offbeat.learners.stack import LearnerStack, structure_of
from offbeat.training.engine import Asked, Engine, Outcome, do_stretch
from offbeat.training.fitted import is_fitted
from offbeat.training.signals import SignalGuard

logger = logging.getLogger(__name__)


class Loop:
    """`check` is called between stretches of updates, and may raise to stop them."""

    def __init__(self, signals: SignalGuard, check: Callable[[], None] = lambda: None) -> None:
        self._signals, self._check = signals, check
        self._stack: LearnerStack | None = None
        self._first_seen: dict[TorchLearner, str] = {}
        self._can_stack = True

    def advance(self, members: Sequence[Engine], asked: Asked, until: int | None = None) -> None:
        """Train members that are level, up to the update `until` or till one has done its part."""
        with one_call():
            while count := min(member.next_stretch(asked, until) for member in members):
                self._check()
                # A fit has no half-way state to save, so a signal need not wait for it.
                with nullcontext() if is_fitted(members[0].job) else self._signals.deferred():
                    do_stretch(members, count, self._update)

    def _update(self, members: Sequence[Engine], count: int) -> list[Outcome]:
        if len(members) > 1 and self._can_stack and (outcomes := self._stacked(members, count)):
            return outcomes
        return [member.update_alone(count) for member in members]

    def _stacked(self, members: Sequence[Engine], count: int) -> list[Outcome]:
        """Nothing, if the members turn out not to run as one batched model."""
        learners = [m.group.local for m in members if isinstance(m.group.local, TorchLearner)]
        for learner in learners:
            described = repr(vars(learner.algorithm)) + structure_of(learner)
            if self._first_seen.setdefault(learner, described) != described:
                return self._stop_stacking("their settings or networks' attributes have changed")
        stack = self._stack if self._stack and self._stack.learners == learners else None
        is_proven = stack and all(gradient.metric_names for gradient in stack.gradients)
        before = [] if is_proven else [each.get_state() for each in learners]
        try:
            self._stack = stack or LearnerStack(learners)
            return self._stack.update_from_iterator(members[0].streams[0], count)
        except (RuntimeError, TypeError, ValueError) as error:
            if is_proven or isinstance(error, OffbeatError):
                raise
            for learner, state in zip(learners, before, strict=True):
                learner.set_state(state)
            return self._stop_stacking(str(error).partition("\n")[0])

    def _stop_stacking(self, cause: str) -> list[Outcome]:
        logger.warning("These members cannot be batched, and train in turn: %s", cause)
        self._can_stack = False
        return []
