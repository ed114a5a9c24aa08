"""RLlib's columnar output: Parquet with a row a step, whose array cells may be packed."""

from collections.abc import Container, Iterator

import pyarrow as pa

from offbeat.datasets.readers.base import Declared, Part, SourceFile
from offbeat.datasets.readers.binary.parquet import ParquetReader, first_row
from offbeat.datasets.readers.packed import is_packed, unpacked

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
        file = part.file.name
        for table in super().read(part, columns):
            packed = [name for name in _text_columns(table.schema) if _is_packed(table[name])]
            yield from unpacked(
                table, packed, lambda _, name: f"{file}: a cell of column {name} is"
            )

    def declared(self, file: SourceFile) -> Declared:
        return Declared(layout="RLlib columns")


def _text_columns(schema: pa.Schema) -> list[str]:
    return [f.name for f in schema if f.type in _TEXT_TYPES and f.name not in _ID_COLUMNS]


def _is_packed(column: pa.ChunkedArray) -> bool:
    return any(is_packed(cell) for cell in column.drop_null()[:1].to_pylist())
