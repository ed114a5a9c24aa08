"""An action as a row of parts, each a choice or an amount in the log's units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from offbeat.core.scalers import Affine, unit_actions
from offbeat.core.spaces import ActionSpace, Continuous, Field, Label, Mixed, choices_of
from offbeat.evaluation.explaining.features import entries_of

UNKNOWN = "(an action that the log lacks)"


@dataclass(frozen=True)
class Part:
    """A choice's value is its label's position, or -1 for a label that the log lacks."""

    name: str
    labels: tuple[Label, ...] | None = None
    noise: float = 0.0  # what float32 does to an amount

    def label(self, value: float) -> Label:
        if self.labels is None:
            return value
        return self.labels[int(value)] if value >= 0 else UNKNOWN

    def differs(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """For choices 0 or 1, and for amounts the distance."""
        distance = np.abs(one - other)
        return distance * (distance > self.noise) if self.labels is None else distance.clip(max=1)


@dataclass(frozen=True)
class Action:
    parts: tuple[Part, ...]
    scaling: Affine | None = None  # of what a policy chooses

    @classmethod
    def of(cls, space: ActionSpace, fields: Sequence[Field]) -> Self:
        count = len(choices_of(space)) or space.size
        names = [field.name + entry for field in fields for entry in entries_of(field)]
        if len(names) != count:
            names = [f"action[{at + 1}]" for at in range(count)] if count > 1 else ["action"]
        if not isinstance(space, Continuous):
            return cls(tuple(map(Part, names, (each.labels for each in choices_of(space)))))
        scaling = unit_actions(Continuous.unit(count) if space.logged_normalized else space)
        labels = {c.entry: c.labels for c in space.choices} if isinstance(space, Mixed) else {}
        noise = (4e-7 * (np.abs(scaling.shift) + scaling.scale)).tolist()
        return cls(tuple(map(Part, names, map(labels.get, range(count)), noise)), scaling)

    @property
    def choices(self) -> list[int]:
        return [at for at, part in enumerate(self.parts) if part.labels is not None]

    @property
    def amounts(self) -> list[int]:
        return [at for at, part in enumerate(self.parts) if part.labels is None]

    def as_logged(self, chosen: np.ndarray) -> np.ndarray:
        values = self.scaling.invert(chosen) if self.scaling else chosen.astype(float)
        values[:, self.choices] = values[:, self.choices].round().clip(-1)
        return values

    def distances(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """(rows, parts)"""
        each = [part.differs(one[..., at], other[..., at]) for at, part in enumerate(self.parts)]
        return np.stack(each, axis=-1)

    def agree(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """In all of their choices."""
        return np.asarray((one[..., self.choices] == other[..., self.choices]).all(axis=-1))
