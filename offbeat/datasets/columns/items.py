"""The table of --action-features: every item's features, by its id."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import pyarrow as pa

from offbeat.core.offers import keys_of
from offbeat.core.spaces import Field, ItemTable, field_offsets
from offbeat.datasets import limits
from offbeat.datasets.columns import cells
from offbeat.datasets.columns.features import Coder, Leaves, Spelled, find_leaf, numbers_of
from offbeat.datasets.columns.lists import leaves_of
from offbeat.datasets.readers import reader_for
from offbeat.datasets.readers.base import FAULT_COLUMN, Hints, decoding
from offbeat.datasets.readers.filesystems import files_at
from offbeat.datasets.roles import is_row_number, plain
from offbeat.errors import InputError, listing, printable

_UNTYPED = ("CSV", "Excel")  # formats in which 7 and "7" look alike


@dataclass(frozen=True)
class Items:
    """An `ItemTable` as arrays."""

    ids: pa.Array  # as text
    fields: tuple[str, ...]
    values: np.ndarray
    are_whole: bool

    @cached_property
    def keys(self) -> np.ndarray:
        return keys_of(self.ids.to_pylist())

    def table(self) -> ItemTable:
        ids = self.ids.cast(pa.int64()) if self.are_whole else self.ids
        values = pa.array(self.values.ravel(), from_pandas=True)
        return ItemTable(tuple(ids.to_pylist()), self.fields, tuple(values.to_pylist()))


@lru_cache(maxsize=1)
def items_of(table: ItemTable) -> Items:
    values = np.array(table.values, np.float32).reshape(len(table.ids), -1)
    ids = pa.array(map(str, table.ids), pa.string())
    return Items(ids, table.fields, values, isinstance(table.ids[0], int))


@dataclass(frozen=True)
class ItemFile:
    """The table's cells, before it is known what they are to be read as."""

    name: str
    id_name: str
    ids: Spelled
    are_whole: bool
    leaves: Leaves  # but for the id

    @classmethod
    def read(cls, path: str, id_names: Sequence[str], hints: Hints) -> Self:
        """The first of `id_names` that is a column holds the ids."""
        name, leaves, format = _cells_in(path, hints)
        key = next(filter(None, (find_leaf(leaves, each) for each in id_names)), None)
        if key is None:
            raise InputError(
                f"{name}: --action-features needs the items' ids in a column that is named like "
                f"the action's, {printable(id_names[0])}, but its columns are "
                f"{listing(map('.'.join, leaves))}. Rename it, or name the action likewise with "
                "--derive and --column action=NAME."
            )
        with decoding(name, "a table of items"):
            ids = Spelled.of(stored := leaves.pop(key))
        repeats = ids.indices != np.arange(len(stored))
        if len(wrong := np.flatnonzero(repeats | ids.blank)):
            row = int(wrong[0])
            cause = cells.EMPTY if ids.blank[row] else f"the id {ids.shown(row)} is repeated"
            raise _bad_row(name, row, ".".join(key), cause)
        are_whole = ids.are_whole and (format in _UNTYPED or not cells.is_text(stored))
        return cls(name, ".".join(key), ids, are_whole, leaves)

    def items(self, fields: tuple[Field, ...], id_name: str, coder: Coder) -> Items:
        """With those of the fields that it has."""
        count, width = len(self.ids.indices), sum(field.size for field in fields)
        if count * width > limits.ITEM_NUMBERS:
            raise InputError(
                f"{self.name}: {count:,} items of {width:,} numbers are more than the limit of "
                f"{limits.ITEM_NUMBERS:,} numbers, since a policy carries the table. List the "
                "features in the candidates' structs, or leave some out with --ignore-features."
            )
        values, given = np.zeros((count, width), np.float32), []
        for field, at in zip(fields, field_offsets(fields), strict=True):
            keys = find_leaf(self.leaves, field.name)
            if field.name == id_name:
                values[:, at] = coder(field, self.ids)
            elif keys is None:
                continue
            elif field.categories is not None:
                with decoding(self.name, "a table of items"):
                    values[:, at] = coder(field, Spelled.of(self.leaves[keys]))
            else:
                values[:, at : at + field.size], is_odd = numbers_of(field, self.leaves[keys])
                for row in np.flatnonzero(is_odd)[:1].tolist():
                    cause = cells.fault(self.leaves[keys][row : row + 1], field.size)
                    raise _bad_row(self.name, row, field.name, cause)
            given.append(field.name)
        return Items(self.ids.words, tuple(given), values, self.are_whole)


def _bad_row(file: str, row: int, column: str, cause: str) -> InputError:
    where = f", column {printable(column)}" * bool(column)
    return InputError(f"{file}, row {row}{where}: {cause}. Data rows count from 0.")


def _cells_in(path: str, hints: Hints) -> tuple[str, Leaves, str]:
    name, files = files_at(path)
    tables: list[pa.Table] = []
    for file in (replace(each, hints=hints) for each in files):
        reader = reader_for(file)
        for table in (each for part in reader.parts(file) for each in reader.read(part)):
            tables += [table] if len(table) else []
            if sum(map(len, tables)) > limits.ITEMS:
                raise InputError(
                    f"{name}: more than the limit of {limits.ITEMS:,} items, since a policy "
                    "carries the table. List the features in the candidates' structs, which may "
                    "have any number of ids."
                )
    if not tables:
        raise InputError(f"{name}: the table of --action-features is empty: it has zero rows.")
    with decoding(name, "a table of items"):
        table = pa.concat_tables(tables, promote_options="permissive")
        columns = dict(zip(table.column_names, map(cells.unwrapped, table.columns), strict=True))
        if len(columns) < table.num_columns:
            raise ValueError("several columns have the same name")
        if (causes := columns.pop(FAULT_COLUMN, None)) is not None:
            for row in np.flatnonzero(~cells.absent(causes))[:1].tolist():
                raise _bad_row(name, row, "", causes[row].as_py())
        leaves = {
            keys: leaf
            for column, array in columns.items()
            if plain(column) and not is_row_number(column)
            for keys, leaf in leaves_of(array, (column,))
        }
    return name, leaves, reader.name
