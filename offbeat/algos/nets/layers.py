"""The layers that every network is made of."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

# A backend may set a quicker way through layers with ReLUs between. It gives None to decline.
quick_chain: ContextVar[Callable[..., Tensor | None] | None] = ContextVar("chain", default=None)


class Dense(nn.Module):
    """The weights of a linear layer, or of `copies` independent ones.

    They are (inputs, outputs), the one layout in which no gradient comes out transposed.
    """

    def __init__(self, inputs: int, outputs: int, copies: int | None) -> None:
        super().__init__()
        stack, bound = (() if copies is None else (copies,)), inputs**-0.5
        self.weight = nn.Parameter(torch.empty(*stack, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(*stack, outputs).uniform_(-bound, bound))


class MLP(nn.ModuleList):
    """(rows, inputs) to (rows, outputs), or to (copies, rows, outputs).

    `norm` normalises each hidden layer's output. That needs no scale and shift of its own, since
    the next layer is linear.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        copies: int | None = None,
        norm: bool = False,
    ) -> None:
        super().__init__(Dense(*pair, copies) for pair in pairwise([inputs, *hidden, outputs]))
        self.norm = norm

    def forward(self, x: Tensor, copy: int | None = None) -> Tensor:
        """With `copy`, only that one is run."""
        parameters: list[Any] = [each for layer in self for each in (layer.weight, layer.bias)]
        if copy is not None:
            parameters = [each[copy] for each in parameters]
        while self.norm and len(parameters) > 2:
            x = _layers(x, parameters[:2], relu_last=True)
            x, parameters = torch.layer_norm(x, x.shape[-1:]), parameters[2:]
        return _layers(x, parameters, relu_last=False)


def _layers(x: Tensor, parameters: Sequence[Tensor], relu_last: bool) -> Tensor:
    if (chain := quick_chain.get()) and (y := chain(x, parameters)) is not None:
        return y.relu() if relu_last else y
    *hidden, (weight, bias) = zip(parameters[::2], parameters[1::2], strict=True)
    for pair in hidden:
        x = _linear(x, *pair).relu_()
    if relu_last:
        return _linear(x, weight, bias).relu_()
    if x.dtype == weight.dtype and not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        return _linear(x, weight, bias)
    # bfloat16 has three digits, too few for values whose differences are the signal.
    with torch.autocast(x.device.type, enabled=False):
        return _linear(x.to(weight.dtype), weight, bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # On a CPU this beats `addmm`, which first copies the bias into every row.
    if weight.ndim == 2:
        return torch.mm(x, weight).add_(bias)
    return torch.bmm(x.expand(len(weight), -1, -1), weight).add_(bias.unsqueeze(1))
