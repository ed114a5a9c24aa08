"""Adam over a network's weights as one flat tensor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from offbeat.algos.base import Adam

# A dead unit's moments decay into denormals, which are many times slower to compute with. They
# are zeroed before that. The processor's own switch would change results for the whole process.
FLUSH_PERIOD = 64  # updates, in which a moment falls by less than 1e-3
_TINY = 1e-30


def flatten_parameters(parameters: Sequence[Tensor]) -> Tensor:
    """Make the parameters views of one tensor, so that one kernel updates them all."""
    flat = torch.cat([parameter.detach().reshape(-1) for parameter in parameters])
    point_at(flat, parameters)
    return flat


def point_at(flat: Tensor, parameters: Sequence[Tensor]) -> None:
    for parameter, view in zip(parameters, views_of(flat, parameters), strict=True):
        parameter.data = view


def views_of(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """The last axis cut into the parameters' shapes."""
    pieces = flat.split([parameter.numel() for parameter in parameters], -1)
    return [
        p.view(flat.shape[:-1] + like.shape) for p, like in zip(pieces, parameters, strict=True)
    ]


class FlatAdam:
    """AdamW, by the kernel behind `torch.optim.AdamW(fused=True)`.

    That class is not used: its bookkeeping takes longer than the kernel on networks this small.
    """

    def __init__(self, weights: Tensor, settings: Adam) -> None:
        self.weights, self.settings = weights, settings
        self.mean, self.square = torch.zeros_like(weights), torch.zeros_like(weights)
        self.steps, self._one = weights.new_zeros(()), weights.new_ones(())
        self.lr = weights.new_full((), settings.lr)

    def schedule(self, progress: float) -> None:
        """Set the rate for an update that lies `progress` of the way through the job."""
        if self.settings.schedule == "cosine":
            self.lr.fill_(self.settings.lr * (1 + math.cos(math.pi * progress)) / 2)

    def flush_tiny_moments(self) -> None:
        for moment in (self.mean, self.square):
            moment.copy_(moment.hardshrink(_TINY))

    def step(self, gradient: Tensor) -> None:
        self.steps.add_(self._one)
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
