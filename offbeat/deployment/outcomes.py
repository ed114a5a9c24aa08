"""A server's decisions, joined with the outcomes that came later."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from offbeat.datasets.columns import cells
from offbeat.datasets.columns.paths import find_column
from offbeat.datasets.columns.rows import hashed
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.staging import pieces_in, warnings_in
from offbeat.datasets.readers.base import FAULT_COLUMN, decoding
from offbeat.datasets.storage.sources import list_files
from offbeat.deployment.output import common_schema, conformed, new_table, parts_of
from offbeat.errors import InputError, MissingColumn, listing, printable

logger = logging.getLogger(__name__)


def join(
    decisions: Sequence[str],
    outcomes: Sequence[str],
    out: str,
    *,
    on: str | Sequence[str] = "decision_id",
    missing: Mapping[str, Any] | None = None,
    summed: Sequence[str] = (),
    last: bool = False,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Write each decision with its outcome's columns. The outcomes are held in memory.

    A decision with no outcome is an error, unless `missing` gives the values of some columns; the
    others are then empty. So are several outcomes, unless some columns are `summed` or the `last`
    counts.
    """
    target, key = new_table(out), DataOptions(names=on).names  # type: ignore[arg-type]
    if not key:
        raise InputError("--on needs the name of a column.")
    known = _Outcomes(_Rows(outcomes, key, encoding), summed, last, missing or {})
    rows, is_used = _Rows(decisions, key), np.zeros(len(known.keys), bool)
    without, first_without, added = 0, 0, dict[str, None]()
    with parts_of(target) as draft:
        for number, (table, keys) in enumerate(rows):
            at = np.searchsorted(known.keys, keys).clip(max=len(known.keys) - 1)
            is_found = known.keys[at] == keys
            is_used[at[is_found]] = True
            if not without and not is_found.all():
                first_without = rows.count + int(is_found.argmin())
            without += int((~is_found).sum())
            own = known.table.take(np.where(is_found, at, len(known.keys)))
            for name in (each for each in own.column_names if find_column(table, each) is None):
                table, added[name] = table.append_column(name, own[name]), None
            with (draft / f"part-{number:05d}.parquet").writer() as file:
                pq.write_table(table, file)
        if without == rows.count or (without and missing is None):
            advice = (
                "Wait for them, or say what none means, as with --missing reward=0. With "
                "--missing empty, training can leave out their episodes."
            )
            raise InputError(
                f"{rows.place(first_without)}: this decision has no outcome, and {without:,} of "
                f"{rows.count:,} have none. "
                + (advice if without < rows.count else "Are these the same day's?")
            )
        if not added:
            raise InputError(f"{listing(outcomes, 3, 300)}: it adds no column to the decisions.")
    if both := [name for name in known.table.column_names if name not in added]:
        logger.warning("Both have %s, and the decisions' own is kept.", listing(both))
    if unused := int((~is_used).sum()):
        logger.warning("%s outcomes are of none of these decisions.", f"{unused:,}")
    counts = {"rows": rows.count, "without_outcome": without, "unused_outcomes": unused}
    return {"out": target.name, "columns": list(added)} | counts


