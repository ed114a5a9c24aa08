"""An actor's layers for the actions that no fixed list of outputs can stand for."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offbeat.algos.nets.candidates import Scorer, offered
from offbeat.algos.nets.distributions import LOG_STD_RANGE, Categorical, PartlyCertain
from offbeat.algos.nets.layers import MLP
from offbeat.algos.nets.mixed import ChoicesThenAmounts, MixedCoder
from offbeat.algos.nets.observation import Observation
from offbeat.core.spaces import ActionSpace, CandidateSet, Mixed


class CandidateHead(nn.Module):
    def __init__(self, inputs: int, space: CandidateSet, hidden: Sequence[int]) -> None:
        super().__init__()
        self.scorer = Scorer(inputs, space, hidden)

    def forward(self, features: Tensor, obs: Observation) -> Categorical:
        return Categorical(obs.allowed(self.scorer(features, offered(obs)).squeeze(-1)))


class MixedHead(nn.Module):
    def __init__(self, inputs: int, space: Mixed, hidden: Sequence[int]) -> None:
        super().__init__()
        self.coder = MixedCoder(space)
        labels, amounts = sum(self.coder.sizes), self.coder.amounts
        self.choices = MLP(inputs, hidden, labels)
        self.amounts = MLP(inputs + labels, hidden, amounts)
        self.log_std = nn.Parameter(torch.zeros(amounts))

    def forward(self, features: Tensor, obs: Observation) -> ChoicesThenAmounts:
        def amounts(choices: Tensor, vary: Tensor) -> PartlyCertain:
            mean = self.amounts(torch.cat([features, choices], -1)).tanh()
            return PartlyCertain(mean, self.log_std.clamp(*LOG_STD_RANGE), vary)

        return ChoicesThenAmounts(self.coder, self.choices(features), amounts)


def actor_head(inputs: int, space: ActionSpace, hidden: Sequence[int]) -> nn.Module | None:
    if isinstance(space, CandidateSet):
        return CandidateHead(inputs, space, hidden)
    return MixedHead(inputs, space, hidden) if isinstance(space, Mixed) else None
