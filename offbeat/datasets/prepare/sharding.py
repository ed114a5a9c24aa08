"""Writing one bucket as a shard, and the figures that the manifest keeps of the shards."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from offbeat.core.preprocessing import Fences, fenced
from offbeat.core.spaces import Discrete
from offbeat.core.spec import Moments, Statistics, floats
from offbeat.datasets.columns import ragged
from offbeat.datasets.columns.keeping import KEPT
from offbeat.datasets.columns.rows import hashed, to_numpy
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.action_figures import Offered, Ranges, joined_ranges, ranges_of
from offbeat.datasets.prepare.assembly import Assembler, Tally
from offbeat.datasets.prepare.buckets import Buckets
from offbeat.datasets.prepare.editing import Edit, edited
from offbeat.datasets.prepare.seams import Seam, with_overlap
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.store import (
    Histogram,
    Profile,
    ShardInfo,
    measure,
    shard_name,
    trained_rows,
    write_shard,
)

_NEVER_ABSURD = 1e3
_TIMES_TYPICAL = 1e3
_ALWAYS_ABSURD = 1e15
_SAMPLE_ROWS = 2000
SAMPLE_SIZE = 20_000  # episodes or actions that a histogram is drawn from
HISTOGRAM_DIMENSIONS = 32
_BINS = 10
_FIRST_ROWS = 50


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
        sample = non_zero[:: 1 + len(non_zero) // _SAMPLE_ROWS]
        typical = float(np.quantile(sample, 0.75, method="lower"))
        if peak > min(_TIMES_TYPICAL * typical, _ALWAYS_ABSURD):
            found.append(Outlier(peak, typical, int(source_rows[column.argmax()]), entry))
    return max(found, default=None)


@dataclass
class Summary:
    """One shard's figures, or the sum of several."""

    tally: Tally = field(default_factory=Tally)
    statistics: Statistics = field(default_factory=Statistics)
    weight_sum: float = 0.0
    shards: list[ShardInfo] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    outliers: dict[str, Outlier] = field(default_factory=dict)
    return_sample: np.ndarray = field(default_factory=lambda: np.zeros(0))
    action_samples: list[np.ndarray] = field(default_factory=list)
    decisions: list[bytes] = field(default_factory=list)
    places: np.ndarray | int = 0  # two checksums for each file, as `FileRows` has them
    offered: Offered = field(default_factory=Offered)
    ranges: Ranges = field(default_factory=dict)

    def absorb(self, other: "Summary") -> None:
        self.tally += other.tally
        self.statistics += other.statistics
        self.weight_sum += other.weight_sum
        self.shards += other.shards
        self.digests += other.digests
        self.decisions += other.decisions
        self.places = self.places + other.places
        self.offered += other.offered
        self.ranges = joined_ranges(self.ranges, other.ranges)
        for role, outlier in other.outliers.items():
            self.outliers[role] = max(outlier, self.outliers.get(role, outlier))
        # Episodes are in hash order, so the first ones are a fair sample.
        self.return_sample = np.append(self.return_sample, other.return_sample)[:SAMPLE_SIZE]
        self.action_samples += other.action_samples


