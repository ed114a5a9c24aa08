"""The range of a log's rewards, and the rare huge ones among them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from offbeat.core.spec import Moments

_EXTREMES, _SAMPLE = 200, 20_000
_FAR_OUT = 2  # times the width of the middle 98%


@dataclass(frozen=True)
class Rewards:
    moments: Moments
    sample: np.ndarray  # of the first episodes, which come in hash order
    extremes: np.ndarray  # the lowest and the highest

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        return cls(Moments.of(values), values[:_SAMPLE].copy(), _ends(values))

    @classmethod
    def joined(cls, parts: Iterable["Rewards"]) -> Self:
        moments, sample, extremes = Moments(), np.zeros(0), np.zeros(0)
        for part in parts:
            moments, sample = moments + part.moments, np.append(sample, part.sample)[:_SAMPLE]
            extremes = _ends(np.append(extremes, part.extremes))
        return cls(moments, sample, extremes)

    @property
    def low(self) -> float:
        return self.moments.low[0]

    @property
    def high(self) -> float:
        return self.moments.high[0]

    @cached_property
    def typical(self) -> float:
        return float(np.median(self.sample))

    def far_out(self, values: np.ndarray) -> np.ndarray:
        """Those of the values that lie far from nearly all rewards, less the typical one."""
        low, high = np.quantile(self.sample, [0.01, 0.99])
        room = _FAR_OUT * (high - low)
        return np.asarray(values[(values < low - room) | (values > high + room)] - self.typical)


def _ends(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return np.delete(ordered, np.s_[_EXTREMES:-_EXTREMES])
