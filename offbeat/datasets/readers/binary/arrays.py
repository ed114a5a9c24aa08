"""A mapping of named arrays as tables: NPZ, flat HDF5 and Python dicts."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.datasets.readers.base import decoding, table_spans
from offbeat.datasets.readers.binary.array_layout import ArrayLayout, find_layout
from offbeat.datasets.readers.episodes import episode_id
from offbeat.datasets.readers.tensors import Column, as_scalars, read_rows, row_bytes

NOTES = frozenset({"info", "infos", "metadata"})  # free-form by convention, so never read
_VECTOR = re.compile(r"obs|state|act", re.I)  # where a shape of (N, 1) means a vector of one
_EPISODE_FLAG_NAMES = {"terminal": "done"}  # imitation sets it at a time limit too


def tables_from_arrays(
    arrays: Mapping[str, Any],
    source: str,
    columns: Container[str] | None = None,
    steps: range | None = None,
    label: str = "",
) -> Iterator[pa.Table]:
    """The rows of arrays whose first axis is the step. Nested mappings become structs.

    An observation beyond an episode's last step becomes a row that is otherwise null. Split
    indices become an `episode` column. `source` names the data in messages, `label` in those ids.
    """
    with decoding(source, "arrays of steps"):
        data = {str(name): _column(array) for name, array in arrays.items() if name not in NOTES}
        layout = find_layout(data)
        stored = [*layout.per_step, *layout.with_finals]
        wanted = [name for name in stored if columns is None or name in columns] or stored
        size = sum(row_bytes(data[name]) for name in wanted) + len(label) * layout.needs_ids
        flags = {
            _EPISODE_FLAG_NAMES.get(name, name): read_rows(data[name], 0, len(layout.ends))
            for name in layout.per_episode
        }
        for span in table_spans(range(layout.steps) if steps is None else steps, size):
            yield _table({name: data[name] for name in wanted}, flags, layout, span, label)


def _table(
    data: Mapping[str, Column],
    episode_flags: Mapping[str, pa.Array],
    layout: ArrayLayout,
    span: range,
    label: str,
) -> pa.Table:
    # Episodes `first` to `last` (exclusive) end within the span.
    first, last = np.searchsorted(layout.ends, [span.start, span.stop], side="right").tolist()
    ends = layout.ends[first:last] - span.start
    finals = ends if layout.with_finals else ends[:0]
    step = np.insert(np.arange(len(span)), finals, finals - 1)  # a final row follows its last step
    is_final = np.insert(np.zeros(len(span), bool), finals, True)
    episode = first + np.searchsorted(ends, step, side="right")

    table = {}
    for name, column in data.items():
        if name in layout.with_finals:
            cells = read_rows(column, span.start + first, span.stop + last)
        else:
            cells = read_rows(column, span.start, span.stop)
        table[name] = cells if _VECTOR.search(name) else as_scalars(cells)
        if len(finals) and name in layout.per_step:
            blank = None if name == layout.id_column else is_final
            table[name] = table[name].take(pa.array(step, mask=blank))
    for name, flags in episode_flags.items():
        is_set = as_scalars(flags).take(episode).cast(pa.bool_())
        table[name] = pc.and_(is_set, pa.array(np.isin(step + 1, ends), mask=is_final))
    if layout.needs_ids:
        ids = [episode_id(label, number) for number in range(first, last + 1)]
        table["episode"] = pa.array(ids).take(episode - first)
    return pa.table(table)


def _column(values: Any) -> Column:
    if isinstance(values, Mapping):
        return {str(name): _column(field) for name, field in values.items()}
    if isinstance(values, list | tuple):  # cell by cell, so that one odd cell changes no other
        return np.fromiter(values, object, len(values))
    sliceable = isinstance(getattr(values, "dtype", None), np.dtype)
    is_series = hasattr(values, "iloc")
    return values if sliceable and not is_series else np.asarray(values)
