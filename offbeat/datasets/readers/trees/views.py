"""Stored arrays seen in another shape. Like the arrays, a view reads only the rows asked for."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from offbeat.datasets import limits
from offbeat.datasets.readers.tensors import ArrayLike, Column

BLOCK_BYTES = 1 << 30  # what has to be read at once, such as one entry of a first axis


class View:
    """An array whose rows from `start` to `stop` are `read(start, stop)`."""

    def __init__(
        self, shape: Sequence[int], dtype: np.dtype, read: Callable[[int, int], np.ndarray]
    ) -> None:
        self.shape, self.dtype, self._read = tuple(shape), dtype, read

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return self._read(start, stop)


def each_array(column: Column, change: Callable[[ArrayLike], Any]) -> Any:
    if isinstance(column, Mapping):
        return {name: each_array(field, change) for name, field in column.items()}
    return change(column)


def entry_bytes(array: ArrayLike) -> int:
    """The size of one entry of the first axis."""
    size = math.prod(array.shape[1:]) * array.dtype.itemsize
    if size > BLOCK_BYTES:
        raise ValueError(
            f"one entry of an array of shape {array.shape} is over {BLOCK_BYTES >> 30} GiB. "
            "Save the steps along the first axis."
        )
    return size


def remembering(array: ArrayLike) -> ArrayLike:
    """Keeps the rows last read, since going back in a compressed stream means starting again."""
    first, kept = 0, np.empty(0)

    def read(start: int, stop: int) -> np.ndarray:
        nonlocal first, kept
        end = first + len(kept)
        if not first <= start < end:
            first, kept = start, array[start:stop]
        elif stop > end:
            first, kept = start, np.concatenate([kept[start - first :], array[end:stop]])
        return kept[start - first : stop - first]

    return View(array.shape, array.dtype, read)


def joined_axes(array: ArrayLike) -> ArrayLike:
    """(A, B, ...) as (A * B, ...)."""
    entry_bytes(array)
    stored, (outer, inner, *cell) = remembering(array), array.shape

    def read(start: int, stop: int) -> np.ndarray:
        block = stored[start // inner : -(-stop // inner)]
        return block.reshape(len(block) * inner, *cell)[start % inner :][: stop - start]

    return View((outer * inner, *cell), array.dtype, read)


def repeated(array: ArrayLike, times: int) -> ArrayLike:
    def read(start: int, stop: int) -> np.ndarray:
        entries = np.arange(start, stop) // times
        return stored[entries[0] : entries[-1] + 1][entries - entries[0]]

    stored = remembering(array)
    return View((array.shape[0] * times, *array.shape[1:]), array.dtype, read)


def window(array: ArrayLike, spans: Sequence[range]) -> ArrayLike:
    """These runs of rows, one after another."""

    def read(start: int, stop: int) -> np.ndarray:
        pieces = []
        for span in spans:
            if rows := span[max(start, 0) : max(stop, 0)]:
                pieces.append(array[rows.start : rows.stop])
            start, stop = start - len(span), stop - len(span)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return View((sum(map(len, spans)), *array.shape[1:]), array.dtype, read)


def stacked(cells: Sequence[ArrayLike]) -> ArrayLike:
    """Arrays of one shape as the entries of one."""
    dtype = np.result_type(*{cell.dtype for cell in cells})

    def read(start: int, stop: int) -> np.ndarray:
        return np.array([cell[:] for cell in cells[start:stop]], dtype)

    return View((len(cells), *cells[0].shape), dtype, read)


def fields(array: ArrayLike) -> dict[str, ArrayLike]:
    """The fields of a structured array."""
    stored = remembering(array)

    def field(name: str) -> ArrayLike:
        kind = array.dtype[name]
        return View(array.shape + kind.shape, kind.base, lambda a, b: stored[a:b][name])

    return {name: field(name) for name in array.dtype.names or ()}


def columns(array: ArrayLike) -> list[ArrayLike]:
    """One array for each entry of the last axis."""
    if array.shape[-1] > limits.COLUMNS:
        raise ValueError(f"it has more than {limits.COLUMNS:,} columns")
    stored = remembering(array)

    def column(index: int) -> ArrayLike:
        return View(array.shape[:-1], array.dtype, lambda a, b: stored[a:b][..., index])

    return list(map(column, range(array.shape[-1])))
