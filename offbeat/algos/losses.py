"""Small stateless pieces that algorithms share."""

import torch
from torch import Tensor

from offbeat.algos.base import Batch


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """Squared error, weighted `expectile` where it is positive and `1 - expectile` elsewhere."""
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()


def advantage_weights(scaled_advantage: Tensor, cap: float) -> Tensor:
    """`min(exp(x), cap)`, without overflow, and without weights so small that they are denormal."""
    return scaled_advantage.clamp(-30, 80).exp().clamp(max=cap)


def td_loss(q: Tensor, batch: Batch, next_value: Tensor) -> Tensor:
    """Each row's squared Bellman error, averaged over the stacked critics."""
    return (q - (batch["reward"] + batch["discount"] * next_value)).square().mean(0)


def smoothed(action: Tensor, noise: Tensor, std: float, clip: float) -> Tensor:
    """TD3's target action: moved by clipped noise, and kept within bounds."""
    return (action + (std * noise).clamp(-clip, clip)).clamp(-1, 1)


def relative_to_batch(q: Tensor) -> Tensor:
    """Q over the batch's mean |Q|. With several learners, each takes it over its own rows."""
    return q / q.detach().abs().mean().clamp(min=1e-6)
