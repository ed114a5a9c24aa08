"""NumPy arrays, and stored arrays that slice like them, as Arrow columns."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from offbeat.datasets.limits import ROW_WIDTH


class ArrayLike(Protocol):
    """An array that may live in a file: only the rows sliced from it are read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


Column = ArrayLike | Mapping[str, "Column"]  # a mapping holds the fields of a struct


def is_list(array: pa.Array | pa.ChunkedArray) -> bool:
    return isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def leaves(column: Column) -> Iterator[ArrayLike]:
    if isinstance(column, Mapping):
        for field in column.values():
            yield from leaves(field)
    else:
        yield column


def row_count(column: Column) -> int | None:
    """The length that all of a column's arrays share, or None if there is no such length."""
    lengths = {leaf.shape[0] if leaf.shape else None for leaf in leaves(column)}
    return lengths.pop() if len(lengths) == 1 else None


def row_bytes(column: Column) -> int:
    """The size of one row, refusing one that is too wide to read."""
    return sum(checked_width(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in leaves(column))


def checked_width(shape: Sequence[int]) -> int:
    width = math.prod(shape)
    if width > ROW_WIDTH:
        raise ValueError(f"a cell holds {width:,} numbers, and the limit is {ROW_WIDTH:,}")
    return width


def read_rows(column: Column, start: int, stop: int | None) -> pa.Array:
    """A run of rows: scalars, nested fixed-size lists, or structs of those."""
    if isinstance(column, Mapping):
        return struct({name: read_rows(field, start, stop) for name, field in column.items()})
    return to_arrow(column[start:stop])


def to_arrow(values: np.ndarray) -> pa.Array:
    """An array with one cell for each entry of the first axis."""
    if values.dtype.names:
        return struct({name: to_arrow(values[name]) for name in values.dtype.names})
    flat = values.reshape(-1)
    if flat.dtype.kind == "O":
        cells = cells_to_arrow(flat.tolist())
    elif flat.dtype.kind in "SUT":
        cells = pa.array(flat.tolist(), pa.string())
    elif flat.dtype.kind == "f" and flat.dtype.itemsize == 2:
        cells = pa.array(flat.astype(np.float32))  # Arrow can do little with half floats
    else:
        cells = pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))
    if values.size == 0 and len(values):
        return pa.repeat(pa.scalar([], pa.list_(cells.type)), len(values))
    return nested(cells, values.shape[1:])


def cells_to_arrow(cells: Sequence[Any]) -> pa.Array:
    """Separately stored cells as one column. Odd cells are kept for the checks to name."""
    first = cells[0] if cells else None
    if isinstance(first, np.ndarray) and all(_same_shape(cell, first) for cell in cells):
        return to_arrow(np.stack(cells))
    if isinstance(first, dict) and all(_same_keys(cell, first) for cell in cells):
        return struct({str(key): cells_to_arrow([cell[key] for cell in cells]) for key in first})
    plain = list(map(_plain, cells))
    try:
        column = pa.array(plain)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if cell is None else str(cell) for cell in plain], pa.string())
    return column.cast(pa.string()) if pa.types.is_binary(column.type) else column


def nested(flat: pa.Array, shape: Sequence[int]) -> pa.Array:
    """Flat values grouped into cells of the given shape."""
    for size in reversed(shape):
        flat = pa.FixedSizeListArray.from_arrays(flat, size)
    return flat


def struct(fields: Mapping[str, pa.Array]) -> pa.Array:
    return pa.StructArray.from_arrays(list(fields.values()), names=list(fields))


def as_scalars(column: pa.Array) -> pa.Array:
    """A column stored with shape (N, 1) as N scalars; any other column unchanged."""
    single = pa.types.is_fixed_size_list(column.type) and column.type.list_size == 1
    return column.flatten() if single else column


def _plain(cell: Any) -> Any:
    if isinstance(cell, dict):  # Arrow takes only text as the names of fields
        return {str(key): _plain(value) for key, value in cell.items()}
    return cell.tolist() if isinstance(cell, np.ndarray) else cell


def _same_shape(cell: object, model: np.ndarray) -> bool:
    return isinstance(cell, np.ndarray) and cell.shape == model.shape


def _same_keys(cell: object, model: dict) -> bool:
    return isinstance(cell, dict) and cell.keys() == model.keys()
