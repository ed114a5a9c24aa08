"""The learner: a fixed number of gradient updates from any source of batches."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import nn

from offbeat.algos.base import Algorithm
from offbeat.algos.fitted import FittedAlgorithm
from offbeat.algos.registry import check_handles
from offbeat.algos.sampling import WholeLog
from offbeat.core.frozen import FrozenModule
from offbeat.core.scalers import Scalers
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, SettingError
from offbeat.learners.assessing import assess
from offbeat.learners.backend import Backend, BackendName
from offbeat.learners.collectives.peers import Peers
from offbeat.learners.contract import check_stream
from offbeat.learners.feeding.batches import ToTensors
from offbeat.learners.feeding.feeds import Feed, IterableFeed, Position, Windowed, WindowFeed
from offbeat.learners.loop import Batches as Batches
from offbeat.learners.loop import UpdateLoop
from offbeat.learners.precision import Precision
from offbeat.learners.state import Counters, LearnerState
from offbeat.learners.update import Update
from offbeat.policy.policy import Policy

logger = logging.getLogger(__name__)


class TorchLearner(UpdateLoop):
    """Trains one algorithm's networks on one device.

    `seed` fixes the initial weights and the noise. `total_updates` is the length of the whole
    job, which learning-rate schedules run over; without it the rates stay constant. With `peers`,
    gradients are averaged over the group, and counts in the reports are summed over it.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        spec: DataSpec,
        *,
        seed: int = 0,
        total_updates: int | None = None,
        device: str | torch.device = "cpu",
        precision: Precision = "float32",
        backend: BackendName | Backend = "auto",
        cuda_graph: bool = True,
        trace: bool = True,
        compile_from: int | None = None,
        kernels: bool = True,
        peers: Peers | None = None,
    ) -> None:
        check_handles(algorithm, spec)
        if isinstance(algorithm, FittedAlgorithm):
            raise InputError(f"{algorithm.name} has no gradient updates: use a FittingLearner.")
        self.algorithm, self.spec, self.seed = algorithm, spec, seed
        # With its index, since each thread has a current GPU of its own.
        self.device = torch.empty(0, device=device).device
        self.peers, self.scalers = peers or Peers(), Scalers()
        execution = _choose_backend(
            backend,
            device=self.device,
            trace=trace,
            compile_from=compile_from,
            kernels=kernels,
            cuda_graph=cuda_graph,
            shares_gpu=self.peers.backend == "gloo",
        )
        self.kernels = getattr(execution, "kernels", None)
        self._to_tensors = ToTensors(algorithm, spec.for_networks, self.device)
        update = Update(
            algorithm,
            spec.for_networks,
            seed=seed,
            device=self.device,
            total=total_updates,
            peers=self.peers,
            precision=precision,
            execution=execution,
        )
        super().__init__(update, execution, precision)
        self._embedder: FrozenModule | None = None
        self._source: object = None
        self._feed: Feed | None = None

    @property
    def networks(self) -> Mapping[str, nn.Module]:
        return self.update.networks

    def assess(self, batch: Mapping[str, Any]) -> dict[str, float]:
        """The losses on these rows, without learning from them, and the agreement in actions."""
        return assess(self.algorithm, self.spec.for_networks, self.update, self._to_tensors(batch))

    def start_trace(self) -> None:
        self.profiler.is_on = True

    def take_trace(self) -> bytes:
        self.profiler.is_on = False
        return self.profiler.trace

    def policy(self) -> Policy:
        """A copy of the acting networks as they are now, with the stream's scalers."""
        names = self.algorithm.acts_with(self.spec.for_networks)
        acting = {name: self.networks[name] for name in names}
        return Policy(self.algorithm, self.spec, acting, self.scalers, self._embedder)

    def get_state(self) -> LearnerState:
        """A copy on the host, which a learner on any device can take."""
        tensors = {
            n: t.detach().to("cpu", copy=True).numpy() for n, t in self.update.state().items()
        }
        counters = Counters(
            self.updates, self._learner_updates, self._rows, (replace(self.position),)
        )
        return LearnerState(tensors, counters)

    def set_state(self, state: LearnerState) -> None:
        """Carry on from `state`. A place in the data holds only for the same number of learners."""
        counters = state.counters
        state.copy_into(self.update.state())
        self.close()
        self.update.take_metrics()
        self.update.count = counters.updates
        self._learner_updates, self._rows = counters.learner_updates, counters.rows
        self.position = counters.position_of(self.peers.rank, self.peers.size)

    def weights_sha256(self) -> str:
        return self.get_state().weights_sha256()

    def attach(self, batches: Any) -> Feed:
        """Make `batches` the source of updates, unless it already is."""
        if isinstance(batches, list) and batches and isinstance(batches[0], Windowed):
            if len(batches) > 1:
                raise InputError(f"One learner takes one stream, not a list of {len(batches)}.")
            batches = batches[0]
        if self._feed is not None and batches is self._source:
            return self._feed
        if self._feed is not None:
            self.close()
            self.position = Position(self.position.passes)
        if isinstance(batches, Windowed):
            self.adopt(batches.prelearner)
            self._feed = WindowFeed(batches, self._to_tensors, self.position)
        else:
            self._feed = IterableFeed(
                batches, self._to_tensors, self.position, self.seed, self.peers.rank
            )
        self.prepare_networks(batches)
        self._source = batches
        return self._feed

    def prepare_networks(self, batches: Any) -> None:
        """Before the first update, show the whole log to an algorithm that asks for it."""
        if self.updates or not self.algorithm.prepares_networks:
            return
        if hasattr(batches, "whole_log"):
            self.algorithm.prepare_networks(
                self.networks, WholeLog(batches.whole_log, self.scalers)
            )
        else:
            logger.warning(
                "%s looks over the whole log before it trains, which takes a stream of "
                "OfflineData.sample. On other batches it goes without those counts or scales.",
                self.algorithm.name,
            )

    def close(self) -> None:
        """Let go of the data, and stop any loading in the background."""
        if self._feed is not None:
            self._feed.close()
        self._source = self._feed = None

    def adopt(self, prelearner: Any) -> None:
        """Check that the pre-learner suits the algorithm, and take its scalers for the policy."""
        check_stream(self.algorithm, self.spec, prelearner)
        self.scalers, self._embedder = prelearner.scalers, prelearner.embedder


def _choose_backend(backend: BackendName | Backend, **options: Any) -> Backend:
    """`options` are the learner's switches for the parts of the fast path."""
    if isinstance(backend, Backend):
        return backend
    if backend not in ("auto", "eager"):
        raise SettingError(("backend",), f"it should be 'auto' or 'eager', not {backend!r}.")
    fast = _fast_path() if backend == "auto" else None
    return fast.fastest(**options) if fast else Backend()


def has_kernels() -> bool:
    fast = _fast_path()
    return fast is not None and fast.library.load() is not None


def _fast_path() -> ModuleType | None:
    try:
        from offbeat.learners.fast import backends
    except (ImportError, AttributeError) as error:  # another torch may lack a private name
        logger.warning("Training more slowly, since the fast path cannot be loaded: %s", error)
        return None
    return backends
