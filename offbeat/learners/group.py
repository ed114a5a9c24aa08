"""One learner in this process, or many in Ray actors, behind the same calls."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch

from offbeat.algos.base import Algorithm
from offbeat.algos.fitted import FittedAlgorithm
from offbeat.algos.registry import check_handles
from offbeat.core import plugins
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError
from offbeat.learners.cores import limit_threads
from offbeat.learners.distributed.resources import Share, Strategy, after_a_loss, plan_share
from offbeat.learners.feeding.feeds import Windowed
from offbeat.learners.fitting import FittingLearner
from offbeat.learners.learner import Batches, TorchLearner
from offbeat.learners.state import LearnerState, Report, of_group
from offbeat.policy.policy import Policy
from offbeat.runtime.startup import live_nodes

if TYPE_CHECKING:
    from offbeat.learners.distributed.actors import Actors


def check_resources(learners: int, cpus: int | None, gpus: float) -> Share:
    """Each learner's share, or `InputError` if there is not enough. For actors it starts Ray."""
    if learners < 0 or not 0 <= gpus <= 1:
        raise InputError("learners must be 0 or more, and gpus_per_learner from 0 to 1.")
    if not learners:
        if gpus and not torch.cuda.is_available():
            raise InputError(f"--gpus-per-learner {gpus:g} cannot be had: torch finds no CUDA GPU.")
        return Share(cpus or limit_threads(), 0, gpus)
    return plan_share(learners, cpus, gpus, live_nodes().values())


class LearnerGroup:
    """`learners` 0 trains in this process, and N in N actors that average their gradients.

    Every learner pulls its own stream, so no batch passes through here. A call that sees no
    progress for `deadline` seconds, or loses an actor, raises `WorkerLost`; `rebuild` then starts
    new actors, or the first ones if `start` is false. `options` go to each `TorchLearner`.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        spec: DataSpec,
        learners: int = 0,
        *,
        gpus_per_learner: float = 0,
        cpus_per_learner: int | None = None,
        placement_strategy: Strategy = "pack",
        deadline: float = 600,
        start: bool = True,
        **options: Any,
    ) -> None:
        check_handles(algorithm, spec)
        self._fits = isinstance(algorithm, FittedAlgorithm)
        if self._fits and learners:
            raise InputError(f"{algorithm.name} is fitted in this process: learners must be 0.")
        self.size, self.deadline, self._strategy = max(learners, 1), deadline, placement_strategy
        self.share = check_resources(learners, cpus_per_learner, gpus_per_learner)
        device = "cuda" if gpus_per_learner else "cpu"
        self._arguments = {"algorithm": algorithm, "spec": spec, "device": device, **options}
        self._algorithm, self._spec, self._embedder = algorithm, spec, None
        self._is_remote = learners > 0
        self.local: TorchLearner | FittingLearner | None = None
        self.actors: Actors | None = None
        self._streams: list[Batches] = []
        if cpus_per_learner and not learners:
            torch.set_num_threads(cpus_per_learner)
        if learners:
            plugins.send_with_tasks(type(algorithm), algorithm.encoder)
        self._has_run = False
        if start:
            self.rebuild()

    def rebuild(self) -> None:
        """Replace every learner with a new one at its initial weights."""
        self.close()
        if not self._is_remote:
            self.local = (FittingLearner if self._fits else TorchLearner)(**self._arguments)
            return
        from offbeat.learners.distributed.actors import START_SECONDS, Actors

        share = self.share
        if self._has_run:
            share = after_a_loss(share, self.size, live_nodes().values())
        self._has_run = True
        self.actors = actors = Actors(self.size, share, self.deadline, self._strategy)
        try:
            actors.locate()
            if self.share.backend == "nccl" and self.size > 1:
                actors.call("see_gpus", actors.places)
            if self.share.gpus:
                actors.call("check_gpu", at_least=START_SECONDS)
            if self.size > 1:
                one_node = len({place.node for place in actors.places}) == 1
                rendezvous = actors.call_first("host", one_node)
                # Longer than the driver's deadline, which can say who is at fault.
                seconds = 2 * max(self.deadline, START_SECONDS)
                actors.call("join", rendezvous, self.share.backend, seconds)
            actors.call("build", self._arguments, at_least=START_SECONDS)
        except BaseException:
            self.close()
            raise

    def attach(self, streams: Sequence[Batches]) -> None:
        """Give each learner its stream, and wait until all have their first batch at hand."""
        if not isinstance(streams, Sequence) or len(streams) != self.size:
            raise InputError(f"This group takes a list of {self.size} streams, one a learner.")
        if list(map(id, streams)) == list(map(id, self._streams)):
            return
        if isinstance(self.local, FittingLearner):
            self.local.attach(streams[0])
        elif self.local:
            self.local.attach(streams[0]).warm_up()
        else:
            from offbeat.learners.distributed.actors import START_SECONDS

            self._remote.call_each("open", [(stream,) for stream in streams], START_SECONDS)
        self._streams = list(streams)
        if isinstance(streams[0], Windowed):
            self._embedder = streams[0].prelearner.embedder

    def update_from_iterator(
        self, streams: Sequence[Batches], num_iters: int | None = None
    ) -> Report:
        """`num_iters` updates on every learner; for None, as many as the longest stream has."""
        self.attach(streams)
        if self.local:
            return self.local.update_from_iterator(streams[0], num_iters)
        if num_iters is None and self.size > 1:
            lengths = [len(stream) for stream in streams if isinstance(stream, Sized)]
            if len(lengths) < self.size:
                raise InputError("Several learners need num_iters, or streams that have a length.")
            num_iters = max(lengths)
        return of_group(self._remote.call("advance", num_iters))

    def get_state(self) -> LearnerState:
        if self.local:
            return self.local.get_state()
        state: LearnerState = self._remote.call_first("get_state")
        positions = tuple(self._remote.call("get_position"))
        return replace(state, counters=replace(state.counters, positions=positions))

    def set_state(self, state: LearnerState) -> None:
        self._streams = []
        if self.local:
            self.local.set_state(state)
        else:
            self._remote.call("set_state", state)

    def policy(self) -> Policy:
        if self.local:
            return self.local.policy()
        weights, scalers = self._remote.call_first("acting_weights")
        return Policy.from_weights(self._algorithm, self._spec, weights, scalers, self._embedder)

    def assess(self, batch: Mapping[str, Any]) -> dict[str, float]:
        found: dict[str, float] = self._ask_first("assess", batch)
        return found

    def start_trace(self) -> None:
        """Trace the first learner's next call for updates."""
        self._ask_first("start_trace")

    def take_trace(self) -> bytes:
        return bytes(self._ask_first("take_trace"))

    def weights_sha256(self) -> str:
        return self.get_state().weights_sha256()

    def close(self) -> None:
        """Release the learners and their data."""
        self._streams = []
        for member in (self.local, self.actors):
            if member:
                member.close()
        self.actors = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _ask_first(self, method: str, *arguments: Any) -> Any:
        if self.local:
            return getattr(self.local, method)(*arguments)
        return self._remote.call_first(method, *arguments)

    @property
    def _remote(self) -> "Actors":
        if self.actors is None:
            raise InputError("This learner group is closed.")
        self.actors.deadline = self.deadline
        return self.actors
