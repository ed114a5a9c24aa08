"""Second step of preparing: an external sort by hashed episode, then by order within it.

Sorting by the hash is what mixes a log that came sorted by time or reward. Each bucket of the
sorted rows becomes a shard. Buckets end between episode ids, except within an id too long for one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from offbeat.datasets import rows
from offbeat.datasets.numbering import episode_numbers
from offbeat.datasets.places import Place
from offbeat.datasets.rows import to_numpy
from offbeat.datasets.staging import Run
from offbeat.datasets.vocabulary import Vocabulary

_SAMPLES_PER_BUCKET = 32
_SORT_KEY = np.dtype([("key", np.uint64), ("order", np.float64), ("row", np.int64)])


@dataclass(frozen=True)
class Buckets:
    """Where the buckets begin, and the scratch files that hold a slice of each."""

    bounds: np.ndarray  # the sort key that each bucket but the first begins at
    spills: tuple[Place, ...]

    def __len__(self) -> int:
        return len(self.bounds) + 1

    def shares_key_with_previous(self, bucket: int) -> bool:
        return 0 < bucket < len(self) and self.bounds[bucket - 1]["row"] >= 0

    def is_cut(self, bucket: int) -> bool:
        return self.shares_key_with_previous(bucket) or self.shares_key_with_previous(bucket + 1)

    def gather(self, bucket: int, *, steps_restart: bool) -> pa.Table:
        """One bucket's rows, sorted."""
        batches = []
        for spill in self.spills:
            with spill.reader() as file:
                batches.append(pa.ipc.open_file(file).get_batch(bucket))
        table = pa.Table.from_batches(batches).combine_chunks()
        # Spills are in file order, and the sorts are stable, so ties keep it.
        keys = to_numpy(table["key"])
        by_key = np.argsort(keys, kind="stable")
        if "order" not in table.column_names:
            return table.take(by_key)
        order = to_numpy(table["order"])
        if steps_restart and len(table):
            rounds = np.empty(len(table), np.int64)
            rounds[by_key] = _rounds(keys[by_key], order[by_key], self._cut_keys())
            table = table.take(ordered := np.lexsort((order, rounds, keys)))
            restarts = np.append(False, np.diff(rounds[ordered]) > 0)
            flags = to_numpy(table["flags"]) | restarts * np.uint8(rows.START)
            return table.set_column(table.column_names.index("flags"), "flags", pa.array(flags))
        return table.take(np.lexsort((order, keys)))

    def _cut_keys(self) -> np.ndarray:
        return self.bounds["key"][self.bounds["row"] >= 0]


def plan_buckets(runs: Sequence[Run], first_rows: Sequence[int], bucket_rows: int) -> Buckets:
    """Choose bounds from a sample of the sort keys, so that buckets come out about equal."""
    stride = max(1, bucket_rows // _SAMPLES_PER_BUCKET)
    per_bucket = bucket_rows // stride
    samples = []
    for run, first_row in zip(runs, first_rows, strict=True):
        picked = np.arange(-first_row % stride, run.rows, stride)
        samples.append(_sort_keys(run, run.read(), first_row, picked))
    sample = np.sort(np.concatenate(samples))
    bounds = sample[per_bucket : len(sample) - per_bucket // 2 : per_bucket].copy()
    samples_of_key = np.searchsorted(sample["key"], bounds["key"], "right") - np.searchsorted(
        sample["key"], bounds["key"], "left"
    )
    fits = samples_of_key <= per_bucket
    bounds["order"][fits], bounds["row"][fits] = -np.inf, -1
    spills = tuple(run.place.sibling(f"{run.place.basename}.spill") for run in runs)
    return Buckets(np.unique(bounds), spills)


def scatter(bounds: np.ndarray, vocabulary: Vocabulary, task: tuple[Run, int, Place]) -> None:
    """Write a run again as one record batch a bucket."""
    run, first_row, spill = task
    table = vocabulary.encode(run.read(), run.decoded)
    keys = _sort_keys(run, table, first_row, np.arange(run.rows))
    if "key" not in table.column_names:
        table = table.append_column("key", pa.array(keys["key"]))
        table = table.append_column("episode_id", pa.array(episode_numbers(run)).cast(pa.string()))
    table = table.append_column("row", pa.array(keys["row"]))

    bucket = np.searchsorted(bounds["key"], keys["key"], "right")
    cut = np.isin(keys["key"], bounds["key"][bounds["row"] >= 0])
    bucket[cut] = np.searchsorted(bounds, keys[cut], "right")
    by_bucket = np.argsort(bucket, kind="stable")
    edges = np.searchsorted(bucket[by_bucket], np.arange(len(bounds) + 2))
    [batch] = table.combine_chunks().to_batches()
    with spill.writer() as file, pa.ipc.new_file(file, batch.schema) as writer:
        for index in range(len(bounds) + 1):
            writer.write(batch.take(by_bucket[edges[index] : edges[index + 1]]))
    # Deleting now keeps the scratch space near one copy of the log.
    run.place.filesystem.delete_file(run.place.path)


def _sort_keys(run: Run, table: pa.Table, first_row: int, picked: np.ndarray) -> np.ndarray:
    keys = np.zeros(len(picked), _SORT_KEY)
    if "key" in table.column_names:
        keys["key"] = to_numpy(table["key"])[picked]
    else:
        keys["key"] = rows.hashed(episode_numbers(run)[picked])
    if "order" in table.column_names:
        keys["order"] = to_numpy(table["order"])[picked]
    keys["row"] = first_row + picked
    return keys


def _rounds(keys: np.ndarray, steps: np.ndarray, exempt: np.ndarray) -> np.ndarray:
    """How often each row's id has been reused before it. Rows are by key, then in file order.

    An id counts as reused only if its steps rise and then fall back to exactly where they began,
    which shuffled rows without duplicates never do.
    """
    first = np.append(True, keys[1:] != keys[:-1])
    group, begins = np.cumsum(first) - 1, np.flatnonzero(first)
    falls = ~first & np.append(False, steps[1:] < steps[:-1])
    shuffled = np.logical_or.reduceat(falls & (steps != steps[begins][group]), begins)
    restarts = np.cumsum(falls & ~shuffled[group] & ~np.isin(keys, exempt))
    return restarts - restarts[begins][group]
