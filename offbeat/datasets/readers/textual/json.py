"""JSON Lines and JSON arrays with an object for each row."""

import re
from collections.abc import Container, Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pajson

from offbeat.datasets.readers.base import runs
from offbeat.datasets.readers.packed import PACKED_PREFIX, unpacked
from offbeat.datasets.readers.textual.json_columns import columns_of
from offbeat.datasets.readers.textual.json_rows import Row, rows, starts_like_json
from offbeat.datasets.readers.textual.text import BLOCK_LENGTH, Text, TextReader
from offbeat.errors import InputError

_LEARNING_LENGTH = 1 << 16  # characters parsed in Python to learn the column types
_OBJECT_ON_ONE_LINE = re.compile(r"\s*\{(.*\}[ \t]*[\r\n]|[^\r\n]*\Z)")


class JsonReader(TextReader):
    name = "JSON"
    sparse = True

    def recognises_text(self, text: Text) -> bool:
        return starts_like_json(text)

    def read_text(self, text: Text, columns: Container[str] | None) -> Iterator[pa.Table]:
        def where(row: int, column: str) -> str:
            return f"{text.name}, data row {rows_before + row} (counted from 0), column {column}:"

        rows_before = 0
        for table in json_tables(text):
            wanted = [name for name in table.column_names if columns is None or name in columns]
            packed = [name for name in wanted if _is_packed(table[name])]
            yield from unpacked(table.select(wanted), packed, where)
            rows_before += len(table)


def json_tables(text: Text) -> Iterator[pa.Table]:
    if not _OBJECT_ON_ONE_LINE.match(text.start):
        yield from _parsed_by_row(text, rows(text))
        return
    schema = None
    for block in text.blocks():
        if schema is None:
            first_rows = _parsed_by_row(text, rows(text, block), _LEARNING_LENGTH)
            schema = next(first_rows, pa.table({})).schema
        if (quick := _parsed_by_arrow(block.text, schema)) is not None:
            yield quick
            continue
        for table in _parsed_by_row(text, rows(text, block)):
            schema = table.schema
            yield table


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
    for run in runs(parsed, lambda row: row.length, table_length):
        try:
            columns = columns_of([row.cells for row in run])
            if not columns:  # such a table could not keep its number of rows
                raise ValueError("the rows are empty objects")
            yield pa.table(columns)
        except ValueError as error:
            lines = f"lines {run[0].line} to {run[-1].line}"
            raise InputError(f"{text.name}, {lines}: {error}.") from error


def _is_packed(cells: pa.ChunkedArray) -> bool:
    if cells.type != pa.string():
        return False
    # A majority, so that neither a damaged cell nor an id that starts this way decides.
    return (pc.mean(pc.starts_with(cells, PACKED_PREFIX)).as_py() or 0) >= 0.5
