"""Small stateless pieces that algorithms share."""

import math

import torch
from torch import Tensor


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """Squared error, weighted `expectile` where it is positive and `1 - expectile` elsewhere."""
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()


def advantage_weights(scaled_advantage: Tensor, cap: float) -> Tensor:
    """`min(exp(x), cap)`, capped before the exponential so that it cannot overflow."""
    return scaled_advantage.clamp(max=math.log(cap)).exp()