class _Rows:
    """A table's parts, each with the hashes of its rows' keys."""

    def __init__(
        self, sources: Sequence[str], key: Sequence[str], encoding: str | None = None
    ) -> None:
        self.key, self.count, self._firsts = key, 0, dict[str, int]()
        self._name = listing(sources, 3, 300)
        self._pieces = pieces_in(list_files(sources), DataOptions(encoding=encoding))

    def __iter__(self) -> Iterator[tuple[pa.Table, np.ndarray]]:
        for piece in self._pieces:
            self._firsts.setdefault(file := piece.part.file.name, self.count)
            for table in piece.tables():
                for warning in warnings_in(table) if self.count == self._firsts[file] else ():
                    logger.warning("%s", warning)
                if FAULT_COLUMN in table.column_names:
                    causes, table = table[FAULT_COLUMN], table.drop_columns(FAULT_COLUMN)
                    if (is_bad := ~cells.absent(causes)).any():
                        row = int(is_bad.argmax())
                        raise InputError(f"{self.place(self.count + row)}: {causes[row].as_py()}.")
                with decoding(file, piece.reader.name):
                    keys = self._keys(table, file)
                yield table, keys
                self.count += len(table)
        if not self.count:
            raise InputError(f"{self._name}: the table is empty: it has zero rows.")

    def place(self, row: int) -> str:
        file = [name for name, first in self._firsts.items() if first <= row][-1]
        return f"{file}, row {row - self._firsts[file]}"

    def _keys(self, table: pa.Table, file: str) -> np.ndarray:
        parts = []
        for name in self.key:
            parts.append(cells.texts(cells.unwrapped(table[_position(table, name, file)])))
            if (is_empty := cells.absent(parts[-1])).any():
                row = self.count + int(is_empty.argmax())
                raise InputError(f"{self.place(row)}, column {printable(name)}: {cells.EMPTY}.")
        return hashed(pc.binary_join_element_wise(*parts, "|").to_numpy(zero_copy_only=False))


class _Outcomes:
    """A row for each of the sorted `keys`, and then one for a decision that has none."""

    def __init__(
        self, rows: _Rows, summed: Sequence[str], last: bool, missing: Mapping[str, Any]
    ) -> None:
        tables, key_parts = zip(*rows, strict=True)
        schema, file = common_schema([each.schema for each in tables]), "The outcomes"
        table, keys = (
            pa.concat_tables(conformed(t, schema) for t in tables),
            np.concatenate(key_parts),
        )
        self.keys, from_end, groups = np.unique(keys[::-1], return_index=True, return_inverse=True)
        lasts = len(keys) - 1 - from_end
        if len(self.keys) < len(keys) and not (summed or last):
            row = int(np.setdiff1d(np.arange(len(keys)), lasts)[0])
            raise InputError(
                f"{rows.place(row)}: a later outcome has the same {listing(rows.key)}, and "
                f"{len(keys) - len(self.keys):,} repeat another's. Pass --sum NAME to add up a "
                "column, or --last."
            )
        columns = dict(zip(table.column_names, table.take(lasts).columns, strict=True))
        for name in (table.column_names[_position(table, each, file)] for each in summed):
            array = cells.unwrapped(table[name])
            values = cells.numbers(cells.truths_as_numbers(array))[:, 0]
            if (is_bad := ~np.isfinite(values)).any():
                row = int(is_bad.argmax())
                cause = cells.fault(array[row : row + 1], 1)
                raise InputError(f"{rows.place(row)}, column {printable(name)}: {cause}.")
            columns[name] = pa.chunked_array([np.bincount(groups[::-1], values)])
        given = {table.column_names[_position(table, n, file)]: v for n, v in missing.items()}
        for name in {table.column_names[_position(table, each, file)] for each in rows.key}:
            del columns[name]
        self.table = pa.table({n: _with_last(each, given.get(n)) for n, each in columns.items()})


def _with_last(column: pa.ChunkedArray, value: Any) -> pa.Array:
    """A value that the column's type cannot hold makes it one of text, which is read as well."""
    array = cells.unwrapped(column)
    if value is None:
        return pa.concat_arrays([array, pa.nulls(1, array.type)])
    try:
        return pa.concat_arrays([array, pa.array([str(value)]).cast(array.type)])
    except pa.ArrowException:
        return pa.concat_arrays([cells.texts(array).cast(pa.string()), pa.array([str(value)])])


def _position(table: pa.Table, name: str, file: str) -> int:
    if (position := find_column(table, name)) is None:
        raise MissingColumn(
            f"{file}: there is no column {printable(name)}, only {listing(table.column_names)}."
        )
    return position
