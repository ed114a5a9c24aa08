"""Actors, critics and value functions, for discrete and continuous actions alike."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offbeat.algos.distributions import Categorical, Distribution, Gaussian
from offbeat.algos.layers import MLP, Features
from offbeat.spaces import Discrete
from offbeat.spec import DataSpec

LOG_STD_RANGE = (-5.0, 2.0)


class Actor(nn.Module):
    """Logits, or a Gaussian whose mean lies in [-1, 1] and whose spread is the same everywhere."""

    def __init__(self, spec: DataSpec, hidden: Sequence[int]) -> None:
        super().__init__()
        self.features = Features(spec.observations)
        self.body = MLP(self.features.size, hidden, spec.actions.size)
        is_discrete = isinstance(spec.actions, Discrete)
        self.log_std = None if is_discrete else nn.Parameter(torch.zeros(spec.actions.size))

    def forward(self, obs: Tensor) -> Distribution:
        output = self.body(self.features(obs))
        if self.log_std is None:
            return Categorical(output)
        return Gaussian(output.tanh(), self.log_std.clamp(*LOG_STD_RANGE))


class Value(nn.Module):
    """V(s), one number a row."""

    def __init__(self, spec: DataSpec, hidden: Sequence[int]) -> None:
        super().__init__()
        self.features = Features(spec.observations)
        self.body = MLP(self.features.size, hidden, 1)

    def forward(self, obs: Tensor) -> Tensor:
        return self.body(self.features(obs)).squeeze(-1)


class Critics(nn.Module):
    """Several Q(s, a), stacked: the result is (copies, rows)."""

    def __init__(self, spec: DataSpec, hidden: Sequence[int], copies: int = 2) -> None:
        super().__init__()
        self.features = Features(spec.observations)
        self.is_discrete = isinstance(spec.actions, Discrete)
        extra_inputs, outputs = (
            (0, spec.actions.size) if self.is_discrete else (spec.actions.size, 1)
        )
        self.body = MLP(self.features.size + extra_inputs, hidden, outputs, copies)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        if self.is_discrete:
            values = self.body(self.features(obs))
            return values.gather(-1, action.expand(len(values), -1).unsqueeze(-1)).squeeze(-1)
        return self.body(torch.cat([self.features(obs), action], -1)).squeeze(-1)
