"""Action distributions, without torch's argument checks, which wait for the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from offbeat._moved import formerly_here
from offbeat.algos.nets.observation import Observation

LOG_STD_RANGE = (-5.0, 2.0)
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


__getattr__ = formerly_here("offbeat.algos.nets.actors", "offbeat.algos.estimators.behaviour")


@runtime_checkable
class Distribution(Protocol):
    def mode(self) -> Tensor: ...
    def sample(self, generator: torch.Generator) -> Tensor: ...
    def log_prob(self, action: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Categorical:
    """A forbidden action has a logit of minus infinity."""

    logits: Tensor

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def sample(self, generator: torch.Generator) -> Tensor:
        return torch.multinomial(self.logits.softmax(-1), 1, generator=generator).squeeze(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.logits.log_softmax(-1).gather(-1, action.unsqueeze(-1)).squeeze(-1)


@dataclass(frozen=True)
class MultiCategorical:
    """Independent choices."""

    parts: tuple[Categorical, ...]

    def mode(self) -> Tensor:
        return torch.stack([part.mode() for part in self.parts], -1)

    def sample(self, generator: torch.Generator) -> Tensor:
        return torch.stack([part.sample(generator) for part in self.parts], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        pairs = zip(self.parts, action.unbind(-1), strict=True)
        return torch.stack([part.log_prob(choice) for part, choice in pairs]).sum(0)


@dataclass(frozen=True)
class Gaussian:
    """Independent normals. It is not squashed, so an action on its bound has a finite density."""

    mean: Tensor
    log_std: Tensor

    def mode(self) -> Tensor:
        return self.mean

    def sample(self, generator: torch.Generator) -> Tensor:
        return self.draw(torch.randn(self.mean.shape, generator=generator))

    def draw(self, noise: Tensor) -> Tensor:
        """The action that this standard normal noise gives."""
        return self.mean + self.log_std.exp() * noise

    def log_prob(self, action: Tensor) -> Tensor:
        return normal_log_prob((action - self.mean) * (-self.log_std).exp(), self.log_std)

    def clipped_log_probs(self, action: Tensor, at_low: Tensor, at_high: Tensor) -> Tensor:
        """For each dimension. On a bound it is the chance of every sample that is clipped to it."""
        z = (action - self.mean) * (-self.log_std).exp()
        inside = -0.5 * z.square() - self.log_std - _LOG_SQRT_2PI
        tail = torch.special.log_ndtr(torch.where(at_low, z, -z))
        return torch.where(at_low | at_high, tail, inside).masked_fill(at_low & at_high, 0)


@dataclass(frozen=True)
class PartlyCertain(Gaussian):
    """Its density is that of the dimensions which `vary`."""

    vary: Tensor

    def log_prob(self, action: Tensor) -> Tensor:
        deviations = (action - self.mean) * (-self.log_std).exp()
        return (-(0.5 * deviations.square() + self.log_std + _LOG_SQRT_2PI) * self.vary).sum(-1)


def distribution_of(
    output: Tensor, choices: Sequence[int], log_std: Tensor | None, obs: Observation
) -> Distribution:
    """From an actor's last layer: the logits of each of the `choices`, or else a mean."""
    if log_std is not None:
        return Gaussian(output.tanh(), log_std.clamp(*LOG_STD_RANGE))
    if len(choices) == 1:
        return Categorical(obs.allowed(output))
    return MultiCategorical(tuple(map(Categorical, output.split(list(choices), -1))))


def normal_log_prob(deviations: Tensor, log_std: Tensor) -> Tensor:
    return -0.5 * deviations.square().sum(-1) - (log_std + _LOG_SQRT_2PI).sum(-1)
