"""Limits that bear on a choice, for both a policy and its exports."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.algos.nets.distributions import Categorical
from offbeat.core.spaces import Discrete, Mixed
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError
from offbeat.policy.limiting import ROUNDING, Limiter


class LimitedLabels(nn.Module):
    """For one choice among numbers. A best label that is out of reach passes its score to the
    nearest one that is not, since the log may never have compared those, unless `by_score`.
    """

    labels: Tensor
    within: Tensor

    def __init__(self, space: Discrete, limiter: Limiter, by_score: bool) -> None:
        super().__init__()
        self.register_buffer("labels", torch.tensor(space.labels, dtype=torch.float32))
        self.register_buffer("within", torch.tensor(limiter.within(space)))
        self.reach = float(limiter.change[0] + ROUNDING * self.labels.abs().max().item())
        self.by_score = by_score

    def forward(self, choice: Any, mask: Tensor | None, previous: Tensor | None) -> tuple[Any, Any]:
        """The limited distribution, and the labels that it allows."""
        if not isinstance(choice, Categorical):
            raise InputError("Limits on a choice need an algorithm that acts by a Categorical.")
        logits = choice.logits
        allowed = (self.within if mask is None else self.within & mask).expand_as(logits)
        if previous is not None:
            distance = torch.where(previous.isnan(), 0.0, (self.labels - previous).abs())
            distance = torch.where(allowed, distance, torch.inf)
            allowed = distance <= distance.amin(1, keepdim=True).clamp(min=self.reach)
        limited = logits.masked_fill(~allowed, -torch.inf)
        if not self.by_score:
            away = (self.labels - self.labels[choice.mode()].unsqueeze(1)).abs()
            nearest = torch.where(allowed, away, torch.inf).argmin(1, keepdim=True)
            is_nearest = torch.arange(len(self.labels)) == nearest
            limited = torch.where(is_nearest, logits.amax(1, keepdim=True), limited)
        return Categorical(limited), allowed


class LimitedChoices(nn.Module):
    """For a mixed action: forbids a label whose logged amounts all break a limit, or else the
    amount would be clipped to one that never went with it. If all do, the nearest are left.
    """

    ranges: Tensor
    limits: Tensor
    change: Tensor

    def __init__(self, space: Mixed, limiter: Limiter) -> None:
        super().__init__()
        self.sizes = [len(choice.labels) for choice in space.choices]
        ranges = [ends for c in space.choices for ends in zip(c.low, c.high, strict=True)]
        buffers = {
            "ranges": ranges,
            "limits": (limiter.low, limiter.high),
            "change": limiter.change,
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(np.array(values, np.float32)))

    def forward(self, choice: Any, mask: Tensor | None, previous: Tensor | None) -> tuple[Any, Any]:
        ends = self.limits.unsqueeze(0)
        if previous is not None:
            reach = torch.stack([previous - self.change, previous + self.change], 1)
            reach = torch.where(reach.isnan(), ends, reach)
            ends = reach.maximum(self.limits[0]).minimum(self.limits[1])
        low, high = ends.unsqueeze(1).unbind(2)
        gaps = (low - self.ranges[:, 1]).maximum(self.ranges[:, 0] - high).clamp(min=0).sum(-1)
        allowed = [each <= each.amin(1, keepdim=True) for each in gaps.split(self.sizes, 1)]
        logits = torch.where(torch.cat(allowed, 1), choice.logits, -torch.inf)
        return replace(choice, logits=logits), mask


def limits_on_choices(spec: DataSpec, limiter: Limiter, by_score: bool) -> nn.Module | None:
    if spec.limits and isinstance(spec.actions, Discrete):
        return LimitedLabels(spec.actions, limiter, by_score)
    if spec.limits and isinstance(spec.actions, Mixed):
        return LimitedChoices(spec.actions, limiter)
    return None
