"""Second step of preparing: an external sort by hashed episode, then by order within it.

Sorting by the hash is what mixes a log that came sorted by time or reward. Each bucket of the
sorted rows becomes a shard. Buckets end between episode ids, except within an id too long for one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from offbeat.datasets.columns import rows
from offbeat.datasets.columns.rows import has, to_numpy
from offbeat.datasets.columns.vocabulary import Vocabulary
from offbeat.datasets.prepare.numbering import episode_numbers
from offbeat.datasets.prepare.staging import Run
from offbeat.datasets.storage.places import Place

_SAMPLES_PER_BUCKET = 32
_SORT_KEY = np.dtype([("key", np.uint64), ("order", np.float64), ("row", np.int64)])


@dataclass(frozen=True)
class ReusedIds:
    """Ids whose rows keep their file order, and the step at which each one's episodes begin."""

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # sorted
    first_steps: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def with_starts(self, table: pa.Table) -> pa.Table:
        """The table with a start flag wherever one of these ids begins an episode."""
        if not len(self.keys):
            return table
        position, listed = _look_up(self.keys, to_numpy(table["key"]))
        restarts = listed & (to_numpy(table["order"]) == self.first_steps[position])
        return rows.with_flag(table, rows.START, restarts)


def find_reused(candidates: np.ndarray, tables: Iterable[pa.Table]) -> ReusedIds:
    """Which of these sorted keys are reused, judging by all their rows in file order.

    A reused id's steps repeat, and fall back to nowhere but their lowest. Shuffled rows do not do
    that. Its first episode may have begun before the log did.
    """
    if not len(candidates):
        return ReusedIds()
    first, last, lowest, highest_landing = np.full((4, len(candidates)), np.nan)
    falls, times_at_first = np.zeros((2, len(candidates)), np.int64)
    for table in tables:
        ids, steps = _steps_by_id(candidates, table)
        begins, ends = np.diff(ids, prepend=-1) > 0, np.diff(ids, append=-1) != 0
        unseen = begins & np.isnan(first[ids])
        first[ids[unseen]] = steps[unseen]
        fell = steps < np.where(begins, last[ids], np.roll(steps, 1))
        last[ids[ends]] = steps[ends]
        np.fmin.at(lowest, ids, steps)
        np.fmax.at(highest_landing, ids[fell], steps[fell])
        falls += np.bincount(ids[fell], minlength=len(candidates))
        times_at_first += np.bincount(ids[steps == first[ids]], minlength=len(candidates))
    reused = (highest_landing == lowest) & ((falls > 1) | (times_at_first > 1))
    return ReusedIds(candidates[reused], lowest[reused])


