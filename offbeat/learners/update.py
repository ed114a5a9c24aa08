"""One update of any algorithm: its phases in order, then its targets."""

from copy import deepcopy
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from offbeat.algos.base import Algorithm, Batch, Step
from offbeat.algos.observation import with_observations
from offbeat.learners.graphs import Graphs
from offbeat.learners.optimiser import flatten_parameters
from offbeat.learners.peers import Peers
from offbeat.learners.phase import PhaseRunner
from offbeat.learners.precision import Precision
from offbeat.learners.report import Report
from offbeat.spec import DataSpec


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
    ) -> None:
        self.device, self.total, self.count, self.peers = device, total, 0, peers
        self.targets = algorithm.targets()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            networks = algorithm.networks(spec)
            self.noise_seed = int(torch.randint(2**62, ()))
        for name, target in self.targets.items():
            networks[name] = deepcopy(networks[target.source])
        self.networks: dict[str, nn.Module] = {n: net.to(device) for n, net in networks.items()}
        # What a network froze itself stays frozen. The rest needs gradients only in its phase.
        trainable = {
            name: [each.requires_grad_(False) for each in net.parameters() if each.requires_grad]
            for name, net in self.networks.items()
        }
        self.weights = {name: flatten_parameters(each) for name, each in trainable.items()}
        self.runners = [
            PhaseRunner(phase, self.networks, trainable, self.weights, peers, precision)
            for phase in algorithm.phases(spec)
        ]
        self.running = {
            name: torch.zeros((), device=device)
            for each in self.runners
            for name in each.phase.running
        }
        self.graphs: Graphs | None = None
        self._count = torch.zeros((), dtype=torch.int64, device=device)

    def __call__(self, batch: Batch) -> None:
        # All that the host decides comes first, so that `_apply` can be captured as a graph.
        runners = tuple(each for each in self.runners if self.count % each.phase.period == 0)
        targets = tuple(
            n for n, each in self.targets.items() if (self.count + 1) % each.period == 0
        )
        self._count.fill_(self.count)
        for runner in runners:
            runner.runs += 1
            for optimiser in runner.optimisers.values():
                optimiser.schedule(min(self.count / self.total, 1.0) if self.total else 0.0)
        inputs = {**batch, **self._noise(runners, len(batch["obs"]))}
        if self.graphs:
            self.graphs.run((runners, targets), partial(self._apply, runners, targets), inputs)
        else:
            self._apply(runners, targets, inputs)
        self.count += 1

    def state(self) -> dict[str, Tensor]:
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

    def _apply(
        self, runners: tuple[PhaseRunner, ...], targets: tuple[str, ...], inputs: Batch
    ) -> None:
        columns = with_observations(inputs)
        for runner in runners:
            noise = {
                name: columns.pop(f"{runner.phase.name}/{name}") for name in runner.phase.noise
            }
            runner.run(columns, Step(self._count, self.total, noise, self.running))
        for name in targets:
            self.weights[name].lerp_(
                self.weights[self.targets[name].source], self.targets[name].rate
            )

    def _noise(self, runners: tuple[PhaseRunner, ...], rows: int) -> dict[str, Tensor]:
        """This rank's rows of the noise for the whole group's batch.

        It depends only on the seed and the update's number, so a checkpoint needs no generator
        state and suits any device and any number of learners.
        """
        wanted = {f"{r.phase.name}/{name}": n for r in runners for name, n in r.phase.noise.items()}
        if not wanted:
            return {}
        self._generator.manual_seed(self.noise_seed + self.count)
        return {
            name: (torch.randn if noise.kind == "normal" else torch.rand)(
                (self.peers.size * rows, *noise.shape),
                generator=self._generator,
                device=self.device,
            ).narrow(0, self.peers.rank * rows, rows)
            for name, noise in wanted.items()
        }

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self.device)
