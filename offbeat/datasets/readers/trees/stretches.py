"""Arrays with a step for each entry of their first axis, and the tables that they make."""

import re
from bisect import bisect_right
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.datasets.readers.base import Declared, merged, table_spans
from offbeat.datasets.readers.episodes import episode_id
from offbeat.datasets.readers.tensors import as_scalars, read_rows, row_bytes
from offbeat.datasets.readers.trees.array_layout import ArrayLayout, find_layout
from offbeat.datasets.readers.trees.nodes import Tree

ENV_COLUMN = "env_id"  # an id that goes on after an episode's end
_VECTOR = re.compile(r"obs|state|act", re.I)  # where a shape of (N, 1) means a vector of one
_EPISODE_FLAG_NAMES = {"terminal": "done"}  # imitation sets it at a time limit too


@dataclass(frozen=True)
class Stretch:
    arrays: Tree
    layout: ArrayLayout
    id_of: Callable[[int], str]  # of an episode or environment, given its number
    id_name: str = "episode"
    envs: int = 0  # if several take turns, a row each

    def row_bytes(self, columns: Container[str] | None = None) -> int:
        ids = len(self.id_of(0)) * self.layout.needs_ids
        return ids + sum(row_bytes(self.arrays[name]) for name in self._wanted(columns))

    def tables(
        self, columns: Container[str] | None, steps: range | None = None
    ) -> Iterator[pa.Table]:
        """An observation beyond an episode's last step becomes a row that is otherwise null."""
        rows = range(self.layout.steps) if steps is None else steps
        for span in table_spans(rows, self.row_bytes(columns)):
            yield self._table(self._wanted(columns), span)

    def _wanted(self, columns: Container[str] | None) -> list[str]:
        stored = [*self.layout.per_step, *self.layout.with_finals]
        return [name for name in stored if columns is None or name in columns] or stored

    def _table(self, names: list[str], span: range) -> pa.Table:
        layout = self.layout
        # Episodes `first` to `last` (exclusive) end within the span.
        first, last = np.searchsorted(layout.ends, [span.start, span.stop], side="right").tolist()
        ends = layout.ends[first:last] - span.start
        finals = ends if layout.with_finals else ends[:0]
        step = np.insert(np.arange(len(span)), finals, finals - 1)  # a final row follows its step
        is_final = np.insert(np.zeros(len(span), bool), finals, True)
        episode = np.searchsorted(ends, step, side="right")

        table = {}
        for name in names:
            if name in layout.with_finals:
                cells = read_rows(self.arrays[name], span.start + first, span.stop + last)
            else:
                cells = read_rows(self.arrays[name], span.start, span.stop)
            cells = cells if _VECTOR.search(name) else as_scalars(cells)
            if len(cells) < len(span):  # the rows of the environments' final observations
                cells = pa.concat_arrays([cells, pa.nulls(len(span) - len(cells), cells.type)])
            if len(finals) and name in layout.per_step:
                blank = None if name == layout.id_column else is_final
                cells = cells.take(pa.array(step, mask=blank))
            table[name] = cells
        for name in layout.per_episode:
            flags = as_scalars(read_rows(self.arrays[name], 0, len(layout.ends)))
            is_set = flags.take(first + episode).cast(pa.bool_())
            is_last = pa.array(np.isin(step + 1, ends), mask=is_final)
            table[_EPISODE_FLAG_NAMES.get(name, name)] = pc.and_(is_set, is_last)
        if layout.needs_ids:
            numbers = range(self.envs) if self.envs else range(first, last + 1)
            ids = pa.array(map(self.id_of, numbers), pa.string())
            table[self.id_name] = ids.take(
                (span.start + step) % self.envs if self.envs else episode
            )
        return pa.table(table)


@dataclass(frozen=True)
class Steps:
    """A tree's steps, as stretches that are made when they are read."""

    count: int
    stretch: Callable[[int], Stretch]
    declared: Declared = field(default_factory=Declared)

    def sizes(self) -> tuple[int, int]:
        """How many items there are to cut between, and roughly the bytes of one.

        The items are the stretches or, if there is only one, its steps.
        """
        first = self.stretch(0)
        if self.count == 1:
            return first.layout.steps, first.row_bytes()
        return self.count, first.layout.steps * first.row_bytes()

    def tables(self, columns: Container[str] | None, items: range | None) -> Iterator[pa.Table]:
        if self.count == 1:
            return self.stretch(0).tables(columns, items)
        stretches = map(self.stretch, range(self.count) if items is None else items)
        return merged((table for each in stretches for table in each.tables(columns)), most=1000)

    def declaring(self, layout: str = "", **more: Any) -> "Steps":
        """With more roles, options, notes or warnings."""
        for name, value in more.items():
            known = getattr(self.declared, name)
            more[name] = {**known, **value} if isinstance(value, Mapping) else (*known, *value)
        declared = replace(self.declared, layout=layout or self.declared.layout, **more)
        return replace(self, declared=declared)


def chained(logs: Sequence[Steps]) -> Steps:
    """Logs in one layout, one after another."""
    starts = [0, *accumulate(log.count for log in logs)]

    def stretch(index: int) -> Stretch:
        at = bisect_right(starts, index) - 1
        return logs[at].stretch(index - starts[at])

    return Steps(starts[-1], stretch, logs[0].declared)


def flat_steps(arrays: Tree, label: str) -> Steps:
    stretch = Stretch(arrays, find_layout(arrays), partial(episode_id, label))
    return Steps(1, lambda _: stretch)