def _steps_by_id(candidates: np.ndarray, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The readable steps of the candidates' rows, by candidate and then in file order."""
    ids, listed = _look_up(candidates, to_numpy(table["key"]))
    steps = to_numpy(table["order"])
    flags = to_numpy(table["flags"])
    unreadable = np.isinf(steps) & has(flags, rows.BAD | rows.LEFT_OUT)
    picked = np.flatnonzero(listed & ~unreadable)
    picked = picked[np.argsort(ids[picked], kind="stable")]
    return ids[picked], steps[picked]


def _look_up(known: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    position = np.searchsorted(known, keys).clip(max=len(known) - 1)
    return position, known[position] == keys


@dataclass(frozen=True)
class Buckets:
    """Where the buckets begin, and the scratch files that hold a slice of each."""

    bounds: np.ndarray  # the sort key that each bucket but the first begins at
    spills: tuple[Place, ...]
    reused: ReusedIds  # among the ids too long for one bucket, which sees too little to judge them

    def __len__(self) -> int:
        return len(self.bounds) + 1

    def shares_key_with_previous(self, bucket: int) -> bool:
        return 0 < bucket < len(self) and self.bounds[bucket - 1]["row"] >= 0

    def is_cut(self, bucket: int) -> bool:
        return self.shares_key_with_previous(bucket) or self.shares_key_with_previous(bucket + 1)

    def gather(self, bucket: int, *, steps_restart: bool) -> pa.Table:
        """One bucket's rows, sorted."""
        batches = [spill.read_batch(bucket) for spill in self.spills]
        table = pa.Table.from_batches(batches).combine_chunks()
        # Spills are in file order, and the sorts are stable, so ties keep it.
        keys = to_numpy(table["key"])
        if "order" not in table.column_names:
            return table.take(np.argsort(keys, kind="stable"))
        in_file_order = self.reused.keys
        if steps_restart:
            reused = find_reused(np.setdiff1d(keys, self.cut_keys), [table])
            table, in_file_order = reused.with_starts(table), np.append(in_file_order, reused.keys)
        order = np.where(np.isin(keys, in_file_order), 0, to_numpy(table["order"]))
        unplaced = np.isinf(order) & has(to_numpy(table["flags"]), rows.BAD)
        return rows.with_flag(table, rows.UNPLACED, unplaced).take(np.lexsort((order, keys)))

    @property
    def cut_keys(self) -> np.ndarray:
        return self.bounds["key"][self.bounds["row"] >= 0]


def plan_buckets(
    runs: Sequence[Run], first_rows: Sequence[int], bucket_rows: int, *, steps_restart: bool
) -> Buckets:
    """Choose bounds from a sample of the sort keys, so that buckets come out about equal."""
    stride = max(1, bucket_rows // _SAMPLES_PER_BUCKET)
    per_bucket = bucket_rows // stride
    samples = []
    for run, first_row in zip(runs, first_rows, strict=True):
        picked = np.arange(-first_row % stride, run.rows, stride)
        samples.append(_sort_keys(_keyed(run, run.read()), first_row, picked))
    sample = np.concatenate(samples)
    distinct, counts = np.unique(sample["key"], return_counts=True)
    long_keys, reused = distinct[counts > per_bucket], ReusedIds()
    if steps_restart:
        reused = find_reused(long_keys, (_keyed(run, run.read()) for run in runs))
    sample["order"][np.isin(sample["key"], reused.keys)] = 0
    bounds = np.sort(sample)[per_bucket : len(sample) - per_bucket // 2 : per_bucket].copy()
    fits = ~np.isin(bounds["key"], long_keys)
    bounds["order"][fits], bounds["row"][fits] = -np.inf, -1
    spills = tuple(run.place.sibling(f"{run.place.basename}.spill") for run in runs)
    return Buckets(np.unique(bounds), spills, reused)


def scatter(buckets: Buckets, vocabulary: Vocabulary, task: tuple[Run, int, Place]) -> int:
    """Write a run again as one record batch a bucket.

    Returns how many rows it leaves out, which are those that can have cut no episode.
    """
    (run, first_row, spill), bounds = task, buckets.bounds
    encoded = vocabulary.encode(run.read(), run.decoded, first_row)
    table = buckets.reused.with_starts(_keyed(run, encoded))
    keys = _sort_keys(table, first_row, np.arange(run.rows))
    keys["order"][np.isin(keys["key"], buckets.reused.keys)] = 0
    if "episode_id" not in table.column_names:
        table = table.append_column("episode_id", pa.array(episode_numbers(run)).cast(pa.string()))
    table = table.append_column("row", pa.array(keys["row"]))

    bucket = np.searchsorted(bounds["key"], keys["key"], "right")
    cut = np.isin(keys["key"], buckets.cut_keys)
    bucket[cut] = np.searchsorted(bounds, keys[cut], "right")
    flags = to_numpy(table["flags"])
    are_steps = ~has(flags, rows.NO_ACTION | rows.BLANK_ACTION) & (
        not run.decoded.layout.options.one_step
    )
    gone = has(flags, rows.LEFT_OUT) & ~are_steps
    bucket[gone] = len(bounds) + 1
    by_bucket = np.argsort(bucket, kind="stable")
    edges = np.searchsorted(bucket[by_bucket], np.arange(len(bounds) + 2))
    [batch] = table.combine_chunks().to_batches()
    with spill.writer() as file, pa.ipc.new_file(file, batch.schema) as writer:
        for index in range(len(bounds) + 1):
            writer.write(batch.take(by_bucket[edges[index] : edges[index + 1]]))
    # Deleting now keeps the scratch space near one copy of the log.
    run.place.filesystem.delete_file(run.place.path)
    return int(gone.sum())


def _keyed(run: Run, table: pa.Table) -> pa.Table:
    if "key" in table.column_names:
        return table
    return table.append_column("key", pa.array(rows.hashed(episode_numbers(run))))


def _sort_keys(table: pa.Table, first_row: int, picked: np.ndarray) -> np.ndarray:
    keys = np.zeros(len(picked), _SORT_KEY)
    keys["key"], keys["row"] = to_numpy(table["key"])[picked], first_row + picked
    if "order" in table.column_names:
        keys["order"] = to_numpy(table["order"])[picked]
    return keys
