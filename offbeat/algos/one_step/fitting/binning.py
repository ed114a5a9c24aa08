"""The places where a shallow tree may split a column, as short numbers in the log's units."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from offbeat.algos.one_step.fitting.search import BINS
from offbeat.algos.one_step.models.inputs import MISSING


@dataclass(frozen=True)
class Cuts:
    """A bin ends at each edge. Of a category, the edges are its commonest codes."""

    edges: np.ndarray  # as the tree sees them
    shown: np.ndarray
    is_category: bool = False

    @classmethod
    def of_category(cls, values: np.ndarray) -> Self:
        codes, counts = np.unique(values, return_counts=True)
        common = codes[np.argsort(-counts, kind="stable")[: BINS - 1]]
        return cls(common, common.astype(float), True)

    @classmethod
    def of_number(cls, values: np.ndarray, shift: float = 0.0, scale: float = 1.0) -> Self:
        """`values` are `(raw - shift) / scale`."""
        distinct, counts = np.unique(values, return_counts=True)
        below = np.arange(len(distinct) - 1)
        spans = np.stack([below, below + 1], 1)
        if len(distinct) > BINS:
            # Any number within a third of a bin of the quantile will do.
            shares = (np.arange(1, BINS)[:, None] + [-1 / 3, 1 / 3]) / BINS
            spans = np.searchsorted(np.cumsum(counts), shares * len(values))
            spans[:, 0] = spans[:, 0].clip(max=len(distinct) - 2)
            spans[:, 1] = np.maximum(spans[:, 1], spans[:, 0] + 1)
        raw = distinct.astype(float) * scale + shift
        blur = 2e-7 * (np.abs(raw) + abs(shift))  # what scaling in float32 may have moved it by
        shown = np.unique([_shortest(raw[a] - blur[a], raw[b] - blur[b]) for a, b in spans])
        return cls((shown.astype(np.float32) - np.float32(shift)) / np.float32(scale), shown)

    def bins(self, values: np.ndarray) -> np.ndarray:
        if not self.is_category:
            return np.searchsorted(self.edges, values).astype(np.uint8)
        found = np.full(len(values), len(self.edges), np.uint8)
        for at, code in enumerate(self.edges):
            found[values == code] = at
        return found


def _shortest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` up to, but without, `high`."""
    if low <= MISSING / 2:
        return MISSING / 2
    for digits in range(-15, 40):
        near = (round(float(each), digits) for each in ((low + high) / 2, low))
        if fitting := [each for each in near if low <= each < high]:
            return fitting[0] + 0.0
    return low
