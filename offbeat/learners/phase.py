"""One phase of an update: loss, gradient, all-reduce and optimiser step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offbeat.algos.base import Phase, Step
from offbeat.algos.nets.observation import with_observations
from offbeat.learners.backend import Backend
from offbeat.learners.collectives.peers import Peers
from offbeat.learners.contract import Columns, by_row
from offbeat.learners.optimiser import FLUSH_PERIOD, FlatAdam
from offbeat.learners.precision import Precision, forward_precision

Tensors = dict[str, Tensor]

# Besides a batch's columns, a phase's inputs are this, "running/NAME" and its noise, "PHASE/NAME".
COUNT = "/count"


class Evaluated(NamedTuple):
    means: Tensors  # the loss, and then the metrics
    observed: list[Tensor]
    shares: Tensors


class Gradient(NamedTuple):
    message: Tensor  # the running statistics ride behind the gradient, in the same all-reduce
    means: Tensor
    shares: Tensors


def evaluate(
    phase: Phase, networks: Mapping[str, Any], total: int | None, inputs: Tensors
) -> Evaluated:
    def named(prefix: str) -> Tensors:
        return {k.removeprefix(prefix): v for k, v in inputs.items() if k.startswith(prefix)}

    def row_mean(name: str, values: Tensor) -> Tensor:
        per_row = by_row(phase, name, values, inputs)
        # Weights average 1 over the dataset, so dividing by a batch's sum would only add bias.
        return (per_row * inputs["weight"] if "weight" in inputs else per_row).mean()

    step = Step(inputs[COUNT], total, named(f"{phase.name}/"), named("running/"))
    loss = phase.loss(networks, Columns(phase, with_observations(inputs)), step)
    metrics = {name: metric.detach().mean() for name, metric in loss.metrics.items()}
    return Evaluated(
        {f"{phase.name}_loss": row_mean("per_row", loss.per_row), **metrics},
        [row_mean(name, loss.observed[name].detach()) for name in phase.running],
        {name: shared.detach() for name, shared in loss.shares.items()},
    )


@contextmanager
def requiring_gradients(parameters: Sequence[Tensor]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(False)


class Differentiated:
    """From a phase's inputs to its gradient, changing nothing. Results may have a member axis.

    `state` lists every tensor that `function` reads besides its inputs.
    """

    def __init__(
        self,
        function: Callable[[Tensors], Evaluated],
        parameters: Sequence[Tensor],
        state: Sequence[Tensor],
        precision: Precision,
        execution: Backend,
    ) -> None:
        self._function, self._parameters, self._precision = function, parameters, precision
        self.replay = execution.gradient(self._flat, state)
        self.metric_names: list[str] = []
        self._share_names: list[str] = []

    def __call__(self, inputs: Tensors, update: int) -> Gradient:
        message, means, *shares = self.replay(inputs, update)
        return Gradient(message, means, dict(zip(self._share_names, shares, strict=True)))

    def _flat(self, inputs: Tensors) -> list[Tensor]:
        with requiring_gradients(self._parameters):
            with forward_precision(self._precision, self._parameters[0].device):
                means, observed, shares = self._function(inputs)
            loss = next(iter(means.values()))
            # Given the gradient of its outputs, torch would spend a second on importing SymPy.
            total = loss.sum() if loss.ndim else loss
            pieces = torch.autograd.grad(total, self._parameters, materialize_grads=True)
        self.metric_names, self._share_names = list(means), list(shares)
        message = torch.cat([piece.reshape(*loss.shape, -1) for piece in (*pieces, *observed)], -1)
        return [message, torch.stack([*map(Tensor.detach, means.values())], -1), *shares.values()]


class PhaseRunner:
    """A phase's optimisers and metric sums."""

    def __init__(
        self,
        phase: Phase,
        weights: Mapping[str, Tensor],
        peers: Peers,
        backend: Backend | None = None,
    ) -> None:
        self.phase, self._peers = phase, peers
        self.optimisers = {n: FlatAdam(weights[n], a, backend) for n, a in phase.trains.items()}
        self._sizes = [*(len(weights[name]) for name in phase.trains), len(phase.running)]
        self.sums: Tensor | None = None
        self.runs = 0
        self._names: list[str] = []

    def begin(self, count: int, total: int | None) -> bool:
        """Whether the phase is due in the update after `count`. If so, its rates are set."""
        phase, elapsed = self.phase, count - self.phase.start
        for optimiser in self.optimisers.values() if count % FLUSH_PERIOD == 0 else ():
            optimiser.flush_tiny_moments()
        if (
            elapsed < 0
            or elapsed % phase.period
            or (phase.stop is not None and count >= phase.stop)
        ):
            return False
        end = min(filter(None, (phase.stop, total)), default=None)
        progress = min(elapsed / max(end - phase.start, 1), 1.0) if end else 0.0
        for optimiser in self.optimisers.values():
            optimiser.schedule(progress, elapsed)
        self.runs += 1
        return True

    def descend(self, message: Tensor, count: Tensor, running: Mapping[str, Tensor]) -> None:
        phase = self.phase
        self._peers.average(message)
        *gradients, observed = message.split_with_sizes(self._sizes)
        if phase.clip_norm is not None:
            whole = message[: len(message) - len(observed)]
            whole *= (phase.clip_norm / (whole.norm() + 1e-6)).clamp(max=1)
        for optimiser, gradient in zip(self.optimisers.values(), gradients, strict=True):
            optimiser.step(gradient)
        for index, (name, rate) in enumerate(phase.running.items()):
            # A plain mean at first, so that the starting value never counts.
            share = (1 / ((count - phase.start) // phase.period + 1)).clamp(min=rate)
            running[name].lerp_(observed[index], share)

    def add_metrics(self, names: list[str], means: Tensor) -> None:
        if self.sums is None:
            self.sums, self._names = torch.zeros_like(means, dtype=torch.float64), names
        self.sums += means

    def take_metrics(self) -> dict[str, float]:
        runs, self.runs = self.runs, 0
        if self.sums is None or not runs:
            return {}
        means = (self.sums / runs).tolist()
        self.sums.zero_()
        return dict(zip(self._names, means, strict=True))
