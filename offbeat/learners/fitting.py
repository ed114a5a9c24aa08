"""The learner of an algorithm that fits itself. The whole fit is its one update."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from offbeat.algos.acting import decide
from offbeat.algos.fitted import FittedAlgorithm, Source
from offbeat.algos.nets.observation import with_observations
from offbeat.algos.registry import check_handles
from offbeat.core.frozen import FrozenModule
from offbeat.core.scalers import Scalers
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, TrainingError
from offbeat.learners.feeding.batches import ToTensors
from offbeat.learners.feeding.feeds import Position, Windowed
from offbeat.learners.state import Counters, LearnerState, Report
from offbeat.policy.policy import Policy


class FittingLearner:
    """It has `TorchLearner`'s calls, and ignores the `options` that concern gradient updates."""

    def __init__(
        self, algorithm: FittedAlgorithm, spec: DataSpec, *, seed: int = 0, **options: Any
    ) -> None:
        check_handles(algorithm, spec)
        self.algorithm, self.spec, self.seed = algorithm, spec, seed
        self.networks, self.scalers = algorithm.networks(spec), Scalers()
        self._embedder: FrozenModule | None = None
        self._counters, self._waited = Counters(), 0.0

    @property
    def updates(self) -> int:
        return self._counters.updates

    def update_from_iterator(self, batches: Any, num_iters: int | None = None) -> Report:
        """Fit anew to all of a stream, whatever `num_iters` is."""
        stream, started, self._waited = self.attach(batches), time.perf_counter(), 0.0
        # Two windows make up the memory budget. Working on kept rows takes a few times their size.
        room = stream.window_rows // 4
        source = Source(
            self.spec, lambda: self._windows(stream), stream.rows, room, self.scalers, self.seed
        )
        fit = self.algorithm.fit(source)
        if not np.isfinite(list(fit.metrics.values())).all():
            raise TrainingError("The fit is not finite. Check the data's warnings.")
        self.networks, count = dict(fit.networks), self.updates + 1
        self._counters = Counters(count, count, count * stream.rows, (Position(count),))
        seconds = time.perf_counter() - started
        counts = {
            "num_rows_trained": stream.rows,
            "num_rows_trained_lifetime": self._counters.rows,
            "data_wait_share": self._waited / seconds,
            "updates_per_second": 1 / seconds,
        }
        return Report({**fit.metrics, **counts}, {})

    def assess(self, batch: Mapping[str, Any]) -> dict[str, float]:
        rows = with_observations(ToTensors(self.algorithm, self.spec, torch.device("cpu"))(batch))
        chosen = decide(self.algorithm, self.spec, self.networks, rows["obs"])[0].mode()
        return {"action_agreement": float((chosen == rows["action"]).float().mean())}

    def policy(self) -> Policy:
        return Policy(self.algorithm, self.spec, self.networks, self.scalers, self._embedder)

    def get_state(self) -> LearnerState:
        tensors = {
            key: tensor.numpy().copy()
            for name, network in self.networks.items()
            for key, tensor in network.state_dict(prefix=f"networks/{name}/").items()
        }
        return LearnerState(tensors, self._counters)

    def set_state(self, state: LearnerState) -> None:
        self.networks, self._counters = self.algorithm.networks(self.spec), state.counters
        nn.ModuleDict(self.networks).load_state_dict(
            {
                key.removeprefix("networks/").replace("/", ".", 1): torch.tensor(values)
                for key, values in state.tensors.items()
            }
        )

    def attach(self, batches: Any) -> Any:
        stream = batches[0] if isinstance(batches, list) and len(batches) == 1 else batches
        if not isinstance(stream, Windowed):
            raise InputError(f"{self.algorithm.name} takes one stream of OfflineData.sample.")
        self.adopt(stream.prelearner)
        return stream

    def adopt(self, prelearner: Any) -> None:
        self.scalers, self._embedder = prelearner.scalers, prelearner.embedder

    def close(self) -> None:
        """It holds no data between calls."""

    def _windows(self, stream: Windowed) -> Iterator[dict[str, np.ndarray]]:
        for number in range(stream.windows_per_pass):
            started = time.perf_counter()
            window = stream.load(0, number)
            self._waited += time.perf_counter() - started
            if window:
                yield window
            del window  # before the next is loaded
