"""The learner: a fixed number of gradient updates from any source of batches."""

import hashlib
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.base import Algorithm
from offbeat.errors import InputError, TrainingError, listing
from offbeat.learners.allocator import keep_freed_memory
from offbeat.learners.feeds import Feed, IterableFeed, Windowed, WindowFeed
from offbeat.learners.update import Update
from offbeat.policy.policy import Policy
from offbeat.scalers import Scalers
from offbeat.spaces import Discrete
from offbeat.spec import DataSpec

Batches = Iterable[Mapping[str, Any]]


class TorchLearner:
    """Trains one algorithm's networks on one device.

    `seed` fixes the initial weights and the noise. `total_updates` is the length of the whole
    job, which learning-rate schedules run over; without it the rates stay constant.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        spec: DataSpec,
        *,
        seed: int = 0,
        device: str | torch.device = "cpu",
        total_updates: int | None = None,
    ) -> None:
        keep_freed_memory()
        self.algorithm, self.spec, self.seed, self.device = (
            algorithm,
            spec,
            seed,
            torch.device(device),
        )
        self.scalers = Scalers()
        self._update = Update(algorithm, spec, seed, self.device, total_updates)
        self._rows = 0
        self._source: object = None
        self._feed: Feed | None = None

    @property
    def networks(self) -> Mapping[str, nn.Module]:
        return self._update.networks

    @property
    def updates(self) -> int:
        return self._update.count

    def update_from_iterator(
        self, batches: Batches, num_iters: int | None = None
    ) -> dict[str, float]:
        """Do exactly `num_iters` updates, or one pass's worth for None, and report on them.

        `batches` is any re-iterable of mappings from column name to array. Given the same object
        again, the learner goes on where it stopped. It starts a new pass whenever one runs out.
        """
        if num_iters is not None and (num_iters < 0 or int(num_iters) != num_iters):
            raise InputError(
                f"num_iters must be a whole number of updates or None, not {num_iters}."
            )
        feed = self.attach(batches)
        updates, rows, passes, waited = self.updates, self._rows, feed.passes, 0.0
        started = ready = time.perf_counter()
        with torch.enable_grad():
            for batch in feed.take(num_iters):
                waited += time.perf_counter() - ready
                self._update(batch)
                self._rows += len(batch["obs"])
                ready = time.perf_counter()
        metrics = self._update.take_metrics()
        seconds = max(time.perf_counter() - started, 1e-9)
        self._refuse_non_finite(metrics)
        done = self.updates - updates
        return metrics | {
            "dataset_num_iters_requested": done if num_iters is None else num_iters,
            "dataset_num_iters_trained": done,
            "dataset_num_iters_trained_lifetime": self.updates,
            "dataset_num_passes": feed.passes - passes,
            "dataset_num_passes_lifetime": feed.passes,
            "num_rows_trained": self._rows - rows,
            "num_rows_trained_lifetime": self._rows,
            "data_wait_share": waited / seconds,
            "updates_per_second": done / seconds,
        }

    def attach(self, batches: Any) -> Feed:
        """Make `batches` the source of updates, unless it already is."""
        if isinstance(batches, list) and batches and isinstance(batches[0], Windowed):
            if len(batches) > 1:
                raise InputError(f"One learner takes one stream, not a list of {len(batches)}.")
            batches = batches[0]
        if self._feed is not None and batches is self._source:
            return self._feed
        self.close()
        if isinstance(batches, Windowed):
            self._adopt(batches.prelearner)
            self._feed = WindowFeed(batches, self._to_tensors, self.device)
        else:
            self._feed = IterableFeed(batches, self._to_tensors, self.seed)
        self._source = batches
        return self._feed

    def policy(self) -> Policy:
        """A copy of the acting networks as they are now, with the stream's scalers."""
        acting = {name: self.networks[name] for name in self.algorithm.acts_with}
        return Policy(self.algorithm, self.spec, acting, self.scalers)

    def weights_sha256(self) -> str:
        """A hash of every network's weights, targets included."""
        digest = hashlib.sha256()
        for name, weights in sorted(self._update.weights.items()):
            digest.update(name.encode() + weights.cpu().numpy().tobytes())
        return digest.hexdigest()

    def close(self) -> None:
        """Let go of the data, and stop any loading in the background."""
        if self._feed is not None:
            self._feed.close()
        self._source = self._feed = None

    def _adopt(self, prelearner: Any) -> None:
        discounts = {"discount", "return_to_go"} & set(self.algorithm.columns())
        if discounts and prelearner.gamma != self.algorithm.gamma:
            raise InputError(
                f"The stream discounts by {prelearner.gamma}, but the algorithm's gamma is "
                f"{self.algorithm.gamma}. Use OfflinePreLearner.for_algorithm(algorithm, spec)."
            )
        self.scalers = prelearner.scalers

    def _to_tensors(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        names = self.algorithm.columns()
        if not isinstance(batch, Mapping):
            raise InputError(
                f"A batch must map column names to arrays, not be a {type(batch).__name__}."
            )
        if missing := [name for name in names if name not in batch]:
            raise InputError(
                f"The batches lack {listing(missing)}, which {self.algorithm.name} reads. "
                "OfflinePreLearner.for_algorithm(algorithm, spec) makes every column it needs."
            )
        wanted = (*names, "weight") if "weight" in batch else names
        tensors = {name: self._to_tensor(name, batch[name]) for name in wanted}
        if len(lengths := {len(values) for values in tensors.values()}) > 1 or 0 in lengths:
            raise InputError(
                f"A batch's columns must have one non-zero length, not {listing(lengths)}."
            )
        return tensors

    def _to_tensor(self, name: str, values: Any) -> Tensor:
        if not isinstance(values, Tensor):
            values = torch.from_numpy(np.require(values, requirements=("C", "W")))
        is_action = name in ("action", "next_action")
        if is_action and isinstance(self.spec.actions, Discrete):
            return values.to(self.device, torch.int64).flatten()
        values = values.to(self.device, torch.float32)
        # A stray axis of length 1 would broadcast a loss into a wrong but finite number.
        if is_action or name.endswith("obs"):
            return values.flatten(1) if values.ndim > 1 else values.unsqueeze(1)
        return values.squeeze(1) if values.ndim == 2 else values

    def _refuse_non_finite(self, metrics: Mapping[str, float]) -> None:
        broken = [name for name, value in metrics.items() if not math.isfinite(value)]
        broken += [name for name, flat in self._update.weights.items() if not flat.isfinite().all()]
        if broken:
            raise TrainingError(
                f"Training diverged by update {self.updates:,}: {listing(broken)} became NaN or "
                "infinite. Try a lower learning rate, and check the data's warnings."
            )
