"""CSV and TSV files, as people and spreadsheets save them. Every column is delivered as text."""

import re
from collections.abc import Container, Iterable, Iterator
from functools import reduce
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv

from offbeat.datasets import limits
from offbeat.datasets.readers.base import Tolerant, runs
from offbeat.datasets.readers.textual.csv_layout import (
    SEPARATORS,
    CsvLayout,
    find_layout,
    named_layout,
    squeezed,
)
from offbeat.datasets.readers.textual.decimal_marks import DecimalMarks
from offbeat.datasets.readers.textual.given_names import ADVICE
from offbeat.datasets.readers.textual.text import Block, Text, TextReader
from offbeat.errors import InputError, printable

_QUOTED = r'"[^"]*(?:""[^"]*)*"'
_STAND_IN = "\x1f"  # for a separator that is not ASCII, which Arrow does not take
# Each column of a table has a fixed cost, so wider files are cut into longer blocks.
_COLUMN_LENGTH, _LONGEST_BLOCK = 16 << 10, 32 << 20
_DEEPER = np.array([(byte in b"[{(") - (byte in b"]})") for byte in range(256)], np.int8)


class CsvReader(TextReader):
    name = "CSV"

    def recognises_text(self, text: Text) -> bool:
        return find_layout(_sample(text, text.blocks()), len(text.hints.names)) is not None

    def read_text(self, text: Text, columns: Container[str] | None) -> Iterator[pa.Table]:
        blocks = text.blocks()
        sample = _sample(text, blocks)
        layout = find_layout(sample, len(text.hints.names))
        if layout is None:
            raise InputError(f"{text.name}: not a CSV table of two or more columns.")
        _check_width(text, layout.width)
        if text.hints.names:
            layout = named_layout(text, sample, layout)
        if not layout.has_header:
            problem = f"expected column names, but found {len(layout.names):,} values. {ADVICE}"
            raise text.error(layout.header_line, problem)
        body = Block(layout.header_line + 1, sample.split("\n", layout.header_line)[-1])
        wanted = [name for name in layout.names if columns is None or name in columns]
        tolerated = columns.tolerated if isinstance(columns, Tolerant) else ()
        marks = DecimalMarks(text.name, layout.separator, tolerated)
        parser, rows_before = _Parser(text, layout), 0
        if text.hints.rules > 1:
            blocks = _joined(blocks, min(layout.width * _COLUMN_LENGTH, _LONGEST_BLOCK))
        for block in parser.whole_rows(chain([body], blocks)):
            table = marks.normalised(_tidied(parser.table(block)), wanted or layout.names)
            if text.hints.rules > 1 and any(bracket in block.text for bracket in "[{("):
                strict = [name for name in table.column_names if name not in tolerated]
                _check_nesting(text, table.select(strict), rows_before)
            rows_before += len(table)
            yield table


def _sample(text: Text, blocks: Iterator[Block]) -> str:
    """The first block, or two where a single line fills it."""
    sample = next(blocks, Block(1, "")).text
    if sample.count("\n") < 2:
        sample += next(blocks, Block(2, "")).text
    # A first count, since finding the layout makes an object of every cell.
    _check_width(text, max(map(sample.partition("\n")[0].count, SEPARATORS)))
    return sample


def _joined(blocks: Iterable[Block], length: int) -> Iterator[Block]:
    for run in runs(blocks, lambda block: len(block.text), length):
        yield Block(run[0].first_line, "".join(block.text for block in run))


def _check_width(text: Text, width: int) -> None:
    if width > limits.COLUMNS:
        raise InputError(f"{text.name}: more than the limit of {limits.COLUMNS:,} columns.")


def _check_nesting(text: Text, table: pa.Table, rows_before: int) -> None:
    """Only the cells that begin as a list or an object and have enough brackets are measured."""
    crowded = rf"^(array\(|tensor\()?([\[{{(][^\[{{(]*){{{limits.NESTING + 1}}}"
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if (pc.max(pc.binary_length(cells)).as_py() or 0) <= limits.NESTING:
            continue
        for row in pc.indices_nonzero(pc.match_substring_regex(cells, crowded)).to_pylist():
            marks = np.frombuffer(cells[row].as_buffer(), np.uint8)
            if _DEEPER[marks].cumsum().max() > limits.NESTING:
                raise InputError(
                    f"{text.name}, data row {rows_before + row} (counted from 0), column "
                    f"{printable(name)}: nested deeper than the limit of {limits.NESTING}."
                )


