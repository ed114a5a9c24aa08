"""A greedy policy that takes a stated share of its decisions at random."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from offbeat.algos.nets.distributions import Categorical, Distribution, MultiCategorical


@dataclass(frozen=True)
class Exploring:
    """A random decision is any allowed action, the greedy one included."""

    greedy: Tensor
    uniform: Distribution
    share: float

    @classmethod
    def of(
        cls, greedy: Tensor, sizes: list[int], allowed: Tensor | None, share: float
    ) -> "Exploring":
        logits = [torch.zeros(len(greedy), size, dtype=torch.float64) for size in sizes]
        if len(sizes) > 1:
            return cls(greedy, MultiCategorical(tuple(map(Categorical, logits))), share)
        logits = logits if allowed is None else [logits[0].masked_fill(~allowed, -math.inf)]
        return cls(greedy, Categorical(logits[0]), share)

    def mode(self) -> Tensor:
        return self.greedy

    def sample(self, generator: torch.Generator) -> Tensor:
        explores = torch.rand(len(self.greedy), generator=generator) < self.share
        explores = explores.view(-1, *[1] * (self.greedy.ndim - 1))
        return torch.where(explores, self.uniform.sample(generator), self.greedy)

    def log_prob(self, action: Tensor) -> Tensor:
        is_greedy = (action == self.greedy).view(len(action), -1).all(1).double()
        return (
            self.share * self.uniform.log_prob(action).exp() + (1 - self.share) * is_greedy
        ).log()
