"""Choices with amounts. An amount is drawn after the choices, within the range logged with them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offbeat.algos.nets.distributions import Categorical, MultiCategorical
from offbeat.core.scalers import unit_actions
from offbeat.core.spaces import Mixed

_NO_RANGE = 1e-7  # of the scaled action


class MixedCoder(nn.Module):
    """Between a scaled action and its parts: the choices' codes, and amounts from -1 to 1."""

    entries: Tensor
    amount_entries: Tensor
    order: Tensor
    steps: Tensor
    firsts: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, space: Mixed) -> None:
        super().__init__()
        self.sizes, self.amounts = [len(each.labels) for each in space.choices], len(space.amounts)
        sizes, entries = torch.tensor(self.sizes), [each.entry for each in space.choices]
        scaler = unit_actions(space)
        shift, scale = (
            torch.tensor(each, dtype=torch.float64) for each in (scaler.shift, scaler.scale)
        )
        buffers = {
            "entries": torch.tensor(entries),
            "amount_entries": torch.tensor(space.amounts),
            "order": torch.tensor(entries + space.amounts).argsort(),
            "steps": (sizes - 1) / 2,  # codes for each unit of a scaled entry
            "firsts": sizes.cumsum(0) - sizes,
        }
        for name in ("low", "high"):
            raw = [ends for choice in space.choices for ends in getattr(choice, name)]
            scaled = (torch.tensor(raw, dtype=torch.float64) - shift) / scale
            buffers[name] = scaled[:, space.amounts].clamp(-1, 1).float()
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)
        self.size = sum(self.sizes) + self.amounts

    def forward(self, action: Tensor) -> Tensor:
        """What a critic sees of an action."""
        codes, amounts = self.split(action)
        return torch.cat([self.one_hot(codes), amounts], -1)

    def split(self, action: Tensor) -> tuple[Tensor, Tensor]:
        codes = ((action.index_select(-1, self.entries) + 1) * self.steps).round()
        codes = codes.minimum(2 * self.steps).clamp(min=0).long()
        centre, reach = self.ranges(codes)
        amounts = action.index_select(-1, self.amount_entries) - centre
        return codes, amounts / torch.where(reach > _NO_RANGE, reach, 1)

    def joined(self, codes: Tensor, amounts: Tensor) -> Tensor:
        centre, reach = self.ranges(codes)
        choices = (codes - self.steps) / self.steps.clamp(min=0.5)
        return torch.cat([choices, centre + reach * amounts], -1).index_select(-1, self.order)

    def one_hot(self, codes: Tensor) -> Tensor:
        places = torch.arange(sum(self.sizes), device=codes.device)
        return ((codes + self.firsts).unsqueeze(-1) == places).float().sum(-2)

    def ranges(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The centre and half the width of what every one of the choices was logged with."""
        low, high = self.low[codes + self.firsts].amax(-2), self.high[codes + self.firsts].amin(-2)
        return (low + high) / 2, ((high - low) / 2).clamp(min=0)


@dataclass(frozen=True)
class ChoicesThenAmounts:
    """`amounts` gives the distribution of the amounts, from the one-hot choices and a mask.

    The mask marks the amounts that vary. The others are certain, and add nothing to a density.
    """

    coder: MixedCoder
    logits: Tensor
    amounts: Callable[[Tensor, Tensor], Any]
    is_relative: bool = False  # densities are over each choice's own range, and so compare

    @property
    def choices(self) -> MultiCategorical:
        return MultiCategorical(tuple(map(Categorical, self.logits.split(self.coder.sizes, -1))))

    def mode(self) -> Tensor:
        codes = self.choices.mode()
        return self.coder.joined(codes, self.given(codes).mode())

    def sample(self, generator: torch.Generator) -> Tensor:
        codes = self.choices.sample(generator)
        return self.coder.joined(codes, self.given(codes).sample(generator).clamp(-1, 1))

    def draw(self, uniform: Tensor, normal: Tensor) -> Tensor:
        """The action that this noise gives: a uniform number for each label, and normal ones."""
        gumbel = -(-uniform.clamp(min=1e-12).log()).log()
        parts = (self.logits + gumbel).split(self.coder.sizes, -1)
        codes = torch.stack([part.argmax(-1) for part in parts], -1)
        return self.coder.joined(codes, self.given(codes).draw(normal).clamp(-1, 1))

    def log_prob(self, action: Tensor) -> Tensor:
        codes, amounts = self.coder.split(action)
        reach = self.coder.ranges(codes)[1]
        stretch = torch.where(reach > _NO_RANGE, reach, 1).log().sum(-1)
        log_prob: Tensor = self.given(codes).log_prob(amounts)
        return self.choices.log_prob(codes) + log_prob - (0 if self.is_relative else stretch)

    def given(self, codes: Tensor) -> Any:
        return self.amounts(self.coder.one_hot(codes), self.coder.ranges(codes)[1] > _NO_RANGE)
