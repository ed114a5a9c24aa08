"""One update of any algorithm: its phases in order, then its targets."""

from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offbeat.algos.base import Algorithm
from offbeat.core.spec import DataSpec
from offbeat.learners.collectives.peers import Peers
from offbeat.learners.fast.graphs import Graphs, Inputs
from offbeat.learners.fast.tracing import Execution
from offbeat.learners.optimiser import FLUSH_PERIOD, flatten_parameters
from offbeat.learners.phase import COUNT, Differentiated, PhaseRunner, Tensors, evaluate
from offbeat.learners.precision import Precision
from offbeat.learners.report import Report


class Due(NamedTuple):
    """What an update does. Phases and targets may skip some."""

    phases: tuple[int, ...]
    targets: tuple[str, ...]
    is_compiled: bool


class Update:
    """Holds everything that training changes. A call never waits for the device."""

    def __init__(
        self,
        algorithm: Algorithm,
        spec: DataSpec,
        *,
        seed: int,
        device: torch.device,
        total: int | None,
        peers: Peers,
        precision: Precision,
        execution: Execution,
    ) -> None:
        self.device, self.total, self.count, self.peers = device, total, 0, peers
        self.targets, self._compile_from = algorithm.targets(), execution.compile_from
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            networks = algorithm.networks(spec)
            self.noise_seed = int(torch.randint(2**62, ()))
        for name, target in self.targets.items():
            networks[name] = deepcopy(networks[target.source])
        self.networks: dict[str, nn.Module] = {n: net.to(device) for n, net in networks.items()}
        # What a network froze itself stays frozen. The rest needs gradients only in its phase.
        self.trainable: dict[str, list[Tensor]] = {
            name: [each.requires_grad_(False) for each in net.parameters() if each.requires_grad]
            for name, net in self.networks.items()
        }
        self.weights = {name: flatten_parameters(each) for name, each in self.trainable.items()}
        phases = algorithm.phases(spec)
        self.runners = [PhaseRunner(phase, self.weights, peers) for phase in phases]
        self.gradients = [
            Differentiated(
                partial(evaluate, phase, self.networks, total),
                [parameter for name in phase.trains for parameter in self.trainable[name]],
                list(self.network_tensors().values()),
                precision,
                execution,
            )
            for phase in phases
        ]
        self.running = {
            name: torch.zeros((), device=device) for phase in phases for name in phase.running
        }
        self.graphs: Graphs | None = None
        self.device_count = torch.zeros((), dtype=torch.int64, device=device)

    def __call__(self, batch: Inputs) -> None:
        due = self.begin()
        inputs = {**batch, **self.noise(due.phases, len(batch["obs"]), self.count)}
        if self.graphs:
            self.graphs.run(due, partial(self._apply, due), inputs)
        else:
            self._apply(due, inputs)
        self.count += 1

    def begin(self) -> Due:
        """All that the host decides, so that the rest of an update can be captured as a graph."""
        count = self.count
        phases = tuple(n for n, each in enumerate(self.runners) if count % each.phase.period == 0)
        self.device_count.fill_(count)
        for index in phases:
            self.runners[index].runs += 1
            for optimiser in self.runners[index].optimisers.values():
                optimiser.schedule(min(count / self.total, 1.0) if self.total else 0.0)
        for runner in self.runners if count % FLUSH_PERIOD == 0 else ():
            for optimiser in runner.optimisers.values():
                optimiser.flush_tiny_moments()
        targets = tuple(n for n, each in self.targets.items() if (count + 1) % each.period == 0)
        first = self._compile_from
        return Due(phases, targets, first is not None and count >= first)

    def noise(self, phases: Iterable[int], rows: int, count: int) -> Tensors:
        """This rank's rows of the noise for the whole group's batch.

        It depends only on the seed and the update's number, so a checkpoint needs no generator
        state and suits any device and any number of learners.
        """
        due = [self.runners[index].phase for index in phases]
        wanted = {f"{each.name}/{name}": n for each in due for name, n in each.noise.items()}
        if not wanted:
            return {}
        self._generator.manual_seed(self.noise_seed + count)
        return {
            name: (torch.randn if noise.kind == "normal" else torch.rand)(
                (self.peers.size * rows, *noise.shape),
                generator=self._generator,
                device=self.device,
            ).narrow(0, self.peers.rank * rows, rows)
            for name, noise in wanted.items()
        }

    def step_inputs(self) -> Tensors:
        return {COUNT: self.device_count, **{f"running/{n}": v for n, v in self.running.items()}}

    def move_targets(self, names: Iterable[str]) -> None:
        for name in names:
            target = self.targets[name]
            self.weights[name].lerp_(self.weights[target.source], target.rate)

    def network_tensors(self) -> Tensors:
        """Every parameter and buffer, by its dotted name."""
        modules = nn.ModuleDict(self.networks)
        return {**dict(modules.named_parameters()), **dict(modules.named_buffers())}

    def state(self) -> Tensors:
        """The live tensors that a checkpoint has to hold."""
        tensors = {f"running/{name}": value for name, value in self.running.items()}
        for name, network in self.networks.items():
            tensors |= network.state_dict(prefix=f"networks/{name}/")
        for runner in self.runners:
            for name, adam in runner.optimisers.items():
                moments = {"mean": adam.mean, "square": adam.square, "steps": adam.steps}
                prefix = f"optimisers/{runner.phase.name}/{name}"
                tensors |= {f"{prefix}/{key}": value for key, value in moments.items()}
        return tensors

    def changed_tensors(self) -> list[Tensor]:
        sums = [runner.sums for runner in self.runners if runner.sums is not None]
        return [*self.state().values(), *sums]

    def all_agree(self, verdict: bool) -> bool:
        votes = torch.tensor([float(not verdict)], device=self.device)
        self.peers.average(votes)
        return not votes.item()

    def take_metrics(self) -> Report:
        """The mean of each metric since the last call."""
        latest = {name: float(value) for name, value in self.running.items()}
        report = Report(latest, dict.fromkeys(latest, 0))
        for runner in self.runners:
            runs, means = runner.runs, runner.take_metrics()
            report |= means
            report.samples |= dict.fromkeys(means, runs)
        return report

    def _apply(self, due: Due, inputs: Inputs) -> None:
        columns = {**inputs, **self.step_inputs()}
        for index in due.phases:
            runner, gradient = self.runners[index], self.gradients[index]
            message, means, shares = gradient(columns, self.count)
            runner.descend(message, self.device_count, self.running)
            runner.add_metrics(gradient.metric_names, means)
            columns |= shares
        self.move_targets(due.targets)

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self.device)
