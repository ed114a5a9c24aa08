"""Builds Arrow columns from parsed JSON values without changing what they say.

Arrow's own inference turns `true` among numbers into 1, rounds large integers and gives up on a
column with one odd cell, which the checks could then not name.
"""

import json
from collections.abc import Sequence
from itertools import accumulate, chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from offbeat.datasets import limits
from offbeat.datasets.readers.tensors import to_arrow

_MOST_CELLS = 1 << 25  # objects keyed by ids would otherwise take rows x rows cells


def columns_of(rows: Sequence[dict[str, Any]]) -> dict[str, pa.Array]:
    """A column for each key. Raises `ValueError` past a limit."""
    keys = _keys(rows)
    if keys is None:
        raise ValueError(
            f"too many different keys (the limit is {limits.COLUMNS:,}, and fewer when rows "
            "share hardly any)"
        )
    return {key: column_of([row.get(key) for row in rows]) for key in keys}


def column_of(cells: Sequence[Any], depth: int = 0) -> pa.Array:
    """The cells in the type they share, or else as text."""
    shared = _typed(cells, depth)
    if shared is not None:
        return shared
    texts = [cell if cell is None or type(cell) is str else json.dumps(cell) for cell in cells]
    return pa.array(texts, pa.string())


def column_of_array(values: np.ndarray) -> pa.Array:
    """A cell for each index of the first axis."""
    return pa.nulls(len(values)) if 0 in values.shape[1:] else to_arrow(values)


def _typed(cells: Sequence[Any], depth: int) -> pa.Array | None:
    kinds = set(map(type, cells)) - {NoneType}
    if kinds & {list, dict} and depth >= limits.NESTING:
        raise ValueError(f"a cell is nested deeper than the limit of {limits.NESTING}")
    if kinds == {list}:
        items = _typed(list(chain.from_iterable(filter(None, cells))), depth + 1)
        if items is None:
            return None
        offsets = pa.array([0, *accumulate(len(cell or ()) for cell in cells)], pa.int32())
        return pa.ListArray.from_arrays(offsets, items, mask=_absent(cells))
    if kinds == {dict}:
        return _struct(cells, depth)
    if len(kinds) > 1 and kinds != {int, float}:
        return None
    try:
        return pa.array(cells)
    except (OverflowError, pa.ArrowInvalid):  # integers that the type cannot hold exactly
        return None


def _struct(cells: Sequence[Any], depth: int) -> pa.Array | None:
    objects = [cell or {} for cell in cells]
    keys = _keys(objects)
    if keys is None:
        return None
    if not keys:
        return pa.array(cells, pa.struct([]))
    fields = [column_of([cell.get(key) for cell in objects], depth + 1) for key in keys]
    return pa.StructArray.from_arrays(fields, keys, mask=_absent(cells))


def _keys(objects: Sequence[dict[str, Any]]) -> list[str] | None:
    keys = list(dict.fromkeys(chain.from_iterable(objects)))
    return keys if len(keys) <= min(limits.COLUMNS, _MOST_CELLS // max(len(objects), 1)) else None


def _absent(cells: Sequence[Any]) -> pa.Array:
    return pa.array([cell is None for cell in cells], pa.bool_())
