"""Giving episode numbers to a log that has no episode ids."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from offbeat.datasets.columns import rows
from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.rows import episode_starts, has, to_numpy
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.staging import Locator, Run
from offbeat.datasets.storage.places import Place
from offbeat.errors import InputError, printable

SORTED_AT_ONCE = 2_000_000  # rows
_SAMPLES_PER_SORT = 32


def number_episodes(
    runs: Sequence[Run], layout: ColumnLayout, options: DataOptions
) -> "EpisodeCounter | None":
    """Write each row's episode number beside its run, reading only flags and order.

    If the rows came in order, it returns the counter, which can go on with later ones.
    """
    counter = EpisodeCounter(layout, options)
    counter.go_through(runs)
    if counter.first_out_of_order is None:
        return counter
    # The flags of such a log make sense only after sorting.
    locator = Locator(runs)
    ties = _renumber_sorted(runs, EpisodeCounter(layout, options))
    if 4 * ties > locator.rows:
        role = "step" if "step" in layout.roles else "time"
        raise InputError(
            f"{locator.place(counter.first_out_of_order)}, column "
            f"{printable(layout.roles[role][0])}: the {role} falls back within an episode, and "
            f"sorting cannot mend that, since {ties:,} of {locator.rows:,} rows repeat another's. "
            "Name the column that tells episodes apart with --column episode=NAME, or pass "
            "--episode-per-file if each file is one, or --chain rejoin if the rows are shuffled. "
            f"To go by file order, pass --column {role}= with no name."
        )
    return None


def episode_numbers(run: Run) -> np.ndarray:
    with _beside(run).reader() as file:
        return np.frombuffer(file.read_buffer(), np.int64)


class EpisodeCounter:
    """Numbers the episodes of rows that it is given in order, some at a time."""

    def __init__(self, layout: ColumnLayout, options: DataOptions) -> None:
        self.first_out_of_order: int | None = None
        self._has_steps, self._one_step = "step" in layout.roles, options.one_step
        # Without a record of time-outs, the time limit is the only sign of them.
        records_timeouts = {"truncated", "start", "step"} & layout.roles.keys()
        self._limit = None if records_timeouts else options.time_limit
        self._rows = self.episodes = self._steps_since_start = 0
        self.last_start = 0  # the row at which the latest episode begins
        self._last_flags, self._last_order = np.zeros(0, rows.Flags), -np.inf

    def go_through(self, runs: Sequence[Run]) -> None:
        for run, (flags, order) in zip(runs, _flags_and_order(runs, self._last_order), strict=True):
            write_numbers(run, self.number(flags, order))

    def number(self, flags: np.ndarray, order: np.ndarray) -> np.ndarray:
        with_context = np.concatenate([self._last_flags, flags])
        starts = episode_starts(with_context)[len(self._last_flags) :] | self._one_step
        previous = np.append(self._last_order, order[:-1])
        falls_back = order < previous
        if self._has_steps:
            zero_again = (order == 0) & (previous == 0) & ~has(flags, rows.NO_ACTION | rows.BAD)
            starts |= (falls_back & (order <= 1)) | zero_again
        if self._limit:
            acted = ~has(flags, rows.NO_ACTION)
            starts |= acted & (self._steps_before(acted, starts) % self._limit == 0)
        if self.first_out_of_order is None and (stray := falls_back & ~starts).any():
            self.first_out_of_order = self._rows + int(stray.argmax())

        numbers = self.episodes + np.cumsum(starts) - 1
        if starts.any():
            self.last_start = self._rows + int(np.searchsorted(numbers, numbers[-1]))
        self._rows, self.episodes = self._rows + len(flags), int(numbers[-1]) + 1
        self._last_flags, self._last_order = with_context[-2:], order[-1]
        return numbers

    def _steps_before(self, acted: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """How many actions lie between each row and the latest start."""
        before = self._steps_since_start + np.cumsum(acted) - acted
        before -= np.maximum.accumulate(np.where(starts, before, 0))
        self._steps_since_start = int(before[-1] + acted[-1])
        return before


def _renumber_sorted(runs: Sequence[Run], counter: EpisodeCounter) -> int:
    """Number the rows in sorted order, a stretch of time at once. Returns how many are ties."""
    stride = max(1, SORTED_AT_ONCE // _SAMPLES_PER_SORT)
    sample = np.concatenate([order[::stride].copy() for _, order in _flags_and_order(runs)])
    edges = np.sort(sample)[_SAMPLES_PER_SORT::_SAMPLES_PER_SORT]
    ties = 0
    for low, high in pairwise(np.unique([-np.inf, *edges, np.inf])):
        found = []
        for flags, order in _flags_and_order(runs):
            picked = np.flatnonzero((low <= order) & (order < high))
            found.append((picked, flags[picked], order[picked]))
        picks, flag_parts, order_parts = zip(*found, strict=True)
        flags, order = np.concatenate(flag_parts), np.concatenate(order_parts)
        if not len(order):
            continue
        ranked, numbers = np.argsort(order, kind="stable"), np.empty(len(order), np.int64)
        flags, order = flags[ranked], order[ranked]
        numbers[ranked] = counter.number(flags, order)
        steps = order[~has(flags, rows.NO_ACTION | rows.LEFT_OUT)]
        ties += int((steps[1:] == steps[:-1]).sum())
        shares = np.split(numbers, np.cumsum([len(picked) for picked in picks[:-1]], dtype=int))
        for run, picked, share in zip(runs, picks, shares, strict=True):
            if len(picked):
                renumbered = episode_numbers(run).copy()
                renumbered[picked] = share
                write_numbers(run, renumbered)
    return ties


def _flags_and_order(
    runs: Sequence[Run], last: float = -np.inf
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Run by run. A row with no step or time takes that of the row before it."""
    for run in runs:
        table, order = run.read(), np.zeros(run.rows)
        if "order" in table.column_names:
            order = np.append(last, to_numpy(table["order"]))
            order = order[np.maximum.accumulate(np.isfinite(order) * np.arange(len(order)))][1:]
            last = order[-1]
        yield to_numpy(table["flags"]), order


def write_numbers(run: Run, numbers: np.ndarray) -> None:
    with _beside(run).writer() as file:
        file.write(pa.py_buffer(numbers))


def _beside(run: Run) -> Place:
    return run.place.sibling(f"{run.place.basename}.episodes")
