"""The uniform table that every log is turned into before its episodes are put together.

Columns: `obs`, `action`, `reward` and `flags`; where the log has them, `next_obs`, `episode_id`
with its hash `key`, `order`, `time`, `log_propensity`, `weight`, and `pixels` and `mask` with their
`next_` forms; `group` and the kept columns; and later `row`, the row's number in the whole log.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from offbeat.core.spaces import Field
from offbeat.datasets.columns import cells
from offbeat.datasets.columns.paths import find_column
from offbeat.datasets.readers.base import FAULT_COLUMN
from offbeat.datasets.readers.tensors import to_arrow as to_arrow
from offbeat.errors import InputError, listing, printable

# Bits of the `flags` column.
TERMINATED, TRUNCATED, DONE, START, NO_ACTION, NO_NEXT_OBS, BAD = (1 << bit for bit in range(7))
UNPLACED = 1 << 7  # a bad row that was sorted last for want of a step or time
LEFT_OUT = 1 << 8  # by --where, or as a row of zeros
IDLE = 1 << 9  # its action is 0, as a placeholder is
AFTER_END = 1 << 10  # the row before it in the file has an end flag
CONTINUES = 1 << 11  # its observation is the next observation of an end
BLANK_ACTION, BLANK_REWARD = 1 << 12, 1 << 13  # an empty cell, which --shift may yet replace
UNFIT = 1 << 14  # once shifted, it has no reward, or an action that its mask forbids
ZEROS = 1 << 15  # every value in it is 0
Flags = np.uint16
END_ROLES = ("terminated", "truncated", "done")
ENDED = TERMINATED | TRUNCATED | DONE
FAULTS_SHOWN = 10


@dataclass(frozen=True, order=True)
class Fault:
    """Something wrong with one cell."""

    row: int
    column: str
    cause: str


def has(flags: np.ndarray, bits: int) -> np.ndarray:
    return (flags & bits) != 0


def with_flag(table: pa.Table, bit: int, where: np.ndarray) -> pa.Table:
    return with_values(table, flags=to_numpy(table["flags"]) | where * Flags(bit))


def with_values(table: pa.Table, **columns: np.ndarray) -> pa.Table:
    """The table with these columns replaced or added."""
    present = dict(zip(table.column_names, table.columns, strict=True))
    return pa.table(present | {name: to_arrow(values) for name, values in columns.items()})


def blanked(table: pa.Table, where: np.ndarray) -> pa.Table:
    """These rows keep their numbers, but reach no episode and cut none."""
    changed = {"flags": np.where(where, Flags(LEFT_OUT | NO_ACTION), to_numpy(table["flags"]))}
    if "order" in table.column_names:
        changed["order"] = np.where(where, np.inf, to_numpy(table["order"]))
    return with_values(table, **changed)


def chain_breaks(table: pa.Table) -> np.ndarray:
    """The rows whose observation is not the next observation that the row before them logs."""
    breaks = np.zeros(len(table), bool)
    for name in ("obs", "pixels"):
        if f"next_{name}" in table.column_names:
            expected, found = to_numpy(table[f"next_{name}"])[:-1], to_numpy(table[name])[1:]
            breaks[1:] |= differ(expected, found)
    breaks[1:] &= ~has(to_numpy(table["flags"])[:-1], NO_NEXT_OBS)
    return breaks


def differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row, by more than rounding."""
    unequal = (first != second).any(axis=1)
    if first.dtype.kind == "f":
        close = np.isclose(first[unequal], second[unequal], 1e-4, 1e-6, equal_nan=True)
        unequal[unequal] = ~close.all(axis=1)
    return unequal


def episode_starts(flags: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
    """Which of these ordered rows begin an episode. Each answer rests on the two rows before it."""
    ended, state_only = has(flags, ENDED), has(flags, NO_ACTION)
    placed = ~has(flags, UNPLACED)
    starts = has(flags, START) & placed
    if keys is not None:
        starts[1:] |= keys[1:] != keys[:-1]
    # A state-only row after a flagged step is that episode's final observation.
    trailing = np.zeros(len(flags), bool)
    trailing[1:] = state_only[1:] & ~starts[1:] & ended[:-1] & ~state_only[:-1]
    starts[1:] |= (ended | trailing)[:-1] & ~trailing[1:] & placed[1:]
    starts[:1] = True
    return starts


def misplaced_gaps(flags: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Rows that lack an action or a next observation although their episode goes on."""
    goes_on = np.append(~starts[1:], False)
    acts_again = goes_on & ~np.append(has(flags[1:], NO_ACTION), False)
    return (has(flags, NO_ACTION) & goes_on) | (has(flags, NO_NEXT_OBS) & acts_again)


def hashed(values: np.ndarray) -> np.ndarray:
    """Well-mixed 64-bit keys, the same in every process."""
    from pandas.util import hash_array

    return hash_array(values, categorize=False)


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """The inverse of `to_arrow`; read-only where no copy is needed."""
    array = column
    if isinstance(column, pa.ChunkedArray):
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(array, pa.FixedSizeListArray):
        return to_numpy(array.flatten()).reshape(len(array), array.type.list_size)
    return array.to_numpy(zero_copy_only=False)


class CheckedTable:
    """`fields` are all that the log has; any other key in their columns is a fault."""

    def __init__(self, table: pa.Table, file: str, fields: tuple[Field, ...]) -> None:
        self.table, self.file = table, file
        self._known = {(field.column, field.keys) for field in fields}
        self.acted = np.ones(len(table), bool)
        self.bad = np.zeros(len(table), bool)
        self.unread = np.zeros(len(table), bool)  # rows whose cells may hold anything
        self.faults: list[tuple[int, str, str]] = []
        self.codes: list[tuple[tuple[str, int], np.ndarray]] = []  # of each field of categories

    def take_verdicts(self, table: pa.Table, kept: np.ndarray | None) -> None:
        """Those already passed: the rows that --where keeps, and the faults marked in `table`."""
        if kept is not None:
            self.unread = ~kept
        if FAULT_COLUMN in table.column_names:
            causes = table[FAULT_COLUMN]
            self.reject(~cells.absent(causes), "", lambda row: causes[row].as_py())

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
            cause = "the cell is no map, unlike the log's first rows"
            if keys:
                cause = f"the key {listing(keys)} is not in most of the log's first rows"
            self.reject(~cells.absent(array), name, cause)
        return arrays

    def finite(
        self, values: np.ndarray, name: str, array: pa.Array, excused: np.ndarray
    ) -> np.ndarray:
        """`values` with zeros where a cell was bad, which is noted unless the row is excused."""
        with np.errstate(over="ignore"):
            finite = np.isfinite(values.astype(np.float32, copy=False))
        if finite.all():
            return values
        bad = ~finite.all(axis=1) & ~excused
        self.reject(bad, name, lambda row: cells.fault(array[row : row + 1], values.shape[1]))
        return np.where(finite, values, 0)

    def scalar(self, name: str, truths: bool = False) -> np.ndarray:
        """A column of numbers that only a state-only row may leave empty."""
        array = self.column(name)
        if truths or cells.holds_truths(array):
            array = cells.truths_as_numbers(array)
        return self.finite(cells.numbers(array), name, array, excused=~self.acted)[:, 0]

    def reject(self, where: np.ndarray, name: str, cause: str | Callable[[int], str]) -> None:
        where = where & ~self.unread
        for row in np.flatnonzero(where & ~self.bad)[:FAULTS_SHOWN].tolist():
            self.faults.append((row, name, cause if isinstance(cause, str) else cause(row)))
        self.bad |= where
