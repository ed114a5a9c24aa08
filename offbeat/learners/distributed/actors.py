"""Calling a group's actors together, and noticing when one dies or sticks."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import ray

from offbeat.errors import WorkerLost
from offbeat.learners.distributed.reservation import Reservation
from offbeat.learners.distributed.resources import Share, Strategy
from offbeat.learners.distributed.worker import LearnerWorker, Pulse, Reply, Whereabouts
from offbeat.runtime.failures import explained

logger = logging.getLogger(__name__)

START_SECONDS = 120  # an actor imports torch, and perhaps installs its runtime environment
_POLL_SECONDS = 0.2  # short waits let signal handlers run
_PULSE_SECONDS = 2


class Actors:
    """Every call ends: with the answers, the learners' own error, or `WorkerLost`."""

    def __init__(
        self, size: int, share: Share, deadline: float, strategy: Strategy = "pack"
    ) -> None:
        self.deadline = deadline
        threads: dict[str, Any] = {"concurrency_groups": {"pulse": 1}}
        worker: Any = ray.remote(**threads)(LearnerWorker)
        self._room = room = Reservation(size, share.reserved_cpus, share.gpus, strategy)
        self.handles = [
            worker.options(**room.actor_options(rank)).remote(rank, size, share.threads, deadline)
            for rank in range(size)
        ]
        self.places: list[Whereabouts] = []

    def locate(self) -> None:
        self._room.wait(max(self.deadline, START_SECONDS))
        self.places = self.call("whereabouts", at_least=START_SECONDS)

    def call(self, method: str, *arguments: Any, at_least: float = 0) -> list[Any]:
        return self.call_each(method, [arguments] * len(self.handles), at_least)

    def call_first(self, method: str, *arguments: Any) -> Any:
        return self.call_each(method, [arguments])[0]

    def call_each(
        self, method: str, arguments: Sequence[tuple[Any, ...]], at_least: float = 0
    ) -> list[Any]:
        """Call the first `len(arguments)` ranks. The deadline restarts while work gets done."""
        pending = {
            self.handles[rank].call.remote(method, *own): rank for rank, own in enumerate(arguments)
        }
        answers: list[Any] = [None] * len(pending)
        seconds = max(self.deadline, at_least)
        due, progress = time.monotonic() + min(seconds, _PULSE_SECONDS), None
        limit = time.monotonic() + seconds
        while pending:
            for ready in ray.wait(list(pending), timeout=_POLL_SECONDS)[0]:
                rank = pending.pop(ready)
                answers[rank] = self._answer(rank, ready)
            if pending and time.monotonic() > due:
                pulses = self._pulses()
                signs = (pulse.updates + pulse.blocks for pulse in pulses if pulse)
                latest = sum(signs) if all(pulses) else progress or 0
                if progress is not None and latest != progress:
                    limit = time.monotonic() + seconds
                if time.monotonic() > limit:
                    raise self._stuck(sorted(pending.values()), pulses, seconds)
                due, progress = min(time.monotonic() + _PULSE_SECONDS, limit), latest
        return answers

    def close(self) -> None:
        handles, self.handles = self.handles, []
        for handle in handles if ray.is_initialized() else ():
            ray.kill(handle)
        self._room.close()

    def _answer(self, rank: int, ready: Any) -> Any:
        try:
            reply: Reply = ray.get(ready)
        except ray.exceptions.RayError as error:
            raise explained(error, self._name(rank)) from error
        if isinstance(reply.error, WorkerLost):
            # The rank that notices is seldom the one at fault.
            silent = [other for other, pulse in enumerate(self._pulses()) if pulse is None]
            raise WorkerLost(f"{self._name(silent[0])} died.") if silent else reply.error
        if reply.error:
            raise reply.error
        for message in reply.warnings if rank == 0 else ():
            logger.warning("%s", message)
        return reply.value

    def _pulses(self) -> list[Pulse | None]:
        """None for an actor that does not answer."""
        asked = [handle.pulse.remote() for handle in self.handles]
        ray.wait(asked, num_returns=len(asked), timeout=_PULSE_SECONDS)
        pulses: list[Pulse | None] = []
        for answer in asked:
            try:
                pulses.append(ray.get(answer, timeout=0))
            except ray.exceptions.RayError:
                pulses.append(None)
        return pulses

    def _stuck(self, pending: list[int], pulses: list[Pulse | None], seconds: float) -> WorkerLost:
        if not self.places:
            return WorkerLost(f"Learner {pending[0]} did not start within {seconds:g} s.")
        silent = [rank for rank, pulse in enumerate(pulses) if pulse is None]
        # NCCL queues its work and never seems to wait, so the rank furthest behind is named.
        working = {rank: p for rank in pending if (p := pulses[rank]) and not p.waiting_for_peers}
        busy = sorted(working, key=lambda rank: working[rank].updates)
        return WorkerLost(
            f"{self._name((silent or busy or pending)[0])} is stuck: no progress for {seconds:g} s."
        )

    def _name(self, rank: int) -> str:
        return f"Learner {rank}" + (f" (rank {rank}, {self.places[rank]})" if self.places else "")
