"""One update of any algorithm: its phases in order, then its targets."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from offbeat.algos.base import Algorithm, Batch, Phase, Step
from offbeat.learners.optimiser import FlatAdam, flatten_parameters
from offbeat.spec import DataSpec


class Update:
    """Holds everything that training changes. A call never waits for the device."""

    def __init__(
        self,
        algorithm: Algorithm,
        spec: DataSpec,
        seed: int,
        device: torch.device,
        total: int | None,
    ) -> None:
        self.phases, self.targets = algorithm.phases(spec), algorithm.targets()
        self.device, self.total, self.count = device, total, 0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            networks = algorithm.networks(spec)
            noise_seed = int(torch.randint(2**62, ()))
        for name, target in self.targets.items():
            networks[name] = deepcopy(networks[target.source]).requires_grad_(False)
        self.networks: dict[str, nn.Module] = {n: net.to(device) for n, net in networks.items()}
        self.weights = {name: flatten_parameters(net) for name, net in self.networks.items()}
        self.generator = torch.Generator(device).manual_seed(noise_seed)
        self.running = {n: torch.zeros((), device=device) for p in self.phases for n in p.running}
        self._count = torch.zeros((), dtype=torch.int64, device=device)
        self._phases = [_PhaseState(phase, self) for phase in self.phases]

    def __call__(self, batch: Batch) -> None:
        progress = min(self.count / self.total, 1.0) if self.total else 0.0
        self._count.fill_(self.count)
        columns = dict(batch)
        for state in self._phases:
            if self.count % state.phase.period == 0:
                step = Step(self._count, self.total, self._noise(state.phase, batch), self.running)
                state.run(columns, step, progress)
        self.count += 1
        for name, target in self.targets.items():
            if self.count % target.period == 0:
                self.weights[name].lerp_(self.weights[target.source], target.rate)

    def take_metrics(self) -> dict[str, float]:
        """The mean of each metric since the last call. This is the only read from the device."""
        metrics = {name: float(value) for name, value in self.running.items()}
        for state in self._phases:
            metrics |= state.take_metrics()
        return metrics

    def _noise(self, phase: Phase, batch: Batch) -> dict[str, Tensor]:
        rows = len(batch["obs"])
        return {
            name: (torch.randn if noise.kind == "normal" else torch.rand)(
                (rows, *noise.shape), generator=self.generator, device=self.device
            )
            for name, noise in phase.noise.items()
        }


class _PhaseState:
    """A phase's optimisers, gradient buffer and metric sums."""

    def __init__(self, phase: Phase, update: Update) -> None:
        self.phase, self.networks = phase, update.networks
        self.parameters = [p for name in phase.trains for p in update.networks[name].parameters()]
        self.optimisers = {n: FlatAdam(update.weights[n], adam) for n, adam in phase.trains.items()}
        sizes = [len(update.weights[name]) for name in phase.trains]
        self.gradient = torch.zeros(sum(sizes), device=update.device)
        self.gradients = self.gradient.split(sizes)
        self.sums: Tensor | None = None
        self.names: list[str] = []
        self.runs = 0

    def run(self, columns: dict[str, Tensor], step: Step, progress: float) -> None:
        loss = self.phase.loss(self.networks, columns, step)
        value = _row_mean(loss.per_row, columns)
        pieces = torch.autograd.grad(value, self.parameters, materialize_grads=True)
        with torch.no_grad():
            torch.cat([piece.reshape(-1) for piece in pieces], out=self.gradient)
            for optimiser, gradient in zip(self.optimisers.values(), self.gradients, strict=True):
                optimiser.schedule(progress)
                optimiser.step(gradient)
            for name, rate in self.phase.running.items():
                # A plain mean at first, so that the starting value never counts.
                share = (1 / (step.count // self.phase.period + 1)).clamp(min=rate)
                step.running[name].lerp_(_row_mean(loss.observed[name], columns), share)
            means = torch.stack([value, *(metric.mean() for metric in loss.metrics.values())])
            if self.sums is None:
                self.sums = torch.zeros_like(means, dtype=torch.float64)
                self.names = [f"{self.phase.name}_loss", *loss.metrics]
            self.sums += means
        self.runs += 1
        columns.update({name: shared.detach() for name, shared in loss.shares.items()})

    def take_metrics(self) -> dict[str, float]:
        if self.sums is None or not self.runs:
            return {}
        means = (self.sums / self.runs).tolist()
        self.sums.zero_()
        self.runs = 0
        return dict(zip(self.names, means, strict=True))


def _row_mean(per_row: Tensor, batch: Batch) -> Tensor:
    # Weights average 1 over the dataset, so dividing by a batch's sum would only add bias.
    return (per_row * batch["weight"] if "weight" in batch else per_row).mean()
