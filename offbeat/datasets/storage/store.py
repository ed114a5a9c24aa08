"""A prepared store: its manifest and its shards. docs/store.md gives the format."""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offbeat.core.documents import DocumentFormat
from offbeat.core.preprocessing import Fences, fenced
from offbeat.core.provenance import FileRows
from offbeat.core.spaces import OBSERVATION_PARTS, ActionSpace, Field, ObservationSpace, parts_of
from offbeat.core.spec import Moments, Statistics
from offbeat.datasets.columns import ragged
from offbeat.datasets.columns.keeping import KEPT, Kind
from offbeat.datasets.columns.rows import to_numpy
from offbeat.datasets.options import DataOptions
from offbeat.datasets.roles import Roles
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.retrying import patiently
from offbeat.errors import InputError, WorkerLost, listing
from offbeat.prelearners.episodes import Episodes

# The underscore makes other Parquet readers pass over it.
MANIFEST_FILE = "_manifest.json"
SHARD_MARK = b"offbeat.shard"  # a key in each shard's Parquet metadata
_TRAINING_COLUMNS = (
    *parts_of("obs"),
    *parts_of("next_obs"),
    *("action", "reward", "terminated", "weight", "log_propensity"),
)


@dataclass(frozen=True)
class ShardInfo:
    file: str
    bytes: int
    transitions: int
    goes_on: bool  # its last episode has more rows in the next shard

    @property
    def batch(self) -> str:
        """In a log that may grow, it names the shards that were written together, in any store."""
        return "".join(self.file.removesuffix(".parquet").split("-")[2:])


def shard_name(number: int, batch: str) -> str:
    return "-".join(filter(None, ("shard", f"{number:05d}", batch))) + ".parquet"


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
    action_counts: tuple[int, ...]  # one a label of each choice, of a discrete or mixed action
    action_histograms: tuple[Histogram, ...]  # one a dimension, if they are continuous
    candidate_counts: tuple[tuple[int, int], ...] = ()  # a list's length, and the rows that have it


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
    layout: str = ""  # the tool whose layout was recognised
    recognised: dict[str, Any] = field(default_factory=dict)  # the options that it gave
    notes: tuple[str, ...] = ()  # what checks settled
    fences: dict[str, Fences] = field(default_factory=dict)  # that keep spikes out of `statistics`
    cuts: int = 0  # episodes that begin where --where or --max-gap cut another
    is_fragmented: bool = False  # its rows are in no order, and whole episodes cannot be told
    kept: dict[str, Kind] = field(default_factory=dict)  # each is "kept.NAME" in a shard
    time_column: str | None = None  # says when a row happened; "*" keeps it
    likely_group: str | None = None  # an ignored id that several episodes share
    decisions: str = ""  # a digest of only the episodes, observations and actions
    file_rows: tuple[FileRows, ...] = ()  # none for a table in memory

    @property
    def name(self) -> str:
        return log_name(self.sources)

    @property
    def has_rewards(self) -> bool:
        return "reward" in self.columns


def log_name(sources: tuple[str, ...]) -> str:
    return listing(sources, most=3, width=300)


MANIFEST_FORMAT = DocumentFormat("offbeat prepared store", 4, Manifest, oldest=1)


@dataclass(frozen=True)
class PreparedStore:
    place: Place
    manifest: Manifest

    @classmethod
    def open(cls, place: Place) -> Self:
        """Read the manifest, and check that every shard it lists is there at its full size."""
        file = place / MANIFEST_FILE
        manifest = MANIFEST_FORMAT.loads(file.read(), file.name)
        sizes = {info.base_name: info.size for info in place.children()}
        for shard in manifest.shards:
            if sizes.get(shard.file) != shard.bytes:
                raise InputError(f"{(place / shard.file).name}: the shard is missing or damaged.")
        return cls(place, manifest)

    @property
    def shards(self) -> list[Place]:
        return [self.place / shard.file for shard in self.manifest.shards]

    def beside(self, name: str) -> Place:
        """A file that holds for just these rows. In an object store, rivals may share a folder."""
        return self.place / f"_{name}-{self.manifest.digest[:12]}"

    @property
    def increments(self) -> tuple[int, ...]:
        """How many files were prepared at first, and at each time that the log had grown."""
        file = self.beside("increments")
        has_grown = self.manifest.shards[0].batch and file.exists()
        return tuple(map(int, file.read().split())) if has_grown else (self.manifest.files,)


def is_store(place: Place) -> bool:
    return not place.info().is_file and (place / MANIFEST_FILE).exists()


@patiently
def write_shard(table: pa.Table, place: Place) -> int:
    """Returns the file's size."""
    table = table.replace_schema_metadata({SHARD_MARK: str(MANIFEST_FORMAT.version)})
    texts = [each.name for each in table.schema if pa.types.is_string(each.type)]
    with place.writer() as file:
        pq.write_table(
            table,
            file,
            use_dictionary=["episode", "group", *texts],
            write_statistics=False,
            write_page_checksum=True,
        )
        return int(file.tell())


def read_shard(place: Place, kept: Container[str] | None = None, ids: bool = False) -> pa.Table:
    """A shard, by default without its episode `ids`, which are only there for people.

    Of its kept columns it has those in `kept`, or else all.
    """
    try:
        content = place.read()
    except FileNotFoundError:
        raise InputError(
            f"{place.name}: the shard cannot be found. On a cluster, the prepared store "
            "(OFFBEAT_CACHE) has to be on storage that every node sees."
        ) from None
    except OSError as error:
        raise WorkerLost(f"{place.name}: the shard cannot be read ({error}).") from error
    try:
        file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        names = [name for name in file.schema_arrow.names if ids or name != "episode_id"]
        if kept is not None:
            names = [n for n in names if not n.startswith(KEPT) or n.removeprefix(KEPT) in kept]
        return file.read(names, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{place.name}: the shard is damaged ({error}). Delete its folder and prepare again."
        ) from error


def to_episodes(shard: pa.Table) -> Episodes:
    columns = {
        name: _values(shard, name) for name in _TRAINING_COLUMNS if name in shard.schema.names
    }
    step, transition, has_action, overlap = (
        to_numpy(shard[name]) for name in ("step", "transition", "has_action", "overlap")
    )
    starts = step == 0
    starts[:1] = True
    # An episode's last row repeats its own observation: it is terminal, or never trained on.
    following = np.arange(len(step)) + np.append(~starts[1:], False)
    for name in OBSERVATION_PARTS:
        if name in columns and f"next_{name}" not in columns:
            columns[f"next_{name}"] = columns[name].take(following, axis=0)
    return Episodes(columns, starts, step, transition, has_action, overlap, transition & ~overlap)


def _values(shard: pa.Table, name: str) -> np.ndarray:
    if name == ragged.COLUMN:
        return ragged.with_placeholders(ragged.offers_of(shard)).cells()
    return to_numpy(shard[name])


def trained_rows(shard: pa.Table) -> np.ndarray:
    return to_numpy(shard["transition"]) & ~to_numpy(shard["overlap"])


def measure(
    shard: pa.Table, rows: np.ndarray, fences: Mapping[str, Fences] | None = None
) -> tuple[Statistics, float]:
    """The statistics of the marked rows, and the sum of their weights."""
    fences = fences or {}
    obs, action, reward = (
        Moments.of(fenced(to_numpy(shard[name])[rows], fences.get(name, ())))
        for name in ("obs", "action", "reward")
    )
    weights = to_numpy(shard["weight"])[rows] if "weight" in shard.schema.names else rows
    return Statistics(obs, action, reward, fences.get("obs", ())), float(
        weights.sum(dtype=np.float64)
    )
