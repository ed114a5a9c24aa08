"""How a smooth model's outputs stand for a reward, and the likelihood that fits them.

Outputs are (copies, rows, places, outputs). A reward is a standard score, or else 0 or 1.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

FORBIDDEN = -1e4  # a logit whose chance is 0, but which leaves gradients finite


def taken(values: Tensor, action: Tensor) -> Tensor:
    """From (..., rows, places) to each row's value at its action."""
    return values.gather(-1, action.expand(values.shape[:-1]).unsqueeze(-1)).squeeze(-1)


class Link:
    """The output is the value itself, and is fitted by least squares."""

    name = "plain"
    outputs = 1

    def start(self, target: Tensor) -> Tensor:
        """The constants that let a model of all zeros give the mean."""
        return torch.zeros(1)

    def value(self, out: Tensor, mask: Tensor, start: Tensor) -> Tensor:
        return out[..., 0]

    def loss(self, out: Tensor, mask: Tensor, start: Tensor, action: Tensor, y: Tensor) -> Tensor:
        return (taken(out[..., 0], action) - y).square() / 2


class Chance(Link):
    """A reward of two values, such as a click."""

    name = "chance"

    def start(self, target: Tensor) -> Tensor:
        return target.mean().logit(1e-6).view(1)

    def value(self, out: Tensor, mask: Tensor, start: Tensor) -> Tensor:
        return (out[..., 0] + start).sigmoid()

    def loss(self, out: Tensor, mask: Tensor, start: Tensor, action: Tensor, y: Tensor) -> Tensor:
        return _surprise(taken(out[..., 0], action) + start, y)


class Contest(Link):
    """One action is right, as in routing or labelling. A success then rules out all the others."""

    name = "contest"

    def value(self, out: Tensor, mask: Tensor, start: Tensor) -> Tensor:
        return out[..., 0].softmax(-1)  # the right one may be forbidden

    def loss(self, out: Tensor, mask: Tensor, start: Tensor, action: Tensor, y: Tensor) -> Tensor:
        is_taken = torch.arange(mask.shape[1]) == action.unsqueeze(1)
        others = out[..., 0].masked_fill(is_taken, FORBIDDEN).logsumexp(-1)
        return _surprise(taken(out[..., 0], action) - others, y)


class Hurdle(Link):
    """A reward that is often 0, such as revenue: the chance of any, times its amount.

    It is scaled but not shifted, so that 0 stays 0.
    """

    name = "hurdle"
    outputs = 2

    def start(self, target: Tensor) -> Tensor:
        amounts = target[target != 0]
        odds = (target != 0).float().mean().logit(1e-6)
        return torch.stack([odds, amounts.mean(), amounts.std(correction=0).clamp(min=1e-6)])

    def value(self, out: Tensor, mask: Tensor, start: Tensor) -> Tensor:
        return (out[..., 0] + start[0]).sigmoid() * (start[1] + start[2] * out[..., 1])

    def loss(self, out: Tensor, mask: Tensor, start: Tensor, action: Tensor, y: Tensor) -> Tensor:
        happened, miss = (y != 0).float(), taken(out[..., 1], action) - (y - start[1]) / start[2]
        return _surprise(taken(out[..., 0], action) + start[0], happened) + happened * miss**2 / 2


class Choice(Link):
    """No reward at all: the outputs are the logits of the action that was taken."""

    name = "choice"

    def loss(self, out: Tensor, mask: Tensor, start: Tensor, action: Tensor, y: Tensor) -> Tensor:
        return -taken(out[..., 0].masked_fill(~mask, FORBIDDEN).log_softmax(-1), action)


LINKS = {kind.name: kind() for kind in (Link, Chance, Contest, Hurdle, Choice)}


def _surprise(logit: Tensor, happened: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logit, happened.expand_as(logit), reduction="none")
