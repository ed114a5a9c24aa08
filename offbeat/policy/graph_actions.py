"""The last part of an exported policy: from what the networks chose to raw actions."""

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.core.spaces import (
    CandidateSet,
    Continuous,
    Discrete,
    Label,
    Mixed,
    choices_of,
    field_offsets,
)
from offbeat.policy.limiting import ROUNDING
from offbeat.policy.naming import labels_at, paths_of
from offbeat.policy.policy import Policy


class Actions(nn.Module):
    """A choice is its label if all labels are integers, and otherwise its position among them."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.spec = spec = policy.spec
        self.fields = spec.action_fields if spec.names_actions else ()
        self.names = [".".join(("action", *path)) for path in paths_of(self.fields)] or ["action"]
        space, self.choices = spec.actions, dict[int, tuple[Label, ...]]()
        if isinstance(space, Mixed):
            self.choices = {choice.entry: choice.labels for choice in space.choices}
        elif not isinstance(space, CandidateSet):
            self.choices = {entry: each.labels for entry, each in enumerate(choices_of(space))}
        labels = [label for each in self.choices.values() for label in each]
        self.gives_positions = any(type(label) is not int for label in labels)
        if isinstance(space, CandidateSet):
            self.gives_positions = bool(space.column) or not space.has_whole_ids
        self.amounts = _Amounts(policy) if isinstance(space, Continuous) else None
        self.steps = _Steps(policy) if spec.limits and isinstance(space, Discrete) else None
        self.labels: Tensor
        self.first_labels: Tensor
        if self.choices and not self.gives_positions:
            sizes = torch.tensor([len(each) for each in self.choices.values()])
            self.register_buffer("labels", torch.tensor(labels))
            self.register_buffer("first_labels", sizes.cumsum(0) - sizes)

    def forward(
        self, chosen: Tensor, previous: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """The outputs, and the previous action for the next step."""
        space, rows = self.spec.actions, chosen.shape[0]
        codes, numbers = chosen, None
        if self.amounts is not None:
            numbers = self.amounts(chosen, previous)
            codes = numbers[:, list(self.choices)].round().long() if self.choices else chosen
        elif self.steps is not None:
            numbers = self.steps.labels[chosen].unsqueeze(1)
        if self.choices and not self.gives_positions:
            codes = self.labels[codes + self.first_labels]
        later = None if previous is None or numbers is None else numbers.clone()
        if not self.fields:
            if isinstance(space, Continuous) and numbers is not None:
                return [numbers.reshape(rows, *space.shape)], later
            return [codes], later
        outputs, entries = [], list(self.choices)
        for field, at in zip(self.fields, field_offsets(self.fields), strict=True):
            own = [entry in entries for entry in range(at, at + field.size)]
            if all(own):
                values = codes.reshape(rows, -1)[:, entries.index(at) :][:, : field.size]
            else:
                assert numbers is not None
                values = numbers[:, at : at + field.size]
            outputs.append(values.reshape(rows, *field.shape))
        return outputs, later

    def meant_by(self, outputs: list[np.ndarray]) -> np.ndarray:
        """The outputs as `policy.unnamed` gives its actions."""
        space = self.spec.actions
        if not self.choices and not self.fields:
            return outputs[0]
        flat = np.hstack([each.reshape(len(each), -1) for each in outputs])
        if not isinstance(space, Continuous):
            flat = labels_at(space, flat) if self.gives_positions else flat
            return flat[:, 0] if isinstance(space, Discrete) else flat
        if not self.choices:
            return flat.reshape(-1, *space.shape)
        cells, fields = flat.astype(object), self.fields
        whole = {
            entry
            for field, at in zip(fields, field_offsets(fields), strict=True)
            for entry in range(at, at + field.size)
            if self.choices.keys() >= set(range(at, at + field.size))
        }
        for entry, labels in self.choices.items():
            if self.gives_positions or entry not in whole:
                cells[:, entry] = np.array(labels, object)[flat[:, entry].round().astype(int)]
        return cells


class _Amounts(nn.Module):
    """`Limiter.bounds`, in torch."""

    shift: Tensor
    scale: Tensor
    logged: Tensor
    limits: Tensor
    change: Tensor
    ranges: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        space, scaler, limiter = policy.spec.actions, policy.scalers.action, policy.limiter
        assert isinstance(space, Continuous)
        self.choices = space.choices if isinstance(space, Mixed) else ()
        buffers = {
            "shift": scaler.shift if scaler else (0.0,),
            "scale": scaler.scale if scaler else (1.0,),
            "logged": (space.low, space.high),
            "limits": (limiter.low, limiter.high),
            "change": limiter.change,
            "ranges": [ends for c in self.choices for ends in zip(c.low, c.high, strict=True)],
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(np.array(values, np.float32)))

    def forward(self, chosen: Tensor, previous: Tensor | None) -> Tensor:
        raw = chosen * self.scale + self.shift
        (low, high), first = self.logged.unbind(), 0
        for choice in self.choices:
            codes = raw[:, choice.entry].round().clamp(0, len(choice.labels) - 1).long()
            own, first = self.ranges.index_select(0, first + codes), first + len(choice.labels)
            low, high = low.maximum(own[:, 0]), high.minimum(own[:, 1])
        raw = raw.minimum(high).maximum(low)
        if previous is not None:
            is_limited = self.change.isfinite() & ~previous.isnan()
            change, centre = (
                torch.where(is_limited, each, 0.0) for each in (self.change, previous)
            )
            reach = (change - ROUNDING * (centre.abs() + change)).clamp(min=0)
            raw = torch.where(is_limited, raw.maximum(centre - reach).minimum(centre + reach), raw)
        return raw.maximum(self.limits[0]).minimum(self.limits[1])


class _Steps(nn.Module):
    """`Limiter.allowed`, in torch."""

    labels: Tensor
    within: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        assert isinstance(policy.spec.actions, Discrete)
        self.register_buffer(
            "labels", torch.tensor(policy.spec.actions.labels, dtype=torch.float32)
        )
        self.register_buffer("within", torch.tensor(policy.limiter.allowed(None, None, 1)))
        self.reach = float(policy.limiter.change[0] + ROUNDING * self.labels.abs().max().item())

    def forward(self, mask: Tensor | None, previous: Tensor | None) -> Tensor:
        allowed = self.within if mask is None else self.within & mask
        if previous is None:
            return allowed
        distance = torch.where(previous.isnan(), 0.0, (self.labels - previous).abs())
        distance = torch.where(allowed, distance, torch.inf)
        return distance <= distance.amin(1, keepdim=True).clamp(min=self.reach)
