"""Counts gathered shard by shard while preparing."""

from collections import Counter
from dataclasses import dataclass, field, fields

import numpy as np

from offbeat.spec import Moments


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
