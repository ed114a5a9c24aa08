"""Rows of zeros at the end of a file or an episode, as a buffer that was never filled has them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from offbeat.datasets.columns import rows
from offbeat.datasets.columns.rows import has, to_numpy
from offbeat.datasets.prepare.staging import Locator, Run

_FAR_LONGER = 3


@dataclass
class Tails:
    """Runs of zeros that end a file, or an id that began with other rows."""

    spans: list[tuple[int, int]] = field(default_factory=list)  # of rows in the whole log
    unreached_rows: int = 0  # in those that no real step could have led into
    doubtful: list[int] = field(default_factory=list)  # the lengths of the others that end a file
    longest_elsewhere: int = 0

    @property
    def certain_rows(self) -> int:
        long = (n for n in self.doubtful if n > _FAR_LONGER * (self.longest_elsewhere + 1))
        return self.unreached_rows + sum(long)

    @property
    def rows(self) -> int:
        return sum(stop - start for start, stop in self.spans)


def find_tails(runs: Sequence[Run], locator: Locator, earlier: Tails | None = None) -> Tails:
    """`runs` are the log's last, if there are `earlier` tails."""
    tails = earlier or Tails()
    if not any(run.decoded.watch.has_zeros for run in runs):
        return tails
    are_streams = runs[0].decoded.layout.has_stream_ids
    for start, stop, ends_file, ends_id, is_certain in _zero_runs(runs, locator):
        ends_file |= ends_id and are_streams  # each environment has a buffer of its own
        if ends_file or ends_id:
            tails.spans.append((start, stop))
            tails.unreached_rows += (stop - start) * is_certain
            tails.doubtful += [stop - start] * (ends_file and not is_certain)
        if not (ends_file or (ends_id and is_certain)):
            tails.longest_elsewhere = max(tails.longest_elsewhere, stop - start)
    return tails


def drop_tails(runs: Sequence[Run], locator: Locator, tails: Tails) -> None:
    edges = np.ravel(tails.spans)
    for run, first_row in zip(runs, locator.run_first_rows, strict=True):
        inside = np.searchsorted(edges, first_row + np.arange(run.rows), "right") % 2 == 1
        if inside.any():
            run.place.write_table(rows.blanked(run.read(), inside))


class _Zeros(NamedTuple):
    """Consecutive rows of zeros in one file."""

    start: int
    stop: int
    ends_file: bool
    ends_id: bool  # that began with other rows
    is_certain: bool  # whether they cannot be steps


def _zero_runs(runs: Sequence[Run], locator: Locator) -> Iterator[_Zeros]:
    start, joins_id, is_certain = None, False, False
    earlier: list[pa.Table] = []  # the row before this run's
    file_starts = set(locator.file_first_rows)
    for run, own_first in zip(runs, locator.run_first_rows[-len(runs) :], strict=True):
        table, first_row = pa.concat_tables([*earlier, run.read()]), own_first - len(earlier)
        flags = to_numpy(table["flags"])
        keys = to_numpy(table["key"]) if "key" in table.column_names else np.zeros(len(table))
        zero = has(flags, rows.ZEROS)
        changes = np.append(False, zero[1:] != zero[:-1])
        changes[[at - first_row for at in file_starts if 0 <= at - own_first < run.rows]] = True
        # Continuous values are never all exactly 0 by chance.
        head = to_numpy(table["obs"][:1000])
        is_rich = "pixels" in table.column_names or bool((np.nan_to_num(head) % 1).any())
        for at in np.flatnonzero(changes).tolist():
            is_new_file, is_new_id = first_row + at in file_starts, keys[at] != keys[at - 1]
            if start is not None:
                yield _Zeros(start, first_row + at, is_new_file, joins_id and is_new_id, is_certain)
            start = first_row + at if zero[at] else None
            joins_id, is_certain = not (is_new_file or is_new_id), is_rich and not is_new_file
            is_led_to = zero[at] and joins_id and not has(flags[at - 1], rows.ENDED)
            if is_led_to and "next_obs" in table.column_names:
                is_certain = bool(rows.chain_breaks(table[at - 1 : at + 1])[1])
        earlier = [table[-1:]]
    if start is not None:
        yield _Zeros(start, locator.rows, True, False, is_certain)
