"""CSV and TSV files, as people and spreadsheets save them. Every column is delivered as text."""

import csv
import re
from collections import deque
from collections.abc import Container, Iterator
from functools import reduce
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv

from offbeat.datasets import limits
from offbeat.datasets.readers.textual.csv_layout import SEPARATORS, CsvLayout, find_layout
from offbeat.datasets.readers.textual.decimal_marks import DecimalMarks
from offbeat.datasets.readers.textual.text import BLOCK_LENGTH, Block, Text, TextReader
from offbeat.errors import InputError


class CsvReader(TextReader):
    name = "CSV"

    def recognises_text(self, text: Text) -> bool:
        return find_layout(_sample(text, text.blocks())) is not None

    def read_text(self, text: Text, columns: Container[str] | None) -> Iterator[pa.Table]:
        blocks = text.blocks()
        sample = _sample(text, blocks)
        layout = find_layout(sample)
        if layout is None:
            raise InputError(f"{text.name}: not a CSV table of two or more columns.")
        _check_width(text, layout.width)
        if not layout.has_header:
            raise text.error(layout.header_line, "expected column names, but found values.")
        body = Block(layout.header_line + 1, sample.split("\n", layout.header_line)[-1])
        blocks = chain([body], blocks)
        wanted = [name for name in layout.names if columns is None or name in columns]
        marks = DecimalMarks(text.name, layout.separator)
        for block in blocks:
            quick = _parsed_by_arrow(block.text, layout)
            tables = _parsed_by_row(text, block, blocks, layout) if quick is None else [quick]
            for table in tables:
                yield marks.normalised(_tidied(table), wanted or layout.names)


def _sample(text: Text, blocks: Iterator[Block]) -> str:
    """The first block, or two where a single line fills it."""
    sample = next(blocks, Block(1, "")).text
    if sample.count("\n") < 2:
        sample += next(blocks, Block(2, "")).text
    # A first count, since finding the layout makes an object of every cell.
    _check_width(text, max(map(sample.partition("\n")[0].count, SEPARATORS)))
    return sample


def _check_width(text: Text, width: int) -> None:
    if width > limits.COLUMNS:
        raise InputError(f"{text.name}: more than the limit of {limits.COLUMNS:,} columns.")


def _parsed_by_arrow(lines: str, layout: CsvLayout) -> pa.Table | None:
    """The block's rows, or None when it needs the slower parser, which knows line numbers."""
    # Arrow lets a stray quote swallow rows, and a block may end inside a quoted cell.
    separator = re.escape(layout.separator)
    well_quoted = rf'^(("([^"]|"")*"|[^"{separator}\n]*)[{separator}\n])*$'
    if '"' in lines and not pc.match_substring_regex(lines, well_quoted).as_py():
        return None
    data = lines.encode()
    positions = [str(position) for position in range(layout.width)]
    try:
        table = pacsv.read_csv(
            pa.BufferReader(data),
            pacsv.ReadOptions(column_names=positions, block_size=len(data) + 1, use_threads=False),
            pacsv.ParseOptions(delimiter=layout.separator, newlines_in_values=True),
            pacsv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
        )
    except ValueError:
        return None
    named, trailing = table.columns[: len(layout.names)], table.columns[len(layout.names) :]
    if any(pc.any(pc.not_equal(cells, "")).as_py() for cells in trailing):
        return None
    return pa.table(named, layout.names)


def _parsed_by_row(
    text: Text, block: Block, following: Iterator[Block], layout: CsvLayout
) -> Iterator[pa.Table]:
    """The block's rows, and those of following blocks until one ends outside a quoted cell."""
    padded_quote = re.compile(rf'" +(?=[{re.escape(layout.separator)}\n])')
    pending: deque[str] = deque()

    def lines() -> Iterator[str]:
        for current in chain([block], following):
            pending.extend(padded_quote.sub('"', current.text).split("\n")[:-1])
            while pending:
                yield pending.popleft() + "\n"

    reader = csv.reader(lines(), delimiter=layout.separator, skipinitialspace=True, strict=True)
    count = len(layout.names)
    rows: list[list[str]] = []
    line, length = block.first_line, 0
    try:
        for row in reader if block.text else ():
            if filled := len("".join(row).strip()):
                if len(row) not in (count, layout.width) or "".join(row[count:]).strip():
                    raise text.error(line, f"expected {count} cells, but found {len(row)}.")
                rows.append(row)
                length += filled + count
            line = block.first_line + reader.line_num
            if not pending:
                break
            if length > BLOCK_LENGTH:
                yield _table(rows, layout.names)
                rows, length = [], 0
    except csv.Error as error:
        raise text.error(line, f"a quoted cell is not closed properly ({error}).") from error
    yield _table(rows, layout.names)


def _table(rows: list[list[str]], names: list[str]) -> pa.Table:
    columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(len(names))]
    return pa.table(columns, names)


def _tidied(table: pa.Table) -> pa.Table:
    """Cells trimmed, empty ones null, and rows with nothing in them left out."""
    columns = []
    for cells in map(pc.utf8_trim_whitespace, table.columns):
        empty = pc.equal(cells, "")
        columns.append(pc.if_else(empty, None, cells) if pc.any(empty).as_py() else cells)
    table = pa.table(columns, table.column_names)
    if all(cells.null_count for cells in columns):
        return table.filter(reduce(pc.or_, map(pc.is_valid, columns)))
    return table
