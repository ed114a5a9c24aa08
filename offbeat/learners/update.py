"""One update of any algorithm: its phases in order, then its targets."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offbeat.algos.base import Algorithm
from offbeat.core.spec import DataSpec
from offbeat.learners.backend import Backend, Inputs, Replayer
from offbeat.learners.collectives.peers import Peers
from offbeat.learners.contract import check_contract
from offbeat.learners.optimiser import flatten_parameters
from offbeat.learners.phase import COUNT, Differentiated, PhaseRunner, Tensors, evaluate
from offbeat.learners.precision import Precision
from offbeat.learners.randomness import Randomness, without_dropout
from offbeat.learners.state import Report


class Due(NamedTuple):
    """What an update does. Phases and targets may skip some."""

    phases: tuple[int, ...]
    targets: tuple[str, ...]
    is_compiled: bool


class Lockstep:
    """A call does one update of every member on the same batch, and never waits for the device."""

    members: Sequence["Update"]
    gradients: list[Differentiated]  # one a phase, for all the members at once
    graphs: Replayer | None
    may_replay = True

    def __call__(self, batch: Inputs) -> None:
        lead, rows = self.members[0], len(batch["obs"])
        due, *_ = [member.begin() for member in self.members]
        noise = self.join([member.noise(due.phases, rows, lead.count) for member in self.members])
        with lead.random.seeding_dropout(lead.count):
            if self.graphs and self.may_replay:
                self.graphs.run(due, partial(self._apply, due), {**batch, **noise})
            else:
                self._apply(due, {**batch, **noise})
        for member in self.members:
            member.count += 1

    def join(self, inputs: list[Tensors]) -> Tensors:
        """Each member's own inputs, as `gradients` take them. One member needs no axis."""
        return inputs[0]

    def part(self, values: Tensor) -> Sequence[Tensor]:
        return (values,)

    def _apply(self, due: Due, inputs: Inputs) -> None:
        lead = self.members[0]
        columns = {**inputs, COUNT: lead.device_count}
        for index in due.phases:
            columns |= self.join([member.running_inputs for member in self.members])
            gradient = self.gradients[index]
            messages, means, shares = gradient(columns, lead.count)
            results = zip(self.members, self.part(messages), self.part(means), strict=True)
            for member, message, own_means in results:
                member.runners[index].descend(message, lead.device_count, member.running)
                member.runners[index].add_metrics(gradient.metric_names, own_means)
            columns |= shares
        for member in self.members:
            member.move_targets(due.targets)


class Update(Lockstep):
    """Everything that training changes in one member. Called, it updates that member alone."""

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
        execution: Backend,
    ) -> None:
        self.device, self.total, self.count, self.peers = device, total, 0, peers
        self.targets, self._compile_from = algorithm.targets(), execution.compile_from
        self._follow = execution.follow
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            networks = algorithm.networks(spec)
            self.random = Randomness(int(torch.randint(2**62, ())), device, peers)
        phases = algorithm.phases(spec)
        check_contract(algorithm, spec, networks, phases, total)
        for name, target in self.targets.items():
            networks[name] = without_dropout(deepcopy(networks[target.source]))
        self.networks: dict[str, nn.Module] = {n: net.to(device) for n, net in networks.items()}
        # What a network froze itself stays frozen. The rest needs gradients only in its phase.
        self.trainable: dict[str, list[Tensor]] = {
            name: [each.requires_grad_(False) for each in net.parameters() if each.requires_grad]
            for name, net in self.networks.items()
        }
        self.weights = {
            n: flatten_parameters(each).to(device) for n, each in self.trainable.items()
        }
        self.runners = [PhaseRunner(phase, self.weights, peers, execution) for phase in phases]
        self.running = {n: torch.zeros((), device=device) for p in phases for n in p.running}
        self.running_inputs = {f"running/{name}": value for name, value in self.running.items()}
        self.device_count = torch.zeros((), dtype=torch.int64, device=device)
        self.members, self.graphs = [self], execution.update(self.changed_tensors, self.all_agree)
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

    def begin(self) -> Due:
        """All that the host decides, so that the rest of an update can be captured as a graph."""
        count, first_compiled = self.count, self._compile_from
        self.device_count.fill_(count)
        phases = tuple(n for n, each in enumerate(self.runners) if each.begin(count, self.total))
        targets = tuple(n for n, each in self.targets.items() if (count + 1) % each.period == 0)
        return Due(phases, targets, first_compiled is not None and count >= first_compiled)

    def noise(self, phases: Iterable[int], rows: int, count: int) -> Tensors:
        return self.random.noise([self.runners[index].phase for index in phases], rows, count)

    def step_inputs(self) -> Tensors:
        return {COUNT: self.device_count, **self.running_inputs}

    def move_targets(self, names: Iterable[str]) -> None:
        for name in names:
            target = self.targets[name]
            self._follow(self.weights[name], self.weights[target.source], target.rate)

    def network_tensors(self) -> Tensors:
        """Every parameter and buffer, by its dotted name."""
        modules = nn.ModuleDict(self.networks)
        return {**dict(modules.named_parameters()), **dict(modules.named_buffers())}

    def state(self) -> Tensors:
        """The live tensors that a checkpoint has to hold."""
        tensors = dict(self.running_inputs)
        for name, network in self.networks.items():
            tensors |= network.state_dict(prefix=f"networks/{name}/")
        for runner in self.runners:
            for name, adam in runner.optimisers.items():
                moments = {"mean": adam.mean, "square": adam.square, "steps": adam.steps}
                prefix = f"optimisers/{runner.phase.name}/{name}"
                tensors |= {f"{prefix}/{key}": value for key, value in moments.items()}
        return tensors

    def changed_tensors(self) -> list[Tensor]:
        """The flat weights are among them, since their addresses show when a stack moves them."""
        sums = [runner.sums for runner in self.runners if runner.sums is not None]
        return [*self.weights.values(), *self.state().values(), *sums]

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
