"""Linear models and small networks, each as several copies that run side by side."""

from abc import abstractmethod
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from offbeat.algos.one_step.models.inputs import Choices, Design
from offbeat.algos.one_step.models.links import Link
from offbeat.algos.one_step.models.stored import Stored

_MAIN_EFFECT = 0.1  # its penalty, as a share of an interaction's


class Smooth(Stored):
    """With a fixed set of actions, an output is a part that all share plus the action's own."""

    start: Tensor

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link, self.context, self.item = link, Design(), Design()

    @abstractmethod
    def initialised(
        self, copies: int, actions: int, hidden: tuple[int, ...], random: torch.Generator
    ) -> Self:
        """With fresh weights. `actions` is 0 for candidates."""

    @abstractmethod
    def outputs(self, choices: Choices) -> Tensor:
        """(copies, rows, places, outputs)"""

    @abstractmethod
    def size(self) -> Tensor:
        """For each copy, the sum of squares that is penalised."""

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.named_buffers(recurse=False) if name != "start"}

    def forward(self, choices: Choices) -> Tensor:
        return self.link.value(self.outputs(choices), choices.mask, self.start).mean(0)

    def _by_action(self, flat: Tensor) -> Tensor:
        out = flat.unflatten(-1, (-1, self.link.outputs))
        return out[:, :, 1:] + out[:, :, :1]


class Linear(Smooth):
    """A slope for each product of a context's column and an item's."""

    slopes: Tensor  # (copies, context, item, outputs)

    def initialised(
        self, copies: int, actions: int, hidden: tuple[int, ...], random: torch.Generator
    ) -> Self:
        sides = 1 + len(self.context.source), 1 + (actions or len(self.item.source))
        return self.holding(slopes=torch.zeros(copies, *sides, self.link.outputs))

    def outputs(self, choices: Choices) -> Tensor:
        flat = self.context(choices.context) @ self.slopes.flatten(2)
        if choices.items is None:
            return self._by_action(flat)
        by_item = flat.unflatten(-1, self.slopes.shape[2:])
        return torch.einsum("rpi,crio->crpo", self.item(choices.items), by_item)

    def size(self) -> Tensor:
        share = torch.ones(self.slopes.shape[1:])
        share[0] = share[:, 0] = _MAIN_EFFECT
        share[0, 0] = 0
        return (self.slopes.square() * share).sum((1, 2, 3))


class Network(Smooth):
    def initialised(
        self, copies: int, actions: int, hidden: tuple[int, ...], random: torch.Generator
    ) -> Self:
        inputs = 1 + len(self.context.source) + (0 if actions else 1 + len(self.item.source))
        sizes = [inputs, *hidden, (1 + actions) * self.link.outputs]
        for layer, (fan_in, fan_out) in enumerate(pairwise(sizes)):
            spread = fan_in**-0.5 * (1 if layer < len(hidden) else 0.1)
            weight = spread * torch.randn(copies, fan_in, fan_out, generator=random)
            bias = torch.zeros(copies, 1, fan_out)
            self.holding(**{f"weight{layer}": weight, f"bias{layer}": bias})
        return self

    def outputs(self, choices: Choices) -> Tensor:
        x, items = self.context(choices.context), choices.items
        if items is not None:
            beside = x.unsqueeze(1).expand(-1, items.shape[1], -1)
            x = torch.cat([beside, self.item(items)], 2).flatten(0, 1)
        for layer, (weight, bias) in enumerate(self._layers()):
            x = torch.nn.functional.silu(x) if layer else x.expand(len(weight), -1, -1)
            x = torch.baddbmm(bias, x, weight)
        return self._by_action(x) if items is None else x.unflatten(1, items.shape[:2])

    def size(self) -> Tensor:
        return torch.stack([weight.square().sum((1, 2)) for weight, _ in self._layers()]).sum(0)

    def _layers(self) -> list[tuple[Tensor, Tensor]]:
        count = sum(name.startswith("weight") for name in self._buffers)
        return [(getattr(self, f"weight{n}"), getattr(self, f"bias{n}")) for n in range(count)]
