"""The Decision Transformer's networks."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.nets.distributions import Distribution, distribution_of
from offbeat.algos.nets.layers import MLP
from offbeat.algos.nets.networks import Architecture, make_encoder, one_hot
from offbeat.algos.nets.observation import Observation
from offbeat.algos.sampling import WholeLog
from offbeat.core.columns import STEP_NUMBER
from offbeat.core.spaces import choices_of
from offbeat.core.spec import DataSpec

_FITTED_ROWS, _AIM_FEATURES = 200_000, 2


class Sequential(Architecture, Protocol):
    @property
    def width(self) -> int: ...
    @property
    def context(self) -> int: ...
    @property
    def dropout(self) -> float: ...


class Transformer(nn.Module):
    """Causal attention with one head. A learned bias for each distance tells it the order."""

    def __init__(self, spec: DataSpec, algorithm: Sequential) -> None:
        super().__init__()
        self.features, width = make_encoder(spec, algorithm), algorithm.width
        self.choices = [choice.size for choice in choices_of(spec.actions)]
        size = sum(self.choices) or spec.actions.size
        self.embedding = MLP(self.features.size + _AIM_FEATURES + size, (), width)
        self.blocks = nn.ModuleList(_Block(algorithm, inner) for inner in algorithm.hidden)
        self.body = MLP(width, (), size)
        self.log_std = None if self.choices else nn.Parameter(torch.zeros(size))

    def tokens(self, obs: Observation, aim: Tensor, previous: Tensor, steps: Tensor) -> Tensor:
        before = one_hot(previous, self.choices) if self.choices else previous
        return self.embedding(
            torch.cat([self.features(obs), aim, before * (steps > 0)[:, None]], -1)
        )

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        """Both are (rows, steps, width). No step sees a later one, or one that is not real."""
        order = torch.arange(tokens.shape[1], device=tokens.device)
        distance = order[:, None] - order
        hidden = (distance < 0) | ~real[:, None]
        for block in self.blocks:
            tokens = block(tokens, distance.clamp(min=0), hidden)
        return tokens

    def distribution(self, outputs: Tensor, obs: Observation) -> Distribution:
        return distribution_of(self.body(_normal(outputs)), self.choices, self.log_std, obs)


class _Block(nn.Module):
    def __init__(self, algorithm: Sequential, inner: int) -> None:
        super().__init__()
        width = algorithm.width
        self.attention, self.dense = MLP(width, (), 3 * width), MLP(width, (inner,), width)
        self.nearness = nn.Parameter(-0.5 * torch.arange(float(algorithm.context)))
        self.dropout = nn.Dropout(algorithm.dropout) if algorithm.dropout else nn.Identity()

    def forward(self, tokens: Tensor, distance: Tensor, hidden: Tensor) -> Tensor:
        def of_each(layers: MLP, values: Tensor) -> Tensor:
            return layers(_normal(values).flatten(0, 1)).unflatten(0, values.shape[:2])

        query, key, value = of_each(self.attention, tokens).chunk(3, -1)
        scores = query @ key.transpose(1, 2) * key.shape[-1] ** -0.5 + self.nearness[distance]
        tokens = tokens + self.dropout(scores.masked_fill(hidden, -1e9).softmax(-1) @ value)
        return tokens + self.dropout(of_each(self.dense, tokens))


class Aim(nn.Module):
    """A return to go for an observation and its step, and the scales that the log gives to both."""

    mean: Tensor
    spread: Tensor
    longest: Tensor
    reward_unit: Tensor  # of the training rows, in the log's units
    is_fitted: Tensor

    def __init__(self, spec: DataSpec, algorithm: Architecture) -> None:
        super().__init__()
        self.features = make_encoder(spec, algorithm)
        self.body = MLP(self.features.size + 1, algorithm.hidden, 1)
        for name in ("mean", "is_fitted"):
            self.register_buffer(name, torch.zeros(()))
        for name in ("spread", "longest", "reward_unit"):
            self.register_buffer(name, torch.ones(()))

    def forward(self, obs: Observation, steps: Tensor) -> Tensor:
        seen = torch.cat([self.features(obs), self._time(steps)[:, None]], -1)
        return self.mean + self.spread * self.body(seen).squeeze(-1)

    def features_of(self, return_to_go: Tensor, steps: Tensor) -> Tensor:
        return torch.stack([(return_to_go - self.mean) / self.spread, self._time(steps)], -1)

    def fit(self, log: WholeLog) -> None:
        if self.is_fitted:  # by the run that this one starts from, whose weights rely on it
            return
        rows = log.first(_FITTED_ROWS)
        self.mean.fill_(float(np.mean(rows["return_to_go"])))
        self.spread.fill_(float(np.std(rows["return_to_go"])) or 1)
        self.longest.fill_(int(rows[STEP_NUMBER].max()) + 1)
        self.reward_unit.fill_(log.scalers.reward.scale[0] if log.scalers.reward else 1)
        self.is_fitted.fill_(1)

    def _time(self, steps: Tensor) -> Tensor:
        return 2 * (steps / self.longest).clamp(max=1) - 1


def _normal(values: Tensor) -> Tensor:
    return torch.layer_norm(values, values.shape[-1:])