class _Parser:
    """Arrow's parser, given only text that it cannot misread."""

    def __init__(self, text: Text, layout: CsvLayout) -> None:
        self._text, self._layout = text, layout
        self._separator = separator = re.escape(layout.separator)
        self._padding = padding = "" if layout.separator == " " else " *"
        bare = rf'(?:[^" {separator}\n][^{separator}\n]*)?'
        self._cell = f"{padding}(?:{_QUOTED}{padding}|{bare})"
        self._row = rf"(?:{self._cell}{separator})*{self._cell}\n"

    def whole_rows(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """The blocks, cut between rows. Arrow would let a stray quote swallow later rows."""
        line, rest = self._layout.header_line + 1, ""
        for block in blocks:
            lines = rest + block.text
            if '"' in lines:
                rest = pc.replace_substring_regex(lines, f"^(?:{self._row})*", "").as_py()
            yield Block(line, whole := lines.removesuffix(rest))
            line += whole.count("\n")
            if len(rest) > limits.LINE_LENGTH:
                break
        if rest:
            raise self._text.error(line, "a quoted cell is not closed properly.")

    def table(self, block: Block) -> pa.Table:
        """Blank rows may be left out. Any other with too many or too few cells is refused."""
        names, count = self._layout.names, len(self._layout.names)
        lines = self._unpadded(block.text or "\n")
        table, misfits = self._read(lines, self._layout.width)
        spare = table.columns[count:]  # after separators at the rows' ends
        if spare and (misfits or any(pc.any(pc.not_equal(cells, "")).as_py() for cells in spare)):
            # Some rows differ from the rest, so drop the spare cells wherever they are blank.
            named = f"(?:{self._cell}{self._separator}){{{count - 1}}}{self._cell}"
            blanks = rf'(?:{self._separator}(?:""|[^\S{self._separator}\n]*)){{{len(spare)}}}'
            lines = re.sub(rf"({named}){blanks}(\n)|({self._row})", r"\1\2\3", lines)
            table, misfits = self._read(lines, count)
        if misfits:
            # Arrow counts rows, and a row may take several lines.
            earlier = islice(re.finditer(self._row, lines), misfits[0].number - 1)
            line = block.first_line + sum(row[0].count("\n") for row in earlier)
            problem = f"expected {count} cells, but found {misfits[0].actual_columns}."
            raise self._text.error(line, problem)
        return pa.table(table.columns[:count], names)

    def _unpadded(self, lines: str) -> str:
        """Arrow takes a quote only as the very first character of a cell."""
        if self._layout.is_aligned:
            return squeezed(lines)
        separator, padding = self._separator, self._padding
        tight = rf'^(?:(?:{_QUOTED}|[^"{separator}\n]*)[{separator}\n])*$'
        if '"' not in lines or pc.match_substring_regex(lines, tight).as_py():
            return lines
        return re.sub(rf"(?<![^{separator}\n]){padding}({_QUOTED}){padding}", r"\1", lines)

    def _read(self, lines: str, width: int) -> tuple[pa.Table, list[pacsv.InvalidRow]]:
        misfits = []

        def note(row: pacsv.InvalidRow) -> str:
            if not re.fullmatch(rf'([\s{self._separator}]|"\s*"(?!"))*', row.text):
                misfits.append(row)
            return "skip"

        delimiter, positions = self._layout.separator, list(map(str, range(width)))
        if not delimiter.isascii():
            delimiter, ended = _STAND_IN, rf"({self._cell}\n)|({self._cell}){self._separator}"
            lines = re.sub(ended, lambda cell: cell[1] or cell[2] + _STAND_IN, lines)
        data = lines.encode()
        table = pacsv.read_csv(
            pa.BufferReader(data),
            pacsv.ReadOptions(column_names=positions, block_size=len(data) + 1, use_threads=False),
            # Empty lines are kept, or they would not be counted.
            pacsv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note,
            ),
            pacsv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
        )
        return table, misfits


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
