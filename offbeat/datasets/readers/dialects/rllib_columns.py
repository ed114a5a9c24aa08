"""RLlib's columnar output: Parquet with a row a step, whose array cells may be packed."""

from collections.abc import Collection, Container, Iterator

import pyarrow as pa

from offbeat.datasets.readers.base import Part, SourceFile, table_spans
from offbeat.datasets.readers.binary.parquet import ParquetReader, first_row
from offbeat.datasets.readers.packed import is_packed, unpack
from offbeat.datasets.readers.tensors import cells_to_arrow
from offbeat.errors import InputError, printable

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_ID_COLUMNS = ("eps_id", "agent_id", "module_id")


class RllibPackedReader(ParquetReader):
    name = "RLlib packed Parquet"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        if not super().recognises(file, head):
            return False
        row = first_row(file, lambda schema: _text_columns(schema) if "obs" in schema.names else ())
        return any(cell and is_packed(cell) for cell in row.values())

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        for table in super().read(part, columns):
            packed = [name for name in _text_columns(table.schema) if _is_packed(table[name])]
            # Images can expand a thousandfold, so one row is measured first.
            row_bytes = _unpacked(table[:1], packed, part.file).nbytes
            for span in table_spans(range(len(table)), row_bytes):
                yield _unpacked(table[span.start : span.stop], packed, part.file)


def _text_columns(schema: pa.Schema) -> list[str]:
    return [f.name for f in schema if f.type in _TEXT_TYPES and f.name not in _ID_COLUMNS]


def _is_packed(column: pa.ChunkedArray) -> bool:
    return any(is_packed(cell) for cell in column.drop_null()[:1].to_pylist())


def _unpacked(table: pa.Table, packed: Collection[str], file: SourceFile) -> pa.Table:
    for name in packed:
        try:
            cells = [None if cell is None else unpack(cell) for cell in table[name].to_pylist()]
        except ValueError as error:
            raise InputError(
                f"{file.name}: a cell of column {printable(name)} is {error}"
            ) from error
        table = table.set_column(table.schema.get_field_index(name), name, cells_to_arrow(cells))
    return table
