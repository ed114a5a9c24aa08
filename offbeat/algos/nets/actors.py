"""The actors that learn through a critic's gradient: TD3's, and SAC's with its temperature."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from offbeat.algos.nets.distributions import Gaussian, normal_log_prob
from offbeat.algos.nets.layers import MLP
from offbeat.algos.nets.networks import LOG_STD_RANGE, Architecture, make_encoder
from offbeat.algos.nets.observation import Observation
from offbeat.core.spec import DataSpec

EXPLORATION_STD = 0.1  # TD3's
_NEAR_BOUND = 1 - 1e-4


@dataclass(frozen=True)
class SquashedGaussian:
    """The tanh of a Gaussian, as in SAC."""

    inner: Gaussian

    def mode(self) -> Tensor:
        return self.inner.mean.tanh()

    def sample(self, generator: torch.Generator) -> Tensor:
        return self.inner.sample(generator).tanh()

    def draw(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The action that this standard normal noise gives, and its log-density."""
        raw = self.inner.draw(noise)
        return raw.tanh(), normal_log_prob(noise, self.inner.log_std) - _log_slope(raw)

    def log_prob(self, action: Tensor) -> Tensor:
        """An action on its bound, where the density is 0, counts as one just inside."""
        raw = action.clamp(-_NEAR_BOUND, _NEAR_BOUND).atanh()
        return self.inner.log_prob(raw) - _log_slope(raw)


class DeterministicActor(nn.Module):
    """One action in [-1, 1]. The fixed spread counts only when a policy is asked to sample."""

    log_std: Tensor

    def __init__(self, spec: DataSpec, algorithm: Architecture) -> None:
        super().__init__()
        self.features = make_encoder(spec, algorithm)
        self.body = MLP(self.features.size, algorithm.hidden, spec.actions.size)
        spread = torch.full((spec.actions.size,), math.log(EXPLORATION_STD))
        self.register_buffer("log_std", spread, persistent=False)

    def forward(self, obs: Observation) -> Gaussian:
        return Gaussian(self.body(self.features(obs)).tanh(), self.log_std)


class SquashedActor(nn.Module):
    """SAC's actor, whose spread depends on the observation."""

    def __init__(self, spec: DataSpec, algorithm: Architecture) -> None:
        super().__init__()
        self.features = make_encoder(spec, algorithm)
        self.body = MLP(self.features.size, algorithm.hidden, 2 * spec.actions.size)

    def forward(self, obs: Observation) -> SquashedGaussian:
        mean, log_std = self.body(self.features(obs)).chunk(2, -1)
        return SquashedGaussian(Gaussian(mean, log_std.clamp(*LOG_STD_RANGE)))


class LogWeight(nn.Module):
    """A learned positive number, such as a temperature. It gives its logarithm."""

    def __init__(self, initial: float = 1.0) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.tensor(math.log(initial)))

    def forward(self) -> Tensor:
        return self.value


def _log_slope(raw: Tensor) -> Tensor:
    """`log(1 - tanh(raw)^2)`, in a form that stays finite where tanh rounds to 1."""
    return (2 * (math.log(2) - raw - softplus(-2 * raw))).sum(-1)
