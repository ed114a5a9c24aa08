"""Putting rows that are in no order back into episodes, by their next observations."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from offbeat.datasets import limits
from offbeat.datasets.columns import rows
from offbeat.datasets.columns.rows import has, to_numpy
from offbeat.datasets.columns.vocabulary import Vocabulary
from offbeat.datasets.prepare.staging import Run

_MOST_DOUBTFUL = 0.05  # of the links. With more, which row follows which would be our invention
_NUMBERS_AT_ONCE = 1 << 21


def rejoin(runs: Sequence[Run], vocabulary: Vocabulary) -> bool:
    """Give each run's rows their episode and order, unless their observations cannot tell."""
    if sum(run.rows for run in runs) > limits.REJOINED_ROWS:
        return False
    parts = [_hashes(vocabulary.encode(run.read(), run.decoded)) for run in runs]
    now, later, flags = map(np.concatenate, zip(*parts, strict=True))
    usable = ~has(flags, rows.LEFT_OUT)
    leaders = np.flatnonzero(usable & ~has(flags, rows.ENDED | rows.NO_NEXT_OBS | rows.NO_ACTION))
    followers = np.flatnonzero(usable & ~has(flags, rows.START))
    followers = followers[np.argsort(now[followers], kind="stable")]
    leaders = leaders[np.argsort(later[leaders], kind="stable")]
    offered, wanted = now[followers], later[leaders]
    first, stop = np.searchsorted(offered, wanted), np.searchsorted(offered, wanted, "right")
    # Rows that lead to the same observation take the rows that begin at it in turn.
    taken = first + np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
    linked = taken < stop
    if not linked.any() or np.mean((stop - first)[linked] > 1) > _MOST_DOUBTFUL:
        return False
    previous = np.arange(len(flags))
    previous[followers[taken[linked]]] = leaders[linked]
    heads, depths = _chains(previous)
    edges = np.cumsum([run.rows for run in runs])[:-1]
    for run, head, depth in zip(runs, np.split(heads, edges), np.split(depths, edges), strict=True):
        table = rows.with_values(run.read(), key=rows.hashed(head), order=depth.astype(np.float64))
        if "episode_id" not in table.column_names:
            table = table.append_column("episode_id", pa.array(head).cast(pa.string()))
        run.place.write_table(table)
    return True


def _chains(previous: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's first ancestor, and its distance from that. Rows in a circle stand alone."""
    index = np.arange(len(previous))
    heads, depths = previous, (previous != index).astype(np.int64)
    for _ in range(len(previous).bit_length()):
        if np.array_equal(further := heads[heads], heads):
            break
        heads, depths = further, depths + depths[heads]
    circling = previous[heads] != heads
    return np.where(circling, index, heads), np.where(circling, 0, depths)


def _hashes(table: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of each row's observation and its next one, within its id if it has one. Then its flags."""
    found = []
    for prefix in ("", "next_"):
        keys = np.zeros(len(table), np.uint64)
        if "key" in table.column_names:
            keys += to_numpy(table["key"])
        for name in {f"{prefix}obs", f"{prefix}pixels"} & set(table.column_names):
            values = to_numpy(table[name])
            salts = rows.hashed(np.arange(values.shape[1]) + values.itemsize * limits.ROW_WIDTH)
            step = max(1, _NUMBERS_AT_ONCE // values.shape[1])
            for at in range(0, len(table), step):
                bits = (values[at : at + step] + np.float32(0)).view(np.uint32) ^ salts
                keys[at : at + step] += rows.hashed(bits.ravel()).reshape(bits.shape).sum(axis=1)
        found.append(keys)
    return found[0], found[1], to_numpy(table["flags"]).copy()
