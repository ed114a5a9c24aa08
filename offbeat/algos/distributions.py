"""Action distributions, without torch's argument checks, which wait for the device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True)
class Categorical:
    logits: Tensor

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def sample(self, generator: torch.Generator) -> Tensor:
        return torch.multinomial(self.logits.softmax(-1), 1, generator=generator).squeeze(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.logits.log_softmax(-1).gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def masked(self, allowed: Tensor) -> "Categorical":
        return Categorical(self.logits.masked_fill(~allowed, -math.inf))


@dataclass(frozen=True)
class Gaussian:
    """Independent normals. It is not squashed, so an action on its bound has a finite density."""

    mean: Tensor
    log_std: Tensor

    def mode(self) -> Tensor:
        return self.mean

    def sample(self, generator: torch.Generator) -> Tensor:
        return self.mean + self.log_std.exp() * torch.randn(self.mean.shape, generator=generator)

    def log_prob(self, action: Tensor) -> Tensor:
        deviations = (action - self.mean) * (-self.log_std).exp()
        return -0.5 * deviations.square().sum(-1) - (self.log_std + _LOG_SQRT_2PI).sum(-1)


Distribution = Categorical | Gaussian
