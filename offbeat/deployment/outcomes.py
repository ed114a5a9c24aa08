"""A server's decisions, joined with the outcomes that came later."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from offbeat.core.distributions import Distributions
from offbeat.core.spaces import MASK_KEY, field_offsets
from offbeat.datasets.columns import cells
from offbeat.datasets.columns.paths import find_column
from offbeat.datasets.columns.rows import hashed
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.staging import pieces_in, warnings_in
from offbeat.datasets.readers.base import FAULT_COLUMN, decoding
from offbeat.datasets.storage.sources import list_files
from offbeat.deployment.output import common_schema, conformed, new_table, parts_of
from offbeat.errors import InputError, MissingColumn, listing, printable
from offbeat.policy.storage import folder_of, run_holding
from offbeat.tracking.run_files import RunFiles

logger = logging.getLogger(__name__)

_NO_KEY = np.uint64(0)  # for a row whose key is empty
_SERVED_NAMES = {"episode": "episode_id", "step": "step", "mask": MASK_KEY}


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
    like: str | None = None,
) -> dict[str, Any]:
    """Write each decision with its outcome's columns. The outcomes are held in memory.

    A decision with no outcome is an error, unless `missing` gives the values of some columns; the
    others are then empty. So are several outcomes, unless some columns are `summed` or the `last`
    counts. With `like`, a run, the server's columns get the names that they have in its log.
    """
    target, key = new_table(out), DataOptions(names=on).names  # type: ignore[arg-type]
    if not key:
        raise InputError("--on needs the name of a column.")
    names = _record_of(like) if like else None
    known = _Outcomes(_Rows(outcomes, key, encoding), summed, last, missing)
    rows, is_used = _Rows(decisions, key), np.zeros(len(known.keys), bool)
    without, first_without, added = 0, 0, dict[str, None]()
    with parts_of(target) as draft:
        for number, (table, keys) in enumerate(rows):
            at = np.searchsorted(known.keys, keys)
            is_found = np.append(known.keys, np.uint64(0))[at] == keys
            is_found &= keys != _NO_KEY
            is_used[at[is_found]] = True
            if not without and not is_found.all():
                first_without = rows.count + int(is_found.argmin())
            without += int((~is_found).sum())
            table = _renamed(table, names) if names else table
            own = known.table.take(np.where(is_found, at, len(known.keys)))
            for name in (each for each in own.column_names if find_column(table, each) is None):
                table, added[name] = table.append_column(name, own[name]), None
            with (draft / f"part-{number:05d}.parquet").writer() as file:
                pq.write_table(table, file)
        if not rows.count:
            raise InputError(f"{rows.name}: the table is empty: it has zero rows.")
        if without and (missing is None or (without == rows.count and len(known.keys))):
            advice = (
                "Wait for them, or say what none means, as with --missing reward=0. With "
                "--missing empty, training can leave out their episodes."
            )
            raise InputError(
                f"{rows.place(first_without)}: this decision has no outcome, and {without:,} of "
                f"{rows.count:,} have none. "
                + (
                    advice
                    if without < rows.count or not len(known.keys)
                    else "Are these the same day's?"
                )
            )
        if not added:
            raise InputError(f"{listing(outcomes, 3, 300)}: it adds no column to the decisions.")
    if both := [name for name in known.table.column_names if name not in added]:
        logger.warning("Both have %s, and the decisions' own is kept.", listing(both))
    if unused := int((~is_used).sum()) + known.keyless:
        logger.warning("%s outcomes are of none of these decisions.", f"{unused:,}")
    counts = {"rows": rows.count, "without_outcome": without, "unused_outcomes": unused}
    return {"out": target.name, "columns": list(added)} | counts


class _Rows:
    """A table's parts, each with the hashes of its rows' keys."""

    def __init__(
        self, sources: Sequence[str], key: Sequence[str], encoding: str | None = None
    ) -> None:
        self.key, self.count, self._firsts = key, 0, dict[str, int]()
        self.name = listing(sources, 3, 300)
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

    def place(self, row: int) -> str:
        file = [name for name, first in self._firsts.items() if first <= row][-1]
        return f"{file}, row {row - self._firsts[file]}"

    def _keys(self, table: pa.Table, file: str) -> np.ndarray:
        parts = [cells.texts(cells.unwrapped(table[_position(table, n, file)])) for n in self.key]
        joined = pc.binary_join_element_wise(*parts, "|", null_handling="replace")
        is_empty = np.logical_or.reduce(list(map(cells.absent, parts)))
        return np.where(is_empty, _NO_KEY, hashed(joined.to_numpy(zero_copy_only=False)))


class _Outcomes:
    """A row for each of the sorted `keys`, and then one for a decision that has none."""

    def __init__(
        self, rows: _Rows, summed: Sequence[str], last: bool, missing: Mapping[str, Any] | None
    ) -> None:
        missing, file = missing or {}, rows.name
        blank = pa.table(
            {name: pa.nulls(0, pa.string()) for name in (*rows.key, *summed, *missing)}
        )
        tables, key_parts = zip(*(list(rows) or [(blank, np.zeros(0, np.uint64))]), strict=True)
        schema, keys = common_schema([each.schema for each in tables]), np.concatenate(key_parts)
        table = pa.concat_tables(conformed(each, schema) for each in tables)
        numbers, self.keyless = np.flatnonzero(keys != _NO_KEY), int((keys == _NO_KEY).sum())
        table, keys = table.take(numbers), keys[numbers]
        self.keys, from_end, groups = np.unique(keys[::-1], return_index=True, return_inverse=True)
        lasts = len(keys) - 1 - from_end
        if len(self.keys) < len(keys) and not (summed or last):
            row = int(numbers[np.setdiff1d(np.arange(len(keys)), lasts)[0]])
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
                raise InputError(f"{rows.place(numbers[row])}, column {printable(name)}: {cause}.")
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
    if cells.holds_truths(array) and str(value).lower() not in ("true", "false"):
        array = pa.array(cells.numbers(cells.truths_as_numbers(array))[:, 0], from_pandas=True)
    try:
        return pa.concat_arrays([array, pa.array([str(value)]).cast(array.type)])
    except pa.ArrowException:
        return pa.concat_arrays([cells.texts(array).cast(pa.string()), pa.array([str(value)])])


def _record_of(policy: str) -> Distributions:
    run = run_holding(folder_of(policy))
    if not (run and (record := RunFiles(run).distributions())):
        raise InputError(f"--like {printable(policy)}: name a run that has a distributions.json.")
    return record


def _renamed(table: pa.Table, record: Distributions) -> pa.Table:
    """A name that the table has already, as an observation's, is left to that."""
    columns, roles = dict(zip(table.column_names, table.columns, strict=True)), record.roles
    served = _SERVED_NAMES | dict.fromkeys(("propensity", "log_propensity"), "log_propensity")
    for role, old in served.items():
        if old in columns and len(names := roles.get(role, ())) == 1 and names[0] not in columns:
            values = columns.pop(old)
            is_plain = role != "propensity"
            columns[names[0]] = (
                values if is_plain else np.exp(cells.numbers(cells.unwrapped(values))[:, 0])
            )
    fields = record.action
    if "action" in columns and not any(f.keys or f.column in columns for f in fields):
        actions = columns.pop("action")
        flat = np.array(actions.to_pylist(), object).reshape(len(table), -1)
        for field, at in zip(fields, field_offsets(fields), strict=True):
            values = flat[:, at : at + field.size].reshape(-1, *field.shape)
            columns[field.column] = pa.array(values.tolist())
    return pa.table(columns)


def _position(table: pa.Table, name: str, file: str) -> int:
    if (position := find_column(table, name)) is None:
        raise MissingColumn(
            f"{file}: there is no column {printable(name)}, only {listing(table.column_names)}."
        )
    return position
