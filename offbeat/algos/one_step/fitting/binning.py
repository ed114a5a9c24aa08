"""The places where a shallow tree may split a column, as short numbers in the log's units."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from offbeat.algos.one_step.models.inputs import MISSING

BINS = 32


@dataclass(frozen=True)
class Cuts:
    """A bin ends at each of `shown`. For a category those are its commonest codes, from bin 1."""

    values: np.ndarray  # the column, as `(raw - shift) / scale`
    shown: np.ndarray
    is_category: bool = False
    shift: float = 0.0
    scale: float = 1.0

    @classmethod
    def of_category(cls, values: np.ndarray) -> Self:
        codes, counts = np.unique(values, return_counts=True)
        common = codes[np.argsort(-counts, kind="stable")[: BINS - 1]]
        return cls(values, np.append(np.nan, common), True)

    @classmethod
    def of_number(cls, values: np.ndarray, shift: float = 0.0, scale: float = 1.0) -> Self:
        return cls(values, _quantiles(values, shift, scale), False, shift, scale)

    @property
    def edges(self) -> np.ndarray:
        """Scaled just as a policy scales a row, so that the printed tree is the one that acts."""
        return (self.shown.astype(np.float32) - np.float32(self.shift)) / np.float32(self.scale)

    def bins(self) -> np.ndarray:
        if not self.is_category:
            return np.searchsorted(self.edges, self.values).astype(np.uint8)
        found = np.zeros(len(self.values), np.uint8)
        for at, code in enumerate(self.shown):
            found[self.values == code] = at
        return found

    def around(self, places: list[int]) -> Self:
        """With finer bins in the two that meet at each of these edges."""
        if self.is_category:
            return self
        near = self.values[np.isin(self.bins(), [*places, *(at + 1 for at in places)])]
        finer = _quantiles(near, self.shift, self.scale)
        return replace(self, shown=np.union1d(self.shown[places], finer))


def _quantiles(values: np.ndarray, shift: float, scale: float) -> np.ndarray:
    distinct, counts = np.unique(values, return_counts=True)
    spans = np.arange(len(distinct) - 1)[:, None] + np.arange(2)
    if len(distinct) > BINS:
        # Any number within a third of a bin of the quantile will do.
        shares = (np.arange(1, BINS)[:, None] + [-1 / 3, 1 / 3]) / BINS
        spans = np.searchsorted(np.cumsum(counts), shares * len(values))
        spans[:, 0] = spans[:, 0].clip(max=len(distinct) - 2)
        spans[:, 1] = np.maximum(spans[:, 1], spans[:, 0] + 1)
    raw = distinct.astype(float) * scale + shift
    raw -= 2e-7 * (np.abs(raw) + abs(shift))  # what scaling in float32 may have added
    return np.unique([_shortest(float(raw[low]), float(raw[high])) for low, high in spans])


def _shortest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` up to, but without, `high`."""
    if low <= MISSING / 2:
        return MISSING / 2
    for digits in range(-15, 40):
        near = (round(each, digits) for each in ((low + high) / 2, low))
        if fitting := [each for each in near if low <= each < high]:
            return fitting[0] + 0.0  # never -0
    return low
