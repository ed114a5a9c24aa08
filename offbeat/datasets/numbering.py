"""Giving episode numbers to a log that has no episode ids."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from offbeat.datasets import rows
from offbeat.datasets.layout import Layout
from offbeat.datasets.options import DataOptions
from offbeat.datasets.places import Place
from offbeat.datasets.rows import episode_starts, has, to_numpy
from offbeat.datasets.staging import Run


def number_episodes(runs: Sequence[Run], layout: Layout, options: DataOptions) -> None:
    """Write each row's episode number beside its run, reading only flags and order."""
    # Without a record of time-outs, the time limit is the only sign of them.
    limit = None if {"truncated", "start", "step"} & layout.roles.keys() else options.time_limit
    episodes, rows_in_episode = 0, 0
    flags, order = np.zeros(0, np.uint8), np.zeros(0)
    for run in runs:
        table, context = run.read(), len(flags[-2:])
        flags = np.concatenate([flags[-2:], to_numpy(table["flags"])])
        starts = episode_starts(flags) | options.one_step
        if "order" in table.column_names:
            order = np.concatenate([order[-2:], to_numpy(table["order"])])
            falls_back = np.append(False, order[1:] < order[:-1])
            if "step" in layout.roles:
                starts |= falls_back & (order <= 1)
                starts[1:] |= (order[1:] == 0) & (order[:-1] == 0)
            elif (falls_back & ~starts)[context:].any():
                # The file is not in time order, so its flags only make sense after sorting.
                for other in runs:
                    _write(other, np.zeros(other.rows, np.int64))
                return
        starts, position = starts[context:], np.arange(run.rows)
        since_start = position - np.maximum.accumulate(np.where(starts, position, -rows_in_episode))
        if limit:
            starts |= (since_start % limit == 0) & ~has(flags[context:], rows.NO_ACTION)
        _write(run, episodes + np.cumsum(starts) - 1)
        episodes, rows_in_episode = episodes + int(starts.sum()), int(since_start[-1]) + 1


def episode_numbers(run: Run) -> np.ndarray:
    with _beside(run).reader() as file:
        return np.frombuffer(file.read_buffer(), np.int64)


def _write(run: Run, numbers: np.ndarray) -> None:
    with _beside(run).writer() as file:
        file.write(pa.py_buffer(numbers))


def _beside(run: Run) -> Place:
    return run.place.sibling(f"{run.place.basename}.episodes")
