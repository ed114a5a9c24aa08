"""A weighted sum of models, and a policy that keeps it to the actions that the log supports."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from offbeat.algos.nets.distributions import Categorical
from offbeat.algos.nets.observation import Observation
from offbeat.algos.one_step.models.forest import Forest
from offbeat.algos.one_step.models.inputs import Choices, Layout, in_pieces
from offbeat.algos.one_step.models.links import LINKS
from offbeat.algos.one_step.models.smooth import Linear, Network
from offbeat.algos.one_step.models.stored import Stored
from offbeat.core.spec import DataSpec

_SET_BACK = 20.0  # an unsupported action is never sampled either
_ROUNDING = 1e-6  # of a score, which float32 does not lose


class Blend(Stored):
    """A part's name says what it is: `trees_...`, or `linear_` or `network_` and a link."""

    shares: Tensor  # in the order of the parts' names
    shift: Tensor  # one number, or one for each action

    def __init__(self) -> None:
        super().__init__()
        self.holding(shares=torch.zeros(0), shift=torch.zeros(1))

    def of(self, parts: Mapping[str, tuple[float, nn.Module]], shift: Tensor) -> Self:
        for name in sorted(parts):
            self.add_module(name, parts[name][1])
        return self.holding(shares=torch.tensor([parts[n][0] for n in sorted(parts)]), shift=shift)

    def blank_part(self, name: str) -> nn.Module:
        kind, _, link = name.partition("_")
        if kind == "trees":
            return Forest()
        return {"linear": Linear, "network": Network}[kind](LINKS[link])

    def forward(self, choices: Choices) -> Tensor:
        total = torch.zeros(choices.mask.shape) + self.shift
        for at, part in enumerate(self.children()):
            total = total + self.shares[at] * part(choices)
        return total


def against_even(logits: Tensor, mask: Tensor) -> Tensor:
    """Each action's chance, as a multiple of an even share among those allowed."""
    return logits.masked_fill(~mask, -torch.inf).softmax(-1) * mask.float().sum(-1, keepdim=True)


class Support(Stored):
    """Whether the logging policy is likely enough to take each action. Blank, it allows all."""

    least: Tensor  # for each action, or for all candidates

    def __init__(self) -> None:
        super().__init__()
        self.of(Blend(), torch.zeros(1))

    def of(self, logits: Blend, least: Tensor) -> Self:
        self.logits = logits
        return self.holding(least=least)

    def forward(self, choices: Choices) -> Tensor:
        return against_even(self.logits(choices), choices.mask) >= self.least


class Supported(nn.Module):
    """Scores actions by their reward and any correction, and puts the unsupported ones last."""

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        self.layout = Layout(spec)
        self.reward, self.correction, self.support = Blend(), Blend(), Support()

    def forward(self, obs: Observation) -> Categorical:
        return Categorical(in_pieces(self.logits, self.layout(obs)))

    def logits(self, choices: Choices) -> Tensor:
        mask, scores = choices.mask, self.reward(choices) + self.correction(choices)
        best = scores.masked_fill(~mask, -torch.inf).amax(-1, keepdim=True)
        worst = scores.masked_fill(~mask, torch.inf).amin(-1, keepdim=True)
        set_back = scores - 2 * (best - worst) - (_ROUNDING * best.abs()).clamp(min=_SET_BACK)
        scores = torch.where(self.support(choices), scores, set_back)
        return scores.masked_fill(~mask, -torch.inf)
