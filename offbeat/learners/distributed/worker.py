"""One learner of a group, inside a Ray actor."""

import logging
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
import torch

from offbeat.core.scalers import Scalers
from offbeat.errors import InputError, OffbeatError, WorkerLost
from offbeat.learners.collectives.peers import Peers
from offbeat.learners.collectives.rendezvous import Rendezvous, host, keep_to_interface
from offbeat.learners.feeding.feeds import Position
from offbeat.learners.learner import TorchLearner
from offbeat.runtime import pipelines, privacy
from offbeat.runtime.startup import limit_stalls


@dataclass(frozen=True)
class Whereabouts:
    node: str
    address: str
    pid: int
    gpus: tuple[str, ...]

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.address}"


@dataclass(frozen=True)
class Pulse:
    updates: int
    blocks: int  # read so far: a slow window is no stuck learner
    waiting_for_peers: bool


@dataclass(frozen=True)
class Reply:
    """Errors travel as values, so that they reach the user as written and not wrapped by Ray."""

    value: Any = None
    error: OffbeatError | None = None
    warnings: tuple[str, ...] = ()


class CollectedWarnings(logging.Handler):
    """Keeps an actor's warnings, for the driver to show."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._messages: list[str] = []
        logging.getLogger("offbeat").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())

    def take(self) -> list[str]:
        messages, self._messages = self._messages, []
        return messages


class LearnerWorker:
    _learner: TorchLearner  # from `build` on

    def __init__(self, rank: int, size: int, threads: int, stall_seconds: float) -> None:
        limit_stalls(stall_seconds)
        self._rank, self._size, self._threads = rank, size, threads
        self._peers = Peers()
        self._gpu: torch.device | None = None  # if it sees those of its peers too
        self._batches: Any = None
        self._warnings = CollectedWarnings()

    def call(self, method: str, *arguments: Any) -> Reply:
        """Run a method of this class or, failing that, of the learner."""
        try:
            value = getattr(self if hasattr(self, method) else self._learner, method)(*arguments)
        except OffbeatError as error:
            return Reply(error=error)
        return Reply(value, warnings=tuple(self._warnings.take()))

    @ray.method(concurrency_group="pulse")
    def pulse(self) -> Pulse:
        """Answers on its own thread, also while the learner is busy."""
        updates = self._learner.updates if hasattr(self, "_learner") else 0
        return Pulse(updates, pipelines.blocks_received, self._peers.waiting)

    def whereabouts(self) -> Whereabouts:
        node, gpus = ray.get_runtime_context().get_node_id(), tuple(map(str, ray.get_gpu_ids()))
        return Whereabouts(node, ray.util.get_node_ip_address(), os.getpid(), gpus)

    def host(self, one_node: bool) -> Rendezvous:
        folder = privacy.own_node().get_session_dir_path()
        rendezvous, self._store = host(self.whereabouts().address, self._size, one_node, folder)
        return rendezvous

    def join(self, rendezvous: Rendezvous, backend: str, seconds: float) -> None:
        one_node = rendezvous.port is None
        keep_to_interface("127.0.0.1" if one_node else self.whereabouts().address)
        store = rendezvous.connect(self._size, seconds) if self._rank else self._store
        try:
            if self._gpu:
                torch.cuda.set_device(self._gpu)
            place = store, self._rank, self._size
            self._peers = Peers.join(*place, backend, seconds, one_node, self._gpu)
        except RuntimeError as error:
            raise WorkerLost(f"Learner {self._rank} could not join the others: {error}") from error

    def see_gpus(self, places: list[Whereabouts]) -> tuple[str, int]:
        """Those of the node's other learners too, or NCCL could not go straight between them.

        It has to come before CUDA starts. It returns the visible GPUs, and its own among them.
        """
        own = places[self._rank]
        near = sorted(gpu for place in places if place.node == own.node for gpu in place.gpus)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(near)
        self._gpu = torch.device("cuda", near.index(own.gpus[0]))
        return os.environ["CUDA_VISIBLE_DEVICES"], self._gpu.index

    def check_gpu(self) -> None:
        if not torch.cuda.is_available():
            here = self.whereabouts()
            raise InputError(
                f"Ray gave learner {self._rank} GPU {', '.join(here.gpus)} on {here.address}, "
                "but torch finds no CUDA device there."
            )

    def build(self, arguments: dict[str, Any]) -> None:
        torch.set_num_threads(self._threads)
        arguments = arguments | ({"device": self._gpu} if self._gpu else {})
        self._learner = TorchLearner(**arguments, peers=self._peers)

    def open(self, batches: Any) -> None:
        self._batches = batches
        self._learner.attach(batches).warm_up()

    def acting_weights(self) -> tuple[dict[str, np.ndarray], Scalers]:
        """Not the policy itself: a user's class that came back would overwrite the driver's."""
        return self._learner.policy().weights(), self._learner.scalers

    def get_position(self) -> Position:
        return self._learner.position

    def advance(self, num_iters: int | None) -> dict[str, float]:
        return self._learner.update_from_iterator(self._batches, num_iters)
