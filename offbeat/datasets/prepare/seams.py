"""What a bucket must know of its neighbours when an episode runs across them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from offbeat.datasets.columns import rows
from offbeat.datasets.columns.rows import episode_starts, has, misplaced_gaps, to_numpy
from offbeat.datasets.prepare.buckets import Buckets
from offbeat.datasets.prepare.editing import Edit, edited
from offbeat.datasets.storage.places import Place

OVERLAP = 64  # the most steps that a window can look back or ahead across a cut


@dataclass
class Span:
    """An episode's totals over the buckets walked so far."""

    rows: int = 0
    reward: float = 0.0
    bad: bool = False


@dataclass
class Seam:
    """The context of a bucket's first and last episodes. The default suits an uncut bucket."""

    before: Span = field(default_factory=Span)  # the part of the first episode in earlier buckets
    episodes_before: int = 0  # earlier episodes that have the first one's id
    first: Span = field(default_factory=Span)  # the whole first episode
    last: Span = field(default_factory=Span)  # the whole last episode
    last_rows_so_far: int = 0

    @property
    def rows_after(self) -> int:
        return self.last.rows - self.last_rows_so_far


def sort_cut_bucket(buckets: Buckets, steps_restart: bool, scratch: Place, bucket: int) -> None:
    table = buckets.gather(bucket, steps_restart=steps_restart)
    _sorted(scratch, bucket).write_table(table)


def edit_cut_buckets(scratch: Place, cut: Sequence[int], edits: Sequence[Edit]) -> Counter[str]:
    """One after another, since an edit may reach across a cut. Returns the rows dropped."""
    dropped, places = Counter[str](), [_sorted(scratch, bucket) for bucket in cut if edits]
    for place, table in zip(
        places, edited(map(Place.read_table, places), edits, dropped), strict=True
    ):
        place.write_table(table)
    return dropped


def find_seams(scratch: Place, cut_buckets: Iterable[int]) -> dict[int, Seam]:
    """Walk the sorted cut buckets in order, reading only their keys, flags and rewards."""
    seams: dict[int, Seam] = {}
    span, episodes_of_key = Span(), 0
    keys, flags = np.zeros(0, np.uint64), np.zeros(0, rows.Flags)
    for bucket in cut_buckets:
        table = _sorted(scratch, bucket).read_table()
        if not len(table):
            continue
        context = len(keys[-2:])
        keys = np.concatenate([keys[-2:], to_numpy(table["key"])])
        flags = np.concatenate([flags[-2:], to_numpy(table["flags"])])
        starts = episode_starts(flags, keys)
        bad = has(flags, rows.BAD) | misplaced_gaps(flags, starts)
        span.bad |= bool(context and bad[context - 1])
        if not context or keys[context] != keys[context - 1]:
            episodes_of_key = 0
        starts, bad, reward = starts[context:], bad[context:], to_numpy(table["reward"])

        if starts[0]:
            span = Span()
        seam = Seam(Span(span.rows, span.reward), episodes_of_key - (not starts[0]), first=span)
        begins = [0, *(np.flatnonzero(starts[1:]) + 1).tolist(), len(table)]
        _extend(span, reward[: begins[1]], bad[: begins[1]])
        if len(begins) > 2:
            span = Span()
            _extend(span, reward[begins[-2] :], bad[begins[-2] :])
        seam.last, seam.last_rows_so_far = span, span.rows
        seams[bucket] = seam

        of_last_key = keys[context:] == keys[-1]
        episodes_of_key = episodes_of_key * bool(of_last_key[0]) + int(starts[of_last_key].sum())
    return seams


def with_overlap(scratch: Place, bucket: int, seam: Seam) -> tuple[pa.Table, int, int]:
    """A cut bucket's rows between its neighbours' nearest, and how many those are on each side."""
    # One more row follows, to supply the last overlap row's next observation.
    before, after = min(OVERLAP, seam.before.rows), min(OVERLAP + 1, seam.rows_after)
    tables = [_sorted(scratch, bucket).read_table()]
    for wanted, direction in ((before, -1), (after, 1)):
        neighbour = bucket
        while wanted:
            neighbour += direction
            table = _sorted(scratch, neighbour).read_table()
            count = min(wanted, len(table))
            if direction < 0:
                tables.insert(0, table[len(table) - count :])
            else:
                tables.append(table[:count])
            wanted -= count
    return pa.concat_tables(tables).combine_chunks(), before, after


def _extend(span: Span, reward: np.ndarray, bad: np.ndarray) -> None:
    span.rows += len(reward)
    span.reward += float(reward.sum())
    span.bad |= bool(bad.any())


def _sorted(scratch: Place, bucket: int) -> Place:
    return scratch / f"sorted-{bucket}"
