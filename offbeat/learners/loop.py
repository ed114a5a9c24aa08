"""The learner's loop: take a batch, do an update, and at the end report."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from offbeat.errors import InputError, TrainingError, listing
from offbeat.learners.backend import Backend, one_call
from offbeat.learners.feeding.feeds import Columns, Feed, Position
from offbeat.learners.precision import Precision, matmul_precision
from offbeat.learners.profiler import Profiler
from offbeat.learners.state import Report, Stretch
from offbeat.learners.update import Update

Batches = Iterable[Mapping[str, Any]]


class UpdateLoop(ABC):
    def __init__(self, update: Update, execution: Backend, precision: Precision) -> None:
        self.update, self.execution, self.precision = update, execution, precision
        self.position, self.profiler = Position(), Profiler()
        self._learner_updates = self._rows = 0

    @abstractmethod
    def attach(self, batches: Any) -> Feed: ...

    @abstractmethod
    def close(self) -> None: ...

    @property
    def updates(self) -> int:
        return self.update.count

    def update_from_iterator(self, batches: Batches, num_iters: int | None = None) -> Report:
        """Do exactly `num_iters` updates, or one pass's worth for None, and report on them.

        `batches` is any re-iterable of mappings from column name to array. Given the same object
        again, the learner goes on where it stopped. It starts a new pass whenever one runs out.
        """
        [outcome] = update_members([self], self.update, batches, num_iters)
        if isinstance(outcome, TrainingError):
            raise outcome
        return outcome

    def run(
        self, update: Callable[[Columns], None], batches: Batches, num_iters: int | None
    ) -> Stretch:
        if num_iters is not None and (num_iters < 0 or int(num_iters) != num_iters):
            raise InputError(f"num_iters must be a whole number or None, not {num_iters}.")
        feed, size = self.attach(batches), self.update.peers.size
        if size > 1 and self.update.graphs:
            # A rank captures by its own batches' shapes, and NCCL needs all to do so together.
            self.update.may_replay = self.update.all_agree(feed.has_one_shape)
        updates, rows, passes, waited = self.updates, self._rows, self.position.passes, 0.0
        started = ready = time.perf_counter()
        precision = matmul_precision(self.precision, self.update.device.type == "cuda")
        with precision, self.execution.switched_on(), one_call(), self.profiler.stretch():
            for batch in feed.take(num_iters):
                waited += time.perf_counter() - ready
                with self.execution.updating():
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
        metrics = self.update.take_metrics()  # this waits for the device
        size = self.update.peers.size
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

    def follow(self, leader: "UpdateLoop") -> None:
        """Take the place in the data of a learner whose batches this one has been trained on."""
        self.close()
        self.position = replace(leader.position)
        self._learner_updates, self._rows = leader._learner_updates, leader._rows

    def _refuse_non_finite(self, metrics: Mapping[str, float]) -> None:
        broken = [name for name, value in metrics.items() if not math.isfinite(value)]
        broken += [name for name, flat in self.update.weights.items() if not flat.sum().isfinite()]
        if broken:
            raise TrainingError(
                f"Training diverged by update {self.updates:,}: {listing(broken)} became "
                "non-finite. Try a lower learning rate, and check the data's warnings."
            )


def update_members(
    learners: Sequence[UpdateLoop],
    update: Callable[[Columns], None],
    batches: Batches,
    num_iters: int | None,
) -> list[Report | TrainingError]:
    """Each learner's report or, if it diverged, its error. That harms none of the others."""
    lead, *others = learners
    stretch = lead.run(update, batches, num_iters)
    for learner in others:
        learner.follow(lead)
    outcomes: list[Report | TrainingError] = []
    for learner in learners:
        try:
            outcomes.append(learner.report(stretch))
        except TrainingError as error:
            outcomes.append(error)
    return outcomes
