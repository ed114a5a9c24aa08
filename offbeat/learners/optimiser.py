"""Adam over a network's weights as one flat tensor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offbeat.algos.base import Adam
from offbeat.learners.backend import Backend

# A dead unit's moments decay into denormals, which are many times slower to compute with. They
# are zeroed before that. The processor's own switch would change results for the whole process.
FLUSH_PERIOD = 64  # updates, in which a moment falls by less than 1e-3
_TINY = 1e-30


def flatten_parameters(parameters: Sequence[Tensor]) -> Tensor:
    """Make the parameters views of one tensor, so that one kernel updates them all."""
    flat = torch.cat([each.detach().reshape(-1) for each in parameters] or [torch.zeros(0)])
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
    """AdamW, by torch's fused kernel."""

    def __init__(self, weights: Tensor, settings: Adam, backend: Backend | None = None) -> None:
        self.weights, self.settings, self._adam = weights, settings, (backend or Backend()).adam
        self.mean, self.square = torch.zeros_like(weights), torch.zeros_like(weights)
        self.steps, self.lr = weights.new_zeros(()), weights.new_full((), settings.lr)

    def schedule(self, progress: float, updates: float = math.inf) -> None:
        """Set the rate for an update `progress` of the way through its phase, after `updates`."""
        settings, rate = self.settings, self.settings.lr
        if settings.schedule == "cosine":
            rate = rate * (1 + math.cos(math.pi * progress)) / 2
        if updates < settings.warmup:
            rate *= (updates + 1) / settings.warmup
        if settings.schedule == "cosine" or settings.warmup:
            self.lr.fill_(rate)

    def flush_tiny_moments(self) -> None:
        for moment in (self.mean, self.square):
            moment.copy_(moment.hardshrink(_TINY))

    def step(self, gradient: Tensor) -> None:
        tensors: Any = [self.weights], [gradient], [self.mean], [self.square], [], [self.steps]
        own = {"lr": self.lr, "weight_decay": self.settings.weight_decay, "eps": self.settings.eps}
        self._adam(*tensors, **own, beta1=0.9, beta2=0.999, amsgrad=False, maximize=False)
