"""Finding values that are absurdly large for their column."""

from dataclasses import dataclass

import numpy as np

_NEVER_ABSURD = 1e3
_TIMES_TYPICAL = 1e3
_ALWAYS_ABSURD = 1e15
_SAMPLE_ROWS = 2000


@dataclass(frozen=True, order=True)
class Outlier:
    size: float
    typical: float  # the size that three quarters of the column's non-zero values stay within
    row: int
    entry: int


def find_outlier(values: np.ndarray, source_rows: np.ndarray) -> Outlier | None:
    """The largest value that dwarfs the rest of its column, if any does."""
    if max(values.max(), -values.min()) <= _NEVER_ABSURD:
        return None
    sizes = np.abs(values.reshape(len(values), -1))
    peaks, found = sizes.max(axis=0), []
    for entry in np.flatnonzero(peaks > _NEVER_ABSURD).tolist():
        column, peak = sizes[:, entry], float(peaks[entry])
        non_zero = column[column > 0]
        typical = float(
            np.quantile(non_zero[:: 1 + len(non_zero) // _SAMPLE_ROWS], 0.75, method="lower")
        )
        if peak > min(_TIMES_TYPICAL * typical, _ALWAYS_ABSURD):
            found.append(Outlier(peak, typical, int(source_rows[column.argmax()]), entry))
    return max(found, default=None)
