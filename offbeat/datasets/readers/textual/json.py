"""JSON Lines and JSON arrays with an object for each row."""

import re
from collections.abc import Container, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pajson

from offbeat.datasets.readers.base import TABLE_BYTES
from offbeat.datasets.readers.packed import PACKED_PREFIX, unpack
from offbeat.datasets.readers.textual.json_columns import column_of, column_of_array, columns_of
from offbeat.datasets.readers.textual.json_rows import Row, rows, starts_like_json
from offbeat.datasets.readers.textual.text import BLOCK_LENGTH, Block, Text, TextReader
from offbeat.errors import InputError, printable

_LEARNING_LENGTH = 1 << 16  # characters parsed in Python to learn the column types
_OBJECT_ON_ONE_LINE = re.compile(r"\s*\{(.*\}[ \t]*[\r\n]|[^\r\n]*\Z)")


class JsonReader(TextReader):
    name = "JSON"
    sparse = True

    def recognises_text(self, text: Text) -> bool:
        return starts_like_json(text)

    def read_text(self, text: Text, columns: Container[str] | None) -> Iterator[pa.Table]:
        rows_before = 0
        for table in json_tables(text):
            wanted = [name for name in table.column_names if columns is None or name in columns]
            yield from _unpacked(table.select(wanted), text.name, rows_before)
            rows_before += len(table)


def json_tables(text: Text) -> Iterator[pa.Table]:
    if not _OBJECT_ON_ONE_LINE.match(text.start):
        yield from _parsed_by_row(text, rows(text))
        return
    schema = None
    for block in text.blocks():
        if schema is None:
            schema = _learnt_schema(text, block)
        if (quick := _parsed_by_arrow(block.text, schema)) is not None:
            yield quick
            continue
        for table in _parsed_by_row(text, rows(text, block)):
            schema = table.schema
            yield table


def _learnt_schema(text: Text, block: Block) -> pa.Schema:
    first = next(_parsed_by_row(text, rows(text, block), _LEARNING_LENGTH), pa.table({}))
    return first.schema


def _parsed_by_arrow(lines: str, schema: pa.Schema) -> pa.Table | None:
    """The block's rows if all of them fit the schema, else None.

    Arrow is never left to infer: it would round large integers, rewrite dates and garble lists
    that begin with null.
    """
    lines = lines.strip()
    if not lines.startswith("{"):  # a leading `null` crashes Arrow
        return None
    data = lines.encode()
    try:
        table = pajson.read_json(
            pa.BufferReader(data),
            pajson.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pajson.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate()
    except pa.ArrowException:
        return None
    # Arrow takes a bare `null` for a row.
    return table if len(table) == lines.count("\n{") + 1 else None


def _parsed_by_row(
    text: Text, parsed: Iterable[Row], table_length: int = BLOCK_LENGTH
) -> Iterator[pa.Table]:
    gathered, length = [], 0
    for row in parsed:
        gathered.append(row)
        length += row.length
        if length >= table_length:
            yield _table(text, gathered)
            gathered, length = [], 0
    if gathered:
        yield _table(text, gathered)


def _table(text: Text, gathered: list[Row]) -> pa.Table:
    try:
        columns = columns_of([row.cells for row in gathered])
        if not columns:  # such a table could not keep its number of rows
            raise ValueError("the rows are empty objects")
        return pa.table(columns)
    except ValueError as error:
        lines = f"lines {gathered[0].line} to {gathered[-1].line}"
        raise InputError(f"{text.name}, {lines}: {error}.") from error


def _unpacked(table: pa.Table, file_name: str, rows_before: int) -> Iterator[pa.Table]:
    """The table with RLlib's packed cells decoded, cut up because they can grow a great deal."""
    arrays: dict[str, list[np.ndarray | None]] = {
        name: [] for name in table.column_names if _is_packed(table[name])
    }
    if not arrays:
        yield table
        return
    start = size = 0
    for index in range(len(table)):
        for name, decoded in arrays.items():
            cell = table[name][index].as_py()
            try:
                array = None if cell is None else unpack(cell)
            except ValueError as error:
                where = f"data row {rows_before + index} (counted from 0), column {printable(name)}"
                raise InputError(f"{file_name}, {where}: {error}.") from error
            decoded.append(array)
            size += 0 if array is None else array.nbytes
        if size >= TABLE_BYTES or index == len(table) - 1:
            piece = table[start : index + 1]
            for name, decoded in arrays.items():
                piece = piece.set_column(piece.column_names.index(name), name, _stacked(decoded))
                decoded.clear()
            yield piece
            start, size = index + 1, 0


def _is_packed(cells: pa.ChunkedArray) -> bool:
    if cells.type != pa.string():
        return False
    # A majority, so that neither a damaged cell nor an id that starts this way decides.
    return (pc.mean(pc.starts_with(cells, PACKED_PREFIX)).as_py() or 0) >= 0.5


def _stacked(arrays: list[np.ndarray | None]) -> pa.Array:
    present = [array for array in arrays if array is not None]
    if len(present) == len(arrays) and len({array.shape for array in present}) == 1:
        return column_of_array(np.stack(present))
    return column_of([None if array is None else array.tolist() for array in arrays])
