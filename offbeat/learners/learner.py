"""The learner: a fixed number of gradient updates from any source of batches."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from offbeat.algos.base import Algorithm
from offbeat.algos.registry import check_handles
from offbeat.core.frozen import FrozenModule
from offbeat.core.scalers import Scalers
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, TrainingError, listing
from offbeat.learners.assessing import assess
from offbeat.learners.collectives.peers import Peers
from offbeat.learners.fast.allocator import keep_freed_memory
from offbeat.learners.fast.graphs import Graphs
from offbeat.learners.fast.kernels import library
from offbeat.learners.fast.tracing import Execution
from offbeat.learners.feeding.batches import ToTensors
from offbeat.learners.feeding.feeds import (
    Columns,
    Feed,
    IterableFeed,
    Position,
    Windowed,
    WindowFeed,
)
from offbeat.learners.precision import Precision, matmul_precision
from offbeat.learners.profiler import Profiler
from offbeat.learners.report import Report, Stretch
from offbeat.learners.state import Counters, LearnerState
from offbeat.learners.update import Update
from offbeat.policy.policy import Policy

logger = logging.getLogger(__name__)

Batches = Iterable[Mapping[str, Any]]


class TorchLearner:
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
        cuda_graph: bool = True,
        trace: bool = True,
        compile_from: int | None = None,
        kernels: bool = True,
        peers: Peers | None = None,
    ) -> None:
        check_handles(algorithm, spec)
        keep_freed_memory()
        self.algorithm, self.spec, self.seed, self.precision = algorithm, spec, seed, precision
        self.device, self.peers, self.scalers = torch.device(device), peers or Peers(), Scalers()
        # A CUDA graph already spares a GPU all that a trace would.
        self.execution = Execution(trace and self.device.type == "cpu", compile_from)
        self.kernels = library.load() if kernels and self.device.type == "cpu" else None
        self.profiler, self._to_tensors = Profiler(), ToTensors(algorithm, spec, self.device)
        self.update = update = Update(
            algorithm,
            spec,
            seed=seed,
            device=self.device,
            total=total_updates,
            peers=self.peers,
            precision=precision,
            execution=self.execution,
        )
        if cuda_graph and self.device.type == "cuda" and self.peers.backend == "gloo":
            logger.warning(
                "Training without a CUDA graph: learners that share a GPU cannot use one."
            )
        elif cuda_graph and self.device.type == "cuda":
            update.graphs = Graphs(update.changed_tensors, update.all_agree)
        self._learner_updates = self._rows = 0
        self.position = Position()
        self._embedder: FrozenModule | None = None
        self._source: object = None
        self._feed: Feed | None = None

    @property
    def networks(self) -> Mapping[str, nn.Module]:
        return self.update.networks

    @property
    def updates(self) -> int:
        return self.update.count

    def update_from_iterator(self, batches: Batches, num_iters: int | None = None) -> Report:
        """Do exactly `num_iters` updates, or one pass's worth for None, and report on them.

        `batches` is any re-iterable of mappings from column name to array. Given the same object
        again, the learner goes on where it stopped. It starts a new pass whenever one runs out.
        """
        return self.report(self.run(self.update, batches, num_iters))

    def run(
        self, update: Callable[[Columns], None], batches: Batches, num_iters: int | None
    ) -> Stretch:
        if num_iters is not None and (num_iters < 0 or int(num_iters) != num_iters):
            raise InputError(f"num_iters must be a whole number or None, not {num_iters}.")
        feed, size = self.attach(batches), self.peers.size
        updates, rows, passes, waited = self.updates, self._rows, self.position.passes, 0.0
        started = ready = time.perf_counter()
        with matmul_precision(self.precision), library.using(self.kernels), self.profiler.stretch():
            for batch in feed.take(num_iters):
                waited += time.perf_counter() - ready
                update(batch)
                self._learner_updates += size
                self._rows += size * len(batch["obs"])
                ready = time.perf_counter()
        done = self.updates - updates
        asked = done if num_iters is None else num_iters
        return Stretch(
            asked, done, self._rows - rows, self.position.passes - passes, waited, started
        )

    def report(self, stretch: Stretch) -> Report:
        metrics, size = self.update.take_metrics(), self.peers.size  # this waits for the device
        seconds = max(time.perf_counter() - stretch.started, 1e-9)
        self._refuse_non_finite(metrics)
        metrics |= {
            "dataset_num_iters_requested": size * stretch.asked,
            "dataset_num_iters_trained": size * stretch.updates,
            "dataset_num_iters_trained_lifetime": self._learner_updates,
            "dataset_num_passes": stretch.passes,
            "dataset_num_passes_lifetime": self.position.passes,
            "num_rows_trained": stretch.rows,
            "num_rows_trained_lifetime": self._rows,
            "data_wait_share": stretch.waited / seconds,
            "updates_per_second": stretch.updates / seconds,
        }
        return metrics

    def follow(self, leader: "TorchLearner") -> None:
        """Take the place in the data of a learner whose batches this one has been trained on."""
        self.close()
        self.position = replace(leader.position)
        self._learner_updates, self._rows = leader._learner_updates, leader._rows

    def assess(self, batch: Mapping[str, Any]) -> dict[str, float]:
        """The losses on these rows, without learning from them, and the agreement in actions."""
        return assess(self.algorithm, self.spec, self.update, self._to_tensors(batch))

    def start_trace(self) -> None:
        self.profiler.is_on = True

    def take_trace(self) -> bytes:
        self.profiler.is_on = False
        return self.profiler.trace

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
            self._feed = IterableFeed(batches, self._to_tensors, self.position, self.seed)
        self._source = batches
        return self._feed

    def policy(self) -> Policy:
        """A copy of the acting networks as they are now, with the stream's scalers."""
        acting = {name: self.networks[name] for name in self.algorithm.acts_with(self.spec)}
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
        own, counters = self.update.state(), state.counters
        for name in sorted(own.keys() | state.tensors.keys()):
            shapes = [
                tuple(side[name].shape) if name in side else "absent"
                for side in (state.tensors, own)
            ]
            if shapes[0] != shapes[1]:
                raise InputError(
                    f"The networks differ: {name} was {shapes[0]}, and is now {shapes[1]}."
                )
        for name, tensor in own.items():
            tensor.copy_(torch.tensor(state.tensors[name]))
        self.close()
        self.update.take_metrics()
        self.update.count = counters.updates
        self._learner_updates, self._rows = counters.learner_updates, counters.rows
        if len(counters.positions) == self.peers.size:
            self.position = replace(counters.positions[self.peers.rank])
        else:
            self.position = Position(max((each.passes for each in counters.positions), default=0))

    def weights_sha256(self) -> str:
        return self.get_state().weights_sha256()

    def close(self) -> None:
        """Let go of the data, and stop any loading in the background."""
        if self._feed is not None:
            self._feed.close()
        self._source = self._feed = None

    def adopt(self, prelearner: Any) -> None:
        """Check that the pre-learner suits the algorithm, and take its scalers for the policy."""
        if prelearner.top_fraction == 1 != getattr(self.algorithm, "top_fraction", 1):
            raise InputError(
                "The algorithm has a top_fraction, but the stream holds every episode. "
                "Use OfflinePreLearner.for_algorithm(algorithm, spec)."
            )
        discounts = {"discount", "return_to_go"} & set(self.algorithm.columns())
        if discounts and prelearner.gamma != self.algorithm.gamma:
            raise InputError(
                f"The stream discounts by {prelearner.gamma}, but the algorithm's gamma is "
                f"{self.algorithm.gamma}. Use OfflinePreLearner.for_algorithm(algorithm, spec)."
            )
        made, built = prelearner.spec.observations, self.spec.observations
        if (made.history, made.embedding) != (built.history, built.embedding):
            raise InputError(
                "The stream changes observations: build the learner from prelearner.spec."
            )
        self.scalers, self._embedder = prelearner.scalers, prelearner.embedder

    def _refuse_non_finite(self, metrics: Mapping[str, float]) -> None:
        broken = [name for name, value in metrics.items() if not math.isfinite(value)]
        broken += [name for name, flat in self.update.weights.items() if not flat.sum().isfinite()]
        if broken:
            raise TrainingError(
                f"Training diverged by update {self.updates:,}: {listing(broken)} became "
                "non-finite. Try a lower learning rate, and check the data's warnings."
            )
