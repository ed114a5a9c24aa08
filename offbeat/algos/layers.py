"""The layers that every network is made of."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from offbeat import kernels
from offbeat.spaces import ObservationSpace


class Dense(nn.Module):
    """A linear layer, or `copies` independent ones that run as one batched product."""

    def __init__(self, inputs: int, outputs: int, copies: int | None, relu: bool) -> None:
        super().__init__()
        stack, bound = (() if copies is None else (copies,)), inputs**-0.5
        self.weight = nn.Parameter(torch.empty(*stack, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(*stack, outputs).uniform_(-bound, bound))
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        if not self.relu and x.dtype != self.weight.dtype:
            # bfloat16 has three digits, too few for values whose differences are the signal.
            with torch.autocast(x.device.type, enabled=False):
                return self.forward(x.to(self.weight.dtype))
        if self.weight.ndim == 2:
            y = torch.addmm(self.bias, x, self.weight.mT)
        else:
            stacked = x.expand(len(self.weight), -1, -1)
            y = torch.baddbmm(self.bias.unsqueeze(1), stacked, self.weight.mT)
        return y.relu_() if self.relu else y


class MLP(nn.Sequential):
    """(rows, inputs) to (rows, outputs), or to (copies, rows, outputs)."""

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int, copies: int | None = None
    ) -> None:
        widths = [inputs, *hidden]
        super().__init__(
            *(Dense(*pair, copies, relu=True) for pair in pairwise(widths)),
            Dense(widths[-1], outputs, copies, relu=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        parameters = [each for layer in self for each in (layer.weight, layer.bias)]
        if kernels.suits(x, parameters[::2]):
            return kernels.dense_chain(x, parameters, relu_last=False)
        result: Tensor = super().forward(x)
        return result


class Features(nn.Module):
    """Observations with each category code spread into one-hot columns.

    Doing it here keeps stored rows narrow. A code outside the vocabulary lights no column.
    """

    source: Tensor
    code: Tensor

    def __init__(self, space: ObservationSpace) -> None:
        super().__init__()
        vocabularies = space.vocabularies
        columns = [
            (position, code)
            for position in range(space.size)
            for code in (range(len(vocabularies[position])) if position in vocabularies else [-1])
        ]
        self.size, self.has_categories = len(columns), bool(vocabularies)
        for name, values in zip(("source", "code"), torch.tensor(columns).T, strict=True):
            self.register_buffer(name, values.contiguous(), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:
        if not self.has_categories:
            return obs
        values = obs.index_select(-1, self.source)
        return torch.where(self.code < 0, values, (values == self.code).to(obs.dtype))
