"""Critics that classify the return (HL-Gauss: Farebrother et al. 2024), for continuous actions.

Squared error spends a network on the few rows where values jump. A cross-entropy is bounded there,
and so leaves it the small differences that tell one action from another elsewhere.
"""

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.nets.layers import MLP
from offbeat.algos.nets.networks import Architecture, make_encoder
from offbeat.algos.nets.observation import Observation
from offbeat.algos.sampling import WholeLog
from offbeat.core.spec import DataSpec

_BLUR = 0.75  # of a target, in bins
PADDING = 2  # bins at each end, since an edge pulls a mean inward


class HistogramCritics(nn.Module):
    """Two Q(s, a), each the mean of a softmax over bins of equal width."""

    edges: Tensor
    is_fitted: Tensor

    def __init__(self, spec: DataSpec, algorithm: Architecture, bins: int) -> None:
        super().__init__()
        self.features = make_encoder(spec, algorithm)
        self.body = MLP(self.features.size + spec.actions.size, algorithm.hidden, bins, 2)
        self.register_buffer("edges", torch.linspace(-10, 10, bins + 1))
        self.register_buffer("is_fitted", torch.zeros(()))

    def forward(self, obs: Observation, action: Tensor) -> Tensor:
        return self.mean_of(self.logits(obs, action))

    def logits(self, obs: Observation, action: Tensor) -> Tensor:
        """(copies, rows, bins). Actions may have a leading axis."""
        axes = action.shape[:-1]
        pairs = torch.cat([self.features(obs).expand(*axes, -1), action], -1)
        return self.body(pairs.flatten(0, -2)).unflatten(1, axes)

    def mean_of(self, logits: Tensor) -> Tensor:
        return (logits.softmax(-1) * (self.edges[1:] + self.edges[:-1]) / 2).sum(-1)

    def cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        """With a narrow normal around each row's target, averaged over the copies."""
        edges, width = self.edges, self.edges[1] - self.edges[0]
        inside = target.maximum(edges[0]).minimum(edges[-1]).unsqueeze(-1)
        below = torch.erf((edges - inside) / (_BLUR * width * 2**0.5))
        shares = (below[..., 1:] - below[..., :-1]) / (below[..., -1:] - below[..., :1])
        return -(shares * logits.log_softmax(-1)).sum(-1).mean(0)

    def cover(self, low: float, high: float) -> None:
        inner = len(self.edges) - 1 - 2 * PADDING
        width = (high - low or 1) / inner
        self.edges.copy_(low + width * (torch.arange(len(self.edges)) - PADDING))
        self.is_fitted.fill_(1)


def possible_values(log: WholeLog) -> tuple[float, float]:
    """No return lies beyond that of some one row, repeated until it terminates or for ever.

    A range from the logged returns would be narrower, but would cap a better policy's.
    """
    low, high = np.inf, -np.inf
    for block in log.blocks():
        endless = block["reward"] / np.maximum(1 - block["discount"], 1e-3)
        low, high = min(low, endless.min()), max(high, endless.max())
    return float(low), float(high)
