"""The description of a dataset that networks and scalers are built from."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from offbeat.core.preprocessing import Fences
from offbeat.core.spaces import (
    ActionSpace,
    Continuous,
    Field,
    Mixed,
    MultiDiscrete,
    ObservationSpace,
    choices_of,
)


@dataclass(frozen=True)
class Moments:
    """Per-column statistics that can be gathered in pieces and added."""

    count: int = 0
    mean: tuple[float, ...] = ()
    variance: tuple[float, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        if not len(values):
            return cls()
        rows = values.reshape(len(values), -1)
        mean, variance = rows.mean(0, np.float64), rows.var(0, np.float64)
        return cls(len(rows), *map(floats, (mean, variance, rows.min(0), rows.max(0))))

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.variance)

    def __add__(self, other: "Moments") -> "Moments":
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        share, gap = other.count / count, np.subtract(other.mean, self.mean)
        within = (1 - share) * np.array(self.variance) + share * np.array(other.variance)
        return Moments(
            count,
            floats(np.array(self.mean) + share * gap),
            floats(within + share * (1 - share) * gap**2),
            floats(np.minimum(self.low, other.low)),
            floats(np.maximum(self.high, other.high)),
        )


@dataclass(frozen=True)
class Statistics:
    """Moments over a set of transitions."""

    obs: Moments = Moments()
    action: Moments = Moments()
    reward: Moments = Moments()
    fences: Fences = ()  # around the observations, whose moments are of values clipped to them

    @property
    def transitions(self) -> int:
        return self.obs.count

    def __add__(self, other: "Statistics") -> "Statistics":
        obs, fences = self.obs + other.obs, []
        for position in sorted({fence[0] for fence in self.fences + other.fences}):
            ranges = [f[1:] for f in self.fences + other.fences if f[0] == position]
            if obs.count:
                ranges.append((obs.low[position], obs.high[position]))
            fences.append((position, min(map(min, ranges)), max(map(max, ranges))))
        return Statistics(
            obs, self.action + other.action, self.reward + other.reward, tuple(fences)
        )


@dataclass(frozen=True)
class Limit:
    """On one entry of the action, in the log's units."""

    entry: int
    low: float | None = None
    high: float | None = None
    change: float | None = None  # from one step to the next


@dataclass(frozen=True)
class DataSpec:
    """A dataset's spaces, and the statistics of its training rows."""

    observations: ObservationSpace
    actions: ActionSpace
    statistics: Statistics = Statistics()
    has_rewards: bool = True
    has_masks: bool = False
    mask_fields: tuple[Field, ...] = ()  # where the log had them
    action_fields: tuple[Field, ...] = ()  # if the policy answers by name, or has limits
    limits: tuple[Limit, ...] = ()
    chunk: int = 1  # the actions that are chosen at once, and then played without looking

    @property
    def for_networks(self) -> Self:
        """The spec as algorithms see it. To them a chunk is one wide action."""
        if self.chunk == 1:
            return self
        choices = choices_of(self.actions) * self.chunk
        wide = (
            MultiDiscrete(choices) if choices else Continuous.unit(self.actions.size * self.chunk)
        )
        return replace(self, actions=wide, action_fields=(), limits=(), chunk=1)

    @property
    def has_rich_actions(self) -> bool:
        """Whether they are named, limited, mixed or candidates, which older formats cannot say."""
        return bool(
            self.action_fields or self.limits or self.actions.kind in ("mixed", "candidates")
        )

    @property
    def names_actions(self) -> bool:
        """Whether an action is a mapping, and not an array."""
        is_nested = any(field.keys for field in self.action_fields)
        return is_nested or (isinstance(self.actions, Mixed) and bool(self.action_fields))


def floats(values: np.ndarray) -> tuple[float, ...]:
    """An array as a flat tuple, which compares, hashes and saves as JSON."""
    return tuple(np.asarray(values, np.float64).ravel().tolist())
