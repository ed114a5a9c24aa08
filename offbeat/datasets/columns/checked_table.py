"""A reader's table, with the faults found in it so far."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from offbeat.core.spaces import Field
from offbeat.datasets.columns import cells
from offbeat.datasets.columns.layout import find_column
from offbeat.errors import InputError, listing, printable

FAULTS_SHOWN = 10


class CheckedTable:
    """`fields` are all that the log has; any other key in their columns is a fault."""

    def __init__(self, table: pa.Table, file: str, fields: tuple[Field, ...]) -> None:
        self.table, self.file = table, file
        self._known = {(field.column, field.keys) for field in fields}
        self.acted = np.ones(len(table), bool)
        self.bad = np.zeros(len(table), bool)
        self.faults: list[tuple[int, str, str]] = []
        self.codes: list[tuple[tuple[str, int], np.ndarray]] = []  # of each field of categories

    def column(self, name: str) -> pa.Array:
        position = find_column(self.table, name)
        if position is None:
            raise InputError(
                f"{self.file}: the column {printable(name)} is missing, "
                "although the log's first rows have it."
            )
        return cells.unwrapped(self.table[position])

    def leaves(self, fields: tuple[Field, ...]) -> list[pa.Array]:
        found = {
            (name, keys): array
            for name in dict.fromkeys(field.column for field in fields)
            for keys, array in cells.leaves(self.column(name))
        }
        arrays = [found.pop((f.column, f.keys), pa.nulls(len(self.table))) for f in fields]
        for (name, keys), array in found.items():
            if (name, keys) in self._known:
                continue
            cause = f"the key {listing(keys)} is not in" if keys else "the cell is no map, unlike"
            self.reject(~cells.absent(array), name, f"{cause} the log's first rows")
        return arrays

    def finite(
        self, values: np.ndarray, name: str, array: pa.Array, excused: np.ndarray
    ) -> np.ndarray:
        """`values` with zeros where a cell was bad, which is noted unless the row is excused."""
        with np.errstate(over="ignore"):
            finite = np.isfinite(values.astype(np.float32, copy=False))
        if finite.all():
            return values
        self.reject(
            ~finite.all(axis=1) & ~excused,
            name,
            lambda row: cells.fault(array[row : row + 1], values.shape[1]),
        )
        return np.where(finite, values, 0)

    def scalar(self, name: str, truths: bool = False) -> np.ndarray:
        """A column of numbers that only a state-only row may leave empty."""
        array = self.column(name)
        if truths or cells.holds_truths(array):
            array = cells.truths_as_numbers(array)
        return self.finite(cells.numbers(array), name, array, excused=~self.acted)[:, 0]

    def reject(self, where: np.ndarray, name: str, cause: str | Callable[[int], str]) -> None:
        for row in np.flatnonzero(where & ~self.bad)[:FAULTS_SHOWN].tolist():
            self.faults.append((row, name, cause if isinstance(cause, str) else cause(row)))
        self.bad |= where
