"""Counts and magnitudes, gathered shard by shard while preparing."""

from collections import Counter
from dataclasses import dataclass, field, fields

import numpy as np

from offbeat.core.spec import Moments


@dataclass(frozen=True)
class Sightings:
    """How often something was seen, and the first row of the log where it was."""

    count: int = 0
    first_row: int = 0

    @classmethod
    def of(cls, rows: np.ndarray) -> "Sightings":
        return cls(len(rows), int(rows.min())) if len(rows) else cls()

    def __add__(self, other: "Sightings") -> "Sightings":
        firsts = [seen.first_row for seen in (self, other) if seen.count]
        return Sightings(self.count + other.count, min(firsts, default=0))


@dataclass
class Tally:
    """Every field adds up over shards."""

    rows: int = 0
    transitions: int = 0
    final_observations: int = 0
    bad_rows: int = 0
    rows_beside_bad: int = 0  # sound rows of an episode that has a bad one
    terminated_episodes: int = 0
    returns: Moments = field(default_factory=Moments)
    lengths: Counter[int] = field(default_factory=Counter)
    unexplained_lengths: Counter[int] = field(default_factory=Counter)  # no truncation flag
    action_counts: Counter[tuple[int, int]] = field(default_factory=Counter)  # by choice and code
    no_action: Sightings = field(default_factory=Sightings)
    no_next_obs: Sightings = field(default_factory=Sightings)
    reused_ids: Sightings = field(default_factory=Sightings)
    duplicate_steps: Sightings = field(default_factory=Sightings)
    crowded_steps: int = 0  # rows whose step too many others share for a stray duplicate
    missing_steps: Sightings = field(default_factory=Sightings)
    late_starts: Sightings = field(default_factory=Sightings)  # a first step numbered above 1
    next_obs_differs: Sightings = field(default_factory=Sightings)
    unusable_propensities: Sightings = field(default_factory=Sightings)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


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
