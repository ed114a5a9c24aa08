"""A table's own columns, for a written policy, which has no training log to read them by."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from offbeat.core.spaces import Field
from offbeat.datasets.columns import cells, paths
from offbeat.datasets.columns.deriving import Deriver
from offbeat.datasets.columns.fields import tensor_shape
from offbeat.datasets.columns.rows import CheckedTable
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.staging import Piece
from offbeat.datasets.readers.base import FAULT_COLUMN
from offbeat.datasets.roles import matching
from offbeat.errors import InputError, listing, printable
from offbeat.policy.written.columns import Columns, shortest_decimals
from offbeat.policy.written.kinds import Function, WrittenPolicy

_NARROW = ". If the function does not need the column, name those it does with --column obs=A,B"


@dataclass(frozen=True)
class PlainReading:
    fields: dict[str, Field | None]  # None for a column that is empty in the first rows
    deriver: Deriver | None
    options: DataOptions
    advice: str  # after the cause of a fault

    @classmethod
    def of(cls, policy: WrittenPolicy, options: DataOptions, sample: pa.Table, file: str) -> Self:
        """It offers every column, or those of --column obs, with nested ones as a.b."""
        if options.shift:
            raise InputError(
                f"predict takes each row alone, so it cannot shift {listing(options.shift)}. "
                "The table has to hold the shifted values."
            )
        deriver = None
        if options.derive or options.where:
            deriver = Deriver.of(sample, options.derive, options.where, file)
            sample, _ = deriver.apply(sample, file)
        roots = [name for name in sample.column_names if name != FAULT_COLUMN]
        if patterns := options.columns.get("obs"):
            spelled = paths.spelled_out({"obs": patterns}, sample, file)["obs"]
            stored = paths.with_columns(sample, spelled).column_names
            roots = [n.removeprefix("-") for n in matching(spelled, stored, "--column obs", file)]
        else:
            policy.advice = ""
        names = [
            ".".join((root, *keys))
            for root in roots
            for keys, _ in cells.leaves(_column(sample, root, file))
        ]
        fields = {name: _field(sample, name, options, file) for name in policy.reads(names)}
        advice = _NARROW if isinstance(policy, Function) and not patterns else ""
        return cls(fields, deriver, options, advice)

    def read(self, table: pa.Table, piece: Piece) -> tuple[CheckedTable, Columns]:
        """The faults of the rows, those that --where leaves out, and the others' columns."""
        file, kept = piece.part.file.name, None
        if self.deriver:
            table, kept = self.deriver.apply(piece.with_absent(table, self.deriver.inputs), file)
        table = piece.with_absent(paths.with_columns(table, self.fields), self.fields)
        source, columns = CheckedTable(table, file, ()), {}
        source.take_verdicts(table, kept)
        for name, known in self.fields.items():
            field = known or _field(table, name, self.options, file) or Field(name)
            columns[name] = self._values(source, field, _column(table, name, file))[~source.unread]
        return source, columns

    def _values(self, source: CheckedTable, field: Field, array: pa.Array) -> np.ndarray:
        if field.categories is not None:
            return np.array(cells.texts(array).to_pylist(), object)
        array = cells.without_missing_words(array)
        array = cells.truths_as_numbers(array) if field.boolean else array
        values = cells.numbers(array, field.size)
        is_bad = np.isnan(values).any(axis=1) & ~cells.only_lacks_values(array, values)
        source.reject(
            is_bad, field.name, lambda row: cells.fault(array[row:][:1], field.size) + self.advice
        )
        values = values.reshape(len(values), *field.shape)
        if field.boolean:
            return np.ma.masked_array(values != 0, np.isnan(values))
        kind = array.type
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        return shortest_decimals(values.astype(np.float32)) if kind == pa.float32() else values


def _column(table: pa.Table, name: str, file: str) -> pa.Array:
    table = paths.with_columns(table, [name])
    if (position := paths.find_column(table, name)) is None:
        raise InputError(f"{file}: it lacks the column {printable(name)}, which the policy reads.")
    return cells.unwrapped(table[position])


def _field(table: pa.Table, name: str, options: DataOptions, file: str) -> Field | None:
    array = _column(table, name, file)
    known = cells.without_missing_words(array)
    is_other = pa.types.is_temporal(array.type) or pa.types.is_binary(array.type)
    if name in options.categorical or is_other or cells.holds_categories(known):
        return Field(name, categories=())
    if known.null_count == len(known):
        return None
    field = Field(name, cells.cell_shape(known), boolean=cells.holds_truths(known))
    if name not in table.column_names:
        return field
    return replace(field, shape=tensor_shape(table.field(name), field.shape))
