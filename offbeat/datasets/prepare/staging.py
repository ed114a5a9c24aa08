"""First step of preparing: read each run of the log's files once, into a scratch file."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from offbeat.datasets.columns import offering
from offbeat.datasets.columns.decoder import Decoder
from offbeat.datasets.columns.layout import FILE_COLUMN, ColumnLayout, find_column
from offbeat.datasets.columns.rows import FAULTS_SHOWN, Fault
from offbeat.datasets.options import DataOptions
from offbeat.datasets.readers import base, reader_for
from offbeat.datasets.readers.base import (
    PART_BYTES,
    WARNING_MARK,
    Hints,
    Part,
    Reader,
    SourceFile,
    decoding,
)
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.sources import Listing
from offbeat.errors import InputError, printable


@dataclass(frozen=True)
class Piece:
    """A part of a file, with what it takes to read it."""

    reader: Reader
    part: Part
    constants: dict[str, str | None]  # columns that the file's folder names give

    def tables(self, layout: ColumnLayout | None = None) -> Iterator[pa.Table]:
        """With a layout, the columns that it ignores may be left out."""
        for table in self.reader.read(self.part, layout):
            for name, value in self.constants.items():
                if name not in table.column_names:
                    constant = pa.repeat(pa.scalar(value, pa.string()), len(table))
                    table = table.append_column(name, constant)
            if len(table):
                yield self.with_absent(table, layout.stored_columns) if layout else table

    def with_absent(self, table: pa.Table, names: Iterable[str]) -> pa.Table:
        """In a sparse format, a column that no row of this table fills is an empty one."""
        for name in names if self.reader.sparse else ():
            if find_column(table, name) is None:
                table = table.append_column(name, pa.nulls(len(table)))
        return table


@dataclass(frozen=True)
class Run:
    """Consecutive rows of the log, decoded into one scratch file."""

    place: Place
    decoded: Decoder
    files: list[tuple[str, int]]  # name and number of rows, in order
    warnings: set[str] = field(default_factory=set)  # the reader's

    @property
    def rows(self) -> int:
        return self.decoded.rows

    def read(self) -> pa.Table:
        return self.place.read_table()


def pieces_of(file: SourceFile, constants: dict[str, str | None]) -> list[Piece]:
    reader = reader_for(file)
    return [Piece(reader, part, constants) for part in reader.parts(file)]


def pieces_in(files: Listing, options: DataOptions) -> list[Piece]:
    hints = Hints(options.names, options.encoding, options.axes, options.rules)
    return [
        piece
        for file in files.files
        for piece in pieces_of(replace(file, hints=hints), files.partitions.get(file.path, {}))
    ]


def group_pieces(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Neighbouring pieces put together until they are worth a task."""
    return list(base.runs(pieces, lambda piece: piece.part.size, PART_BYTES // 2))


def stage(layout: ColumnLayout, scratch: Place, task: tuple[int, list[Piece]]) -> list[Run]:
    """Decode the pieces. A file that cannot be cut still comes out as runs of bounded size."""
    number, pieces = task
    runs: list[Run] = []
    size = 2 * PART_BYTES
    with ExitStack() as open_files:
        for piece in pieces:
            name = piece.part.file.name
            for table, kept, said in _shaped(layout, piece):
                if is_new := size >= 2 * PART_BYTES:
                    open_files.close()
                    runs.append(Run(scratch / f"run-{number}-{len(runs)}", Decoder(layout), []))
                with decoding(name, piece.reader.name):
                    decoded = runs[-1].decoded.decode(table, name, kept)
                if is_new:
                    file = open_files.enter_context(runs[-1].place.writer())
                    writer = open_files.enter_context(pa.ipc.new_file(file, decoded.schema))
                    size = 0
                writer.write(decoded)
                runs[-1].files.append((name, len(table)))
                runs[-1].warnings.update(said)
                size += decoded.nbytes
    return runs


def warnings_in(table: pa.Table) -> list[str]:
    said = (table.schema.metadata or {}).get(WARNING_MARK)
    return [printable(said.decode(errors="replace"), 1000)] if said else []


def _shaped(
    layout: ColumnLayout, piece: Piece
) -> Iterator[tuple[pa.Table, np.ndarray | None, list[str]]]:
    """Tables that are ready to decode, the rows that --where keeps, and the reader's warnings."""
    file = piece.part.file
    for stored in piece.tables(layout):
        with decoding(file.name, piece.reader.name):
            table, kept = (
                layout.deriver.apply(stored, file.name) if layout.deriver else (stored, None)
            )
            if layout.options.episode_per_file:
                table = table.append_column(FILE_COLUMN, pa.repeat(file.label or "0", len(table)))
            table = layout.shaped(table)
            spans = offering.spans(layout.candidates, table) if layout.candidates else [slice(None)]
        for span in spans:
            yield table[span], None if kept is None else kept[span], warnings_in(stored)


class Locator:
    """Turns a row's number in the whole log back into its file and row."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.file_names: list[str] = []
        self.file_first_rows: list[int] = []
        self.run_first_rows: list[int] = []
        self.rows = 0
        for run in runs:
            self.run_first_rows.append(self.rows)
            for name, rows in run.files:
                if self.file_names[-1:] != [name]:
                    self.file_names.append(name)
                    self.file_first_rows.append(self.rows)
                self.rows += rows

    def place(self, row: int) -> str:
        index = bisect_right(self.file_first_rows, row) - 1
        return f"{self.file_names[index]}, row {row - self.file_first_rows[index]}"

    def describe(self, fault: Fault) -> str:
        column = f", column {printable(fault.column)}" if fault.column else ""
        return f"{self.place(fault.row)}{column}: {fault.cause}"

    def refusal(self, faults: Sequence[Fault], total: int, hint: str = "") -> InputError:
        lines = [self.describe(fault) for fault in sorted(faults)[:FAULTS_SHOWN]]
        if total > len(lines):
            lines.append(f"and {total - len(lines):,} more bad rows")
        advice = (
            "Data rows count from 0. Mend the log, or leave out "
            "the episodes with bad rows with --on-bad-rows drop-episode." + hint
        )
        if total == 1:
            return InputError(f"{lines[0]}. {advice}")
        return InputError("\n  ".join([f"The log has {total:,} bad rows:", *lines]) + f"\n{advice}")
