"""Policies that turn noise into actions, and so can hold several ways of doing one thing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.nets.layers import MLP
from offbeat.algos.nets.networks import Architecture, make_encoder
from offbeat.algos.nets.observation import Observation
from offbeat.algos.sampling import WholeLog
from offbeat.core.spec import DataSpec

_FITTED_ROWS, _RIDGE, _LEAST_SPREAD = 50_000, 1e-4, 1e-3
_ROWS_AT_ONCE, _TURNS = 4096, 32


class Drawing(Architecture, Protocol):
    @property
    def draws(self) -> int: ...
    @property
    def flow_steps(self) -> int: ...


@dataclass(frozen=True)
class Drawn:
    """Several actions are drawn for each row, and the one with the best score counts.

    The greedy action draws from stored `starts`, since noise of zero could land between two modes.
    Without `scores` it is the most typical of the draws, and a sample is a single draw.
    """

    actions: Callable[[Tensor], Tensor]  # from noise; both are (draws, rows, size)
    starts: Tensor  # (turns, draws, size)
    turn: Tensor  # for each row
    scores: Callable[[Tensor], Tensor] | None = None

    def mode(self) -> Tensor:
        return self._best(self._stored_noise())

    def sample(self, generator: torch.Generator) -> Tensor:
        _, draws, size = self.starts.shape
        shape = draws if self.scores else 1, len(self.turn), size
        return self._best(torch.randn(shape, generator=generator))

    def log_prob(self, action: Tensor) -> Tensor:
        raise NotImplementedError("Actions that are made from noise have no cheap density.")

    def at_turn(self, turn: Tensor) -> "Drawn":
        """With other noise at each turn. A clone then varies as the log does."""
        return replace(self, starts=self.starts if self.scores else self.starts[:, :1], turn=turn)

    def is_close_call(self, tolerance: float) -> Tensor:
        """For each row, whether rounding could make another draw the greedy action."""
        scores = self._scored(self._stored_noise())[1]
        return (scores >= scores.amax(0) - tolerance * scores.abs().amax(0)).sum(0) > 1

    def _stored_noise(self) -> Tensor:
        return self.starts[self.turn % len(self.starts)].transpose(0, 1)

    def _best(self, noise: Tensor) -> Tensor:
        actions, scores = self._scored(noise)
        best = scores.argmax(0)[None, :, None]
        return actions.gather(0, best.expand(-1, -1, actions.shape[-1]))[0]

    def _scored(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        rows = noise.shape[1]  # a symbol, in an export
        parts = noise.split(max(_ROWS_AT_ONCE // rows, 1)) if isinstance(rows, int) else [noise]
        actions = [self.actions(part) for part in parts]
        if self.scores:
            return torch.cat(actions), torch.cat([self.scores(part) for part in actions])
        return (every := torch.cat(actions)), typicality(every)


def typicality(actions: Tensor) -> Tensor:
    """How near each draw lies to the others. The root lets a cluster count, and not their mean."""
    distances = [(actions - each).square().sum(-1) for each in actions.unbind()]
    return -(torch.stack(distances) + 1e-12).pow(0.25).mean(0)


class Frame(nn.Module):
    """Where logged actions lie: a linear function of the observation, and the spread around it.

    Networks work in these units, so an action that is a position is as easy as one that is a move.
    """

    weight: Tensor
    bias: Tensor
    spread: Tensor
    is_fitted: Tensor

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        space, size = spec.observations, spec.actions.size
        self.width = space.history * (space.embedding or space.size or 1)
        self.codes = [] if space.embedding else list(space.vocabularies)
        self.history = space.history
        self.register_buffer("weight", torch.zeros(self.width, size))
        self.register_buffer("bias", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))
        self.register_buffer("is_fitted", torch.zeros(()))

    def centre(self, obs: Observation) -> Tensor:
        return obs.numbers @ self.weight + self.bias

    def action(self, obs: Observation, moved: Tensor) -> Tensor:
        return (self.centre(obs) + self.spread * moved).clamp(-1, 1)

    def fit(self, log: WholeLog) -> None:
        if self.is_fitted:  # by the run that this one starts from, whose weights rely on it
            return
        rows: Mapping[str, np.ndarray] = log.first(_FITTED_ROWS)
        obs, action = (torch.tensor(rows[name]).double() for name in ("obs", "action"))
        obs, action = obs.reshape(len(obs), -1), action.reshape(len(obs), -1)
        obs.view(len(obs), self.history, -1)[..., self.codes] = 0  # their order means nothing
        seen = obs - obs.mean(0)
        gram = seen.T @ seen
        ridge = (_RIDGE + 10 * (self.width / len(obs)) ** 2) * gram.diagonal() + 1e-9
        weight = torch.linalg.solve(gram + ridge.diag(), seen.T @ action)
        left = action - obs @ weight
        self.weight.copy_(weight)
        self.bias.copy_(left.mean(0))
        self.spread.copy_(left.std(0, correction=0).clamp(min=_LEAST_SPREAD))
        self.is_fitted.fill_(1)


class FromNoise(nn.Module):
    """What a flow and its one-step student share."""

    starts: Tensor

    def __init__(self, spec: DataSpec, algorithm: Drawing, extra_inputs: int = 0) -> None:
        super().__init__()
        self.features, self.frame, size = (
            make_encoder(spec, algorithm),
            Frame(spec),
            spec.actions.size,
        )
        self.body = MLP(self.features.size + size + extra_inputs, algorithm.hidden, size)
        self.register_buffer("starts", _spread_evenly(algorithm.draws, size))

    def forward(self, obs: Observation, scores: Callable[[Tensor], Tensor] | None = None) -> Drawn:
        features, first = self.features(obs), torch.zeros_like(obs.numbers[:, 0], dtype=torch.int64)

        def actions(noise: Tensor) -> Tensor:
            return self.frame.action(obs, self.moved(features, noise))

        return Drawn(actions, self.starts, first, scores)

    def moved(self, features: Tensor, noise: Tensor) -> Tensor:
        """The actions that this noise stands for, in the frame's units."""
        return self._run(features, noise)

    def _run(self, features: Tensor, *inputs: Tensor) -> Tensor:
        axes = inputs[0].shape[:-1]
        joined = torch.cat([features.expand(*axes, -1), *inputs], -1)
        return self.body(joined.flatten(0, -2)).unflatten(0, axes)


