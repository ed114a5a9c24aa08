"""Actors, critics and value functions. Each takes its widths and encoder from its algorithm."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from offbeat._moved import formerly_here
from offbeat.algos.nets.candidates import Scorer, offered, picked
from offbeat.algos.nets.distributions import LOG_STD_RANGE as LOG_STD_RANGE
from offbeat.algos.nets.distributions import Distribution, distribution_of
from offbeat.algos.nets.encoders import Encoder, Features
from offbeat.algos.nets.heads import actor_head
from offbeat.algos.nets.layers import MLP
from offbeat.algos.nets.mixed import MixedCoder
from offbeat.algos.nets.observation import Observation
from offbeat.core.spaces import CandidateSet, Mixed, choices_of
from offbeat.core.spec import DataSpec

__getattr__ = formerly_here("offbeat.algos.nets.actors", "offbeat.algos.nets.distributions")


class Architecture(Protocol):
    """What a network reads of its algorithm."""

    @property
    def hidden(self) -> tuple[int, ...]: ...
    @property
    def encoder(self) -> Any: ...


def make_encoder(spec: DataSpec, algorithm: Architecture) -> Encoder:
    encoder: Encoder = (algorithm.encoder or Features)(spec.observations)
    return encoder


class Actor(nn.Module):
    """Logits, or a Gaussian whose mean lies in [-1, 1] and whose spread is the same everywhere.

    For candidates and for mixed actions it holds a `head` of that kind in place of its `body`.
    """

    def __init__(self, spec: DataSpec, algorithm: Architecture) -> None:
        super().__init__()
        self.features = make_encoder(spec, algorithm)
        self.head = actor_head(self.features.size, spec.actions, algorithm.hidden)
        if self.head is None:
            self.choices = [choice.size for choice in choices_of(spec.actions)]
            outputs = sum(self.choices) or spec.actions.size
            self.body = MLP(self.features.size, algorithm.hidden, outputs)
            self.log_std = None if self.choices else nn.Parameter(torch.zeros(outputs))

    def forward(self, obs: Observation) -> Distribution:
        if self.head is not None:
            return self.head(self.features(obs), obs)
        return distribution_of(self.body(self.features(obs)), self.choices, self.log_std, obs)


class Value(nn.Module):
    """V(s), one number a row."""

    def __init__(self, spec: DataSpec, algorithm: Architecture) -> None:
        super().__init__()
        self.features = make_encoder(spec, algorithm)
        self.body: nn.Module
        if isinstance(spec.actions, CandidateSet):
            self.body = Scorer(self.features.size, spec.actions, algorithm.hidden, 2)
        else:
            self.body = MLP(self.features.size, algorithm.hidden, 1)

    def forward(self, obs: Observation) -> Tensor:
        if isinstance(self.body, Scorer):  # a weighted mean, since it depends on what is on offer
            values, logits = self.body(self.features(obs), offered(obs)).unbind(-1)
            return (obs.allowed(logits).softmax(-1) * values).sum(-1)
        return self.body(self.features(obs)).squeeze(-1)


class Critics(nn.Module):
    """Several Q(s, a) on one encoder, stacked: results are (copies, rows)."""

    def __init__(
        self, spec: DataSpec, algorithm: Architecture, copies: int = 2, norm: bool = False
    ) -> None:
        super().__init__()
        self.features, space = make_encoder(spec, algorithm), spec.actions
        self.choices = [choice.size for choice in choices_of(space)]
        self.coder = MixedCoder(space) if isinstance(space, Mixed) else None
        size = self.coder.size if self.coder else sum(self.choices) or space.size
        extra_inputs, outputs = (0, size) if len(self.choices) == 1 else (size, 1)
        inputs = self.features.size + extra_inputs
        self.body: nn.Module
        if isinstance(space, CandidateSet):
            self.body = Scorer(inputs, space, algorithm.hidden, 1, copies)
        else:
            self.body = MLP(inputs, algorithm.hidden, outputs, copies, norm)

    def forward(self, obs: Observation, action: Tensor, copy: int | None = None) -> Tensor:
        """With `copy`, just that critic's values. Continuous actions may have a leading axis."""
        features = self.features(obs)
        if isinstance(self.body, Scorer):
            return self.body(features, picked(obs, action), copy)[..., 0, 0]
        if len(self.choices) == 1:
            return taken(self.body(features, copy), action)
        if self.choices or self.coder:
            action = self.coder(action) if self.coder else one_hot(action, self.choices)
        pairs = torch.cat([features.expand(*action.shape[:-1], -1), action], -1)
        return self.body(pairs.flatten(0, -2), copy).squeeze(-1).unflatten(-1, action.shape[:-1])

    def of_every_action(self, obs: Observation) -> Tensor:
        """For discrete actions: (copies, rows, actions), the forbidden ones included."""
        if isinstance(self.body, Scorer):
            return self.body(self.features(obs), offered(obs)).squeeze(-1)
        values: Tensor = self.body(self.features(obs))
        return values


def one_hot(action: Tensor, sizes: Sequence[int]) -> Tensor:
    """A column for each label of each choice. An unknown code lights none."""
    parts = action.reshape(action.shape[0], -1).split(1, -1)
    codes = [torch.arange(size, device=action.device) for size in sizes]
    return torch.cat([part == each for part, each in zip(parts, codes, strict=True)], -1).float()


def taken(values: Tensor, action: Tensor) -> Tensor:
    """From a value for every discrete action to that of each row's own."""
    return values.gather(-1, action.expand(values.shape[:-1]).unsqueeze(-1)).squeeze(-1)
