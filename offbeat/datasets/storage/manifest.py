"""The description of a prepared store."""

from collections import Counter
from dataclasses import dataclass

from offbeat.core.documents import DocumentFormat
from offbeat.core.spaces import ActionSpace, Field, ObservationSpace
from offbeat.core.spec import Moments, Statistics
from offbeat.datasets.options import DataOptions
from offbeat.datasets.roles import Roles
from offbeat.errors import listing

# The underscore makes other Parquet readers pass over it.
MANIFEST_FILE = "_manifest.json"


@dataclass(frozen=True)
class ShardInfo:
    file: str
    bytes: int
    transitions: int
    goes_on: bool  # its last episode has more rows in the next shard


@dataclass(frozen=True)
class Accounting:
    """rows = transitions + final_observations + all that were dropped."""

    rows: int
    transitions: int
    final_observations: int
    dropped: dict[str, int]
    episodes: int
    terminated_episodes: int

    def __add__(self, other: "Accounting") -> "Accounting":
        return Accounting(
            self.rows + other.rows,
            self.transitions + other.transitions,
            self.final_observations + other.final_observations,
            dict(Counter(self.dropped) + Counter(other.dropped)),
            self.episodes + other.episodes,
            self.terminated_episodes + other.terminated_episodes,
        )


@dataclass(frozen=True)
class Histogram:
    edges: tuple[float, ...]
    shares: tuple[float, ...]


@dataclass(frozen=True)
class Profile:
    """What `inspect` shows of a log. Histograms come from a sample when the log is large."""

    returns: Moments
    lengths: Moments
    return_histogram: Histogram
    length_histogram: Histogram
    action_counts: tuple[int, ...]  # one a label of each choice, if the actions are discrete
    action_histograms: tuple[Histogram, ...]  # one a dimension, if they are continuous


@dataclass(frozen=True)
class Manifest:
    fingerprint: str  # of the source files and options: the cache key
    digest: str  # of the prepared rows: the same wherever the log is kept
    sources: tuple[str, ...]
    formats: tuple[str, ...]
    files: int
    options: DataOptions  # as applied, with what the files declared filled in
    columns: Roles
    ignored_columns: tuple[str, ...]
    observations: ObservationSpace
    action_fields: tuple[Field, ...]
    actions: ActionSpace
    action_bounds_declared: bool  # by the file; otherwise they are the logged range
    accounting: Accounting
    statistics: Statistics
    weight_sum: float | None
    profile: Profile
    warnings: tuple[str, ...]
    shards: tuple[ShardInfo, ...]
    mask_fields: tuple[Field, ...] = ()
    late_starts: int = 0  # episodes whose first step is numbered above 1

    @property
    def name(self) -> str:
        return log_name(self.sources)

    @property
    def has_rewards(self) -> bool:
        return "reward" in self.columns


def log_name(sources: tuple[str, ...]) -> str:
    return listing(sources, most=3, width=300)


MANIFEST_FORMAT = DocumentFormat("offbeat prepared store", 1, Manifest)
