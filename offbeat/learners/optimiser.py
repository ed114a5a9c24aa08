"""Adam over a network's weights as one flat tensor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from offbeat.algos.base import Adam


def flatten_parameters(parameters: Sequence[Tensor]) -> Tensor:
    """Make the parameters views of one tensor, so that one kernel updates them all."""
    flat = torch.cat([parameter.detach().reshape(-1) for parameter in parameters])
    for parameter, piece in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.data = piece.view_as(parameter)
    return flat


class FlatAdam:
    """AdamW, by the kernel behind `torch.optim.AdamW(fused=True)`.

    That class is not used: its bookkeeping takes longer than the kernel on networks this small.
    """

    def __init__(self, weights: Tensor, settings: Adam) -> None:
        self.weights, self.settings = weights, settings
        self.mean, self.square = torch.zeros_like(weights), torch.zeros_like(weights)
        self.steps = weights.new_zeros(())
        self.lr = weights.new_full((), settings.lr)

    def schedule(self, progress: float) -> None:
        """Set the rate for an update that lies `progress` of the way through the job."""
        if self.settings.schedule == "cosine":
            self.lr.fill_(self.settings.lr * (1 + math.cos(math.pi * progress)) / 2)

    def step(self, gradient: Tensor) -> None:
        self.steps += 1
        torch._fused_adamw_(
            [self.weights],
            [gradient],
            [self.mean],
            [self.square],
            [],
            [self.steps],
            lr=self.lr,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self.settings.weight_decay,
            eps=self.settings.eps,
            amsgrad=False,
            maximize=False,
        )
