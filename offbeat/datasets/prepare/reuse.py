"""Telling an id that serves one episode after another from an id whose rows are shuffled."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from offbeat.datasets.columns import rows
from offbeat.datasets.columns.rows import has, to_numpy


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
    unreadable = np.isinf(steps) & has(to_numpy(table["flags"]), rows.BAD)
    picked = np.flatnonzero(listed & ~unreadable)
    picked = picked[np.argsort(ids[picked], kind="stable")]
    return ids[picked], steps[picked]


def _look_up(known: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    position = np.searchsorted(known, keys).clip(max=len(known) - 1)
    return position, known[position] == keys
