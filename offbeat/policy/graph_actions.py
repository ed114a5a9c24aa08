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
from offbeat.policy.naming import paths_of
from offbeat.policy.policy import Policy


class Actions(nn.Module):
    """An output holds labels if all of its own are integers, and otherwise their positions."""

    labels: Tensor
    first_labels: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.space = space = policy.spec.actions
        self.fields = policy.spec.action_fields if policy.spec.names_actions else ()
        self.names = [".".join(("action", *path)) for path in paths_of(self.fields)] or ["action"]
        self.choices = dict[int, tuple[Label, ...]]()
        if isinstance(space, Mixed):
            self.choices = {choice.entry: choice.labels for choice in space.choices}
        elif not isinstance(space, CandidateSet):
            self.choices = {entry: each.labels for entry, each in enumerate(choices_of(space))}
        offsets = zip(self.fields, field_offsets(self.fields), strict=True)
        self.spans = [range(at, at + field.size) for field, at in offsets]
        self.spans = self.spans or [range(len(choices_of(space)) or space.size)]
        self.labelled = {e for span in self.spans if self._holds_integers(span) for e in span}
        self.positional = [
            name
            for name, span in zip(self.names, self.spans, strict=True)
            if self.choices.keys() & set(span) - self.labelled
        ]
        self.amounts = _Amounts(policy) if isinstance(space, Continuous) else None
        given = [own if e in self.labelled else range(len(own)) for e, own in self.choices.items()]
        sizes = torch.tensor(list(map(len, given)), dtype=torch.int64)
        self.register_buffer("labels", torch.tensor([each for own in given for each in own]))
        self.register_buffer("first_labels", sizes.cumsum(0) - sizes)

    def forward(self, chosen: Tensor, previous: Tensor | None) -> tuple[list[Tensor], Tensor]:
        """The outputs, and any amounts in a row."""
        rows, entries, codes, numbers = chosen.shape[0], list(self.choices), chosen, chosen
        if self.amounts is not None:
            numbers = self.amounts(chosen, previous)
            codes = numbers[:, entries].round().long() if entries else chosen
        if self.labelled:
            codes = self.labels[codes + self.first_labels]
        if not self.fields:
            is_continuous = isinstance(self.space, Continuous)
            shape = getattr(self.space, "shape", ())
            return [numbers.reshape(rows, *shape) if is_continuous else codes], numbers
        outputs = []
        for field, span in zip(self.fields, self.spans, strict=True):
            values, first = numbers, span.start
            if self.choices.keys() >= set(span):
                values, first = codes.reshape(rows, -1), entries.index(span.start)
            outputs.append(values[:, first : first + len(span)].reshape(rows, *field.shape))
        return outputs, numbers

    def meant_by(self, outputs: list[np.ndarray]) -> np.ndarray:
        """The outputs as `policy.unnamed` gives its actions."""
        if not self.choices and not self.fields:
            return outputs[0]
        cells = np.hstack([each.reshape(len(each), -1).astype(object) for each in outputs])
        for entry, labels in self.choices.items():
            if entry not in self.labelled:
                codes = cells[:, entry].astype(float).round().astype(int)
                cells[:, entry] = np.array(labels, object)[codes]
        if isinstance(self.space, Continuous):
            return cells.reshape(-1, *self.space.shape)
        return cells[:, 0] if isinstance(self.space, Discrete) else cells

    def _holds_integers(self, span: range) -> bool:
        labels = [label for entry in span for label in self.choices.get(entry, [None])]
        return all(type(label) is int for label in labels)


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
