"""One phase of an update: loss, gradient, all-reduce and optimiser step."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offbeat.algos.base import Batch, Phase, Step
from offbeat.learners.optimiser import FlatAdam
from offbeat.learners.peers import Peers
from offbeat.learners.precision import Precision, forward_precision


class PhaseRunner:
    """A phase's optimisers, gradient buffer and metric sums."""

    def __init__(
        self,
        phase: Phase,
        networks: Mapping[str, nn.Module],
        trainable: Mapping[str, Sequence[Tensor]],
        weights: Mapping[str, Tensor],
        peers: Peers,
        precision: Precision,
    ) -> None:
        self.phase, self._networks, self._peers, self._precision = phase, networks, peers, precision
        self._parameters = [p for name in phase.trains for p in trainable[name]]
        self.optimisers = {
            name: FlatAdam(weights[name], adam) for name, adam in phase.trains.items()
        }
        sizes = [len(weights[name]) for name in phase.trains]
        # The batch's running statistics ride behind the gradients, so one all-reduce serves both.
        self.message = self._parameters[0].new_zeros(sum(sizes) + len(phase.running))
        *self._gradients, self._observed = self.message.split([*sizes, len(phase.running)])
        self.sums: Tensor | None = None
        self.runs = 0
        self._names: list[str] = []

    def run(self, columns: dict[str, Any], step: Step) -> None:
        self._require_gradients(True)
        try:
            with forward_precision(self._precision, self.message.device):
                loss = self.phase.loss(self._networks, columns, step)
                value = _row_mean(loss.per_row, columns)
            pieces = torch.autograd.grad(value, self._parameters, materialize_grads=True)
        finally:
            self._require_gradients(False)
        with torch.no_grad():
            observed = [_row_mean(loss.observed[name], columns) for name in self.phase.running]
            torch.cat([piece.reshape(-1) for piece in (*pieces, *observed)], out=self.message)
            self._peers.average(self.message)
            for optimiser, gradient in zip(self.optimisers.values(), self._gradients, strict=True):
                optimiser.step(gradient)
            for index, (name, rate) in enumerate(self.phase.running.items()):
                # A plain mean at first, so that the starting value never counts.
                share = (1 / (step.count // self.phase.period + 1)).clamp(min=rate)
                step.running[name].lerp_(self._observed[index], share)
            means = torch.stack([value, *(metric.mean() for metric in loss.metrics.values())])
            if self.sums is None:
                self.sums = torch.zeros_like(means, dtype=torch.float64)
                self._names = [f"{self.phase.name}_loss", *loss.metrics]
            self.sums += means
        columns.update({name: shared.detach() for name, shared in loss.shares.items()})

    def take_metrics(self) -> dict[str, float]:
        if self.sums is None or not self.runs:
            return {}
        means = (self.sums / self.runs).tolist()
        self.sums.zero_()
        self.runs = 0
        return dict(zip(self._names, means, strict=True))

    def _require_gradients(self, wanted: bool) -> None:
        for parameter in self._parameters:
            parameter.requires_grad_(wanted)


def _row_mean(per_row: Tensor, batch: Batch) -> Tensor:
    # Weights average 1 over the dataset, so dividing by a batch's sum would only add bias.
    return (per_row * batch["weight"] if "weight" in batch else per_row).mean()