@dataclass(frozen=True)
class ShardWriter:
    buckets: Buckets
    options: DataOptions
    has_steps: bool
    scratch: Place
    out: Place
    roles: tuple[str, ...] = ()
    edits: Sequence[Edit] = ()
    fences: Mapping[str, Fences] = field(default_factory=dict)  # for obs and action
    groups_pieces: bool = False
    file_first_rows: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    choice_entries: tuple[int, ...] = ()  # of a mixed action
    batch: str = ""  # as `ShardInfo` has it

    def __call__(self, task: tuple[int, Seam | None]) -> Summary:
        bucket, seam = task
        dropped, before, after = Counter[str](), 0, 0
        if seam is not None:
            table, before, after = with_overlap(self.scratch, bucket, seam)
        elif self.buckets.is_cut(bucket):  # it has no seam because it has no rows
            return Summary()
        else:
            gathered = self.buckets.gather(bucket, steps_restart=self.has_steps)
            [table] = edited([gathered], self.edits, dropped)
        if not len(table):
            return Summary(Tally(dropped=dropped))
        assembler = Assembler(table, seam or Seam(), before, after)
        assembled = assembler.assemble(self.options, self.has_steps, self.roles, self.groups_pieces)
        assembled.tally.dropped = dropped
        shard = assembled.shard
        summary = Summary(assembled.tally, return_sample=assembled.returns[:SAMPLE_SIZE])
        if not len(shard):
            return summary

        has_groups = "group" in table.column_names
        summary.absorb(self.written(shard, bucket, has_groups))
        for role in ("obs", "action", "reward"):
            values = fenced(to_numpy(shard[role]), self.fences.get(role, ()))
            if values.dtype.kind == "f" and (found := find_outlier(values, assembled.source_rows)):
                summary.outliers[role] = found
        unit = ("uncut" if has_groups else "group") if self.groups_pieces else "episode"
        summary.places = _places(shard, unit, assembled.source_rows, self.file_first_rows)
        return summary

    def written(self, shard: pa.Table, number: int, has_groups: bool) -> Summary:
        """The figures that the shard's own rows give."""
        summary, trained, action = Summary(), trained_rows(shard), to_numpy(shard["action"])
        summary.statistics, summary.weight_sum = measure(shard, trained, self.fences)
        acted = to_numpy(shard["has_action"]) & ~to_numpy(shard["overlap"])
        if ragged.COLUMN in shard.column_names:
            summary.offered = Offered.of(ragged.offers_of(shard), action, acted)
        else:
            self._note_decisions(summary, action[acted])
        name = shard_name(number, self.batch)
        size = write_shard(shard, self.out / name)
        goes_on = bool(shard["overlap"][-1].as_py())
        summary.shards = [ShardInfo(name, size, int(trained.sum()), goes_on)]
        digests = _digests(shard, has_groups)
        summary.digests, summary.decisions = [list(digests.values())[-1]], [digests["action"]]
        return summary

    def _note_decisions(self, summary: Summary, decisions: np.ndarray) -> None:
        choices = np.atleast_2d(decisions.T)
        if decisions.dtype.kind == "f":
            decisions = fenced(decisions, self.fences.get("action", ()))
            stride = 1 + len(decisions) * len(self.buckets) // SAMPLE_SIZE
            summary.action_samples = [decisions[::stride, :HISTOGRAM_DIMENSIONS].copy()]
            summary.ranges = ranges_of(decisions, self.choice_entries)
            choices = choices[list(self.choice_entries)].astype(np.int64)
        for part, codes in enumerate(choices):
            counts = enumerate(np.bincount(codes).tolist())
            summary.tally.action_counts.update({(part, code): n for code, n in counts})


def _places(shard: pa.Table, unit: str, rows: np.ndarray, first_rows: np.ndarray) -> np.ndarray:
    file = np.searchsorted(first_rows, rows, "right") - 1
    within = rows - first_rows[file]
    position = (within << 20) + to_numpy(shard["step"])
    marks = hashed(to_numpy(shard[unit]) + position.astype(np.uint64)) >> 32
    marks[to_numpy(shard["overlap"])] = 0
    sums = np.zeros((2, len(first_rows)), np.uint64)
    np.add.at(sums[0], file, marks)
    np.add.at(sums[1], file[within < _FIRST_ROWS], marks[within < _FIRST_ROWS])
    return sums.T


def _digests(shard: pa.Table, has_groups: bool) -> dict[str, bytes]:
    """Of the columns up to each. Side columns do not count, so they never disguise a log."""
    digest, left_out, found = hashlib.sha256(), ("episode_id", "group" * has_groups), {}
    for name in shard.column_names:
        if name not in left_out and not name.startswith(KEPT):
            for values in _arrays(shard, name):
                digest.update(np.ascontiguousarray(values).ravel().data)
            found[name] = digest.digest()
    return found


def _arrays(shard: pa.Table, name: str) -> tuple[np.ndarray, ...]:
    if name != ragged.COLUMN:
        return (to_numpy(shard[name]),)
    offers = ragged.offers_of(shard)
    return offers.counts, offers.values


def profile(summary: Summary, choices: Sequence[Discrete]) -> Profile:
    tally = summary.tally
    lengths, counts = np.array(sorted(tally.lengths.items())).T
    actions = np.concatenate(summary.action_samples or [np.zeros((0, 0))]).T
    return Profile(
        returns=tally.returns,
        lengths=moments_of(lengths, counts),
        return_histogram=histogram_of(summary.return_sample),
        length_histogram=histogram_of(lengths, counts),
        action_counts=tuple(
            tally.action_counts[part, code]
            for part, choice in enumerate(choices)
            for code in range(choice.size)
        ),
        action_histograms=tuple(map(histogram_of, actions)),
        candidate_counts=tuple(sorted(summary.offered.lengths.items())),
    )


def moments_of(lengths: np.ndarray, counts: np.ndarray) -> Moments:
    """Of sorted lengths, each of which occurs so many times."""
    mean = np.average(lengths, weights=counts)
    variance = np.average((lengths - mean) ** 2, weights=counts)
    return Moments(int(counts.sum()), *map(floats, (mean, variance, lengths[0], lengths[-1])))


def histogram_of(values: np.ndarray, weights: np.ndarray | None = None) -> Histogram:
    low, high = float(values.min()), float(values.max())
    if np.isclose(low, high, rtol=1e-9, atol=0):
        return Histogram((low, high), (1.0,))
    bins = _BINS if values.dtype.kind == "f" else min(_BINS, int(high - low) + 1)
    counts, edges = np.histogram(values.astype(np.float64), bins, weights=weights)
    return Histogram(floats(edges), floats(counts / counts.sum()))
