"""Parquet files."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from offbeat.datasets.readers.base import PART_BYTES, TABLE_BYTES, Part, Reader, SourceFile
from offbeat.errors import InputError


class ParquetReader(Reader):
    name = "Parquet"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return head.startswith(b"PAR1")

    def parts(self, file: SourceFile) -> list[Part]:
        with _opened(file) as parquet:
            metadata = parquet.metadata
        parts, groups, size = [], [], 0
        for index in range(metadata.num_row_groups):
            groups.append(index)
            size += _decoded_bytes(metadata.row_group(index))
            if size >= PART_BYTES or index == metadata.num_row_groups - 1:
                parts.append(Part(file, size, tuple(groups)))
                groups, size = [], 0
        return parts

    def read(self, part: Part, columns: Collection[str] | None = None) -> Iterator[pa.Table]:
        with _opened(part.file) as parquet:
            rows = sum(parquet.metadata.row_group(index).num_rows for index in part.selector)
            names = parquet.schema_arrow.names
            wanted = [name for name in names if columns is None or name in columns]
            for batch in parquet.iter_batches(
                batch_size=max(1, rows * TABLE_BYTES // max(part.size, TABLE_BYTES)),
                row_groups=part.selector,
                columns=wanted if 0 < len(wanted) < len(names) else None,
                use_threads=False,
            ):
                yield pa.Table.from_batches([batch])


def _decoded_bytes(group: pq.RowGroupMetaData) -> int:
    # Dictionary and run-length encoding can make the recorded size far smaller than the values.
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return max(group.total_byte_size, 4 * values)


@contextmanager
def _opened(file: SourceFile) -> Iterator[pq.ParquetFile]:
    try:
        with file.open() as source:
            yield pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.name}: cannot be read as Parquet: {error}") from error
