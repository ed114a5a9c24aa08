"""What a learner hands out, as plain arrays and numbers: its state, and its reports."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from offbeat.errors import InputError
from offbeat.learners.feeding.feeds import Position


@dataclass(frozen=True)
class Counters:
    updates: int = 0
    learner_updates: int = 0  # summed over the learners
    rows: int = 0
    positions: tuple[Position, ...] = ()  # one a learner

    def position_of(self, rank: int, size: int) -> Position:
        """With another number of learners, a new pass begins."""
        if len(self.positions) == size:
            return replace(self.positions[rank])
        return Position(max((each.passes for each in self.positions), default=0))


@dataclass(frozen=True)
class LearnerState:
    tensors: dict[str, np.ndarray]  # under networks/, optimisers/ and running/
    counters: Counters = Counters()

    def weights_sha256(self) -> str:
        """A hash of every network's weights, targets included."""
        digest = hashlib.sha256()
        for name, values in sorted(self.tensors.items()):
            if name.startswith("networks/"):
                digest.update(name.encode() + values.tobytes())
        return digest.hexdigest()

    def copy_into(self, live: dict[str, torch.Tensor]) -> None:
        for name in sorted(live.keys() | self.tensors.keys()):
            was, now = (
                tuple(s[name].shape) if name in s else "absent" for s in (self.tensors, live)
            )
            if was != now:
                raise InputError(f"The networks differ: {name} was {was}, and is now {now}.")
        for name, tensor in live.items():
            tensor.copy_(torch.tensor(self.tensors[name]))


class Stretch(NamedTuple):
    """One call's work."""

    asked: int
    updates: int
    rows: int
    passes: int
    waited: float
    started: float


class Report(dict[str, float]):
    """Counts are ints, and the rest are floats.

    `samples` says how many values a metric is the mean of, since a phase may skip updates. For a
    running statistic it is 0: the value is its latest.
    """

    def __init__(self, values: Mapping[str, float], samples: Mapping[str, int]) -> None:
        super().__init__(values)
        self.samples = dict(samples)

    def __reduce__(self) -> tuple[type, tuple[dict[str, float], dict[str, int]]]:
        return Report, (dict(self), self.samples)


def of_group(reports: Sequence[Report]) -> Report:
    """Counts are the group's already. The slowest reader holds everyone up."""
    values = {
        name: value if isinstance(value, int) else fmean(report[name] for report in reports)
        for name, value in reports[0].items()
    }
    values["data_wait_share"] = max(report["data_wait_share"] for report in reports)
    return Report(values, reports[0].samples)