class Flow(FromNoise):
    """A velocity that carries noise at the time 0 along straight lines to actions at the time 1."""

    def __init__(self, spec: DataSpec, algorithm: Drawing) -> None:
        super().__init__(spec, algorithm, extra_inputs=1)
        self.steps = algorithm.flow_steps

    def moved(self, features: Tensor, noise: Tensor) -> Tensor:
        point = noise
        for step in range(self.steps):
            time = torch.full_like(point[..., :1], step / self.steps)
            point = point + self.velocity(features, point, time) / self.steps
        return point

    def velocity(self, features: Tensor, point: Tensor, time: Tensor) -> Tensor:
        return self._run(features, point, 2 * time - 1)

    def loss(self, obs: Observation, action: Tensor, noise: Mapping[str, Tensor]) -> Tensor:
        """For each row. `noise` is what `flow_noise` declares."""
        start, end = noise["start"], (action - self.frame.centre(obs)) / self.frame.spread
        time = (noise["time"] * self.steps).floor().unsqueeze(-1) / self.steps  # those of acting
        velocity = self.velocity(self.features(obs), start + time * (end - start), time)
        return (velocity - (end - start)).square().mean(-1)


def _spread_evenly(draws: int, size: int) -> Tensor:
    """Standard normal noise for each turn, in which a dimension has a draw in each quantile."""
    shuffle, within = torch.rand(2, _TURNS, draws, size, generator=torch.Generator().manual_seed(0))
    return torch.special.ndtri((shuffle.argsort(1) + within.clamp(0.01, 0.99)) / draws)
