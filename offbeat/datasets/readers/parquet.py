"""Parquet files."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from offbeat.datasets.readers.base import PART_BYTES, TABLE_BYTES, Part, Reader, SourceFile
from offbeat.datasets.readers.decoding import decoding
from offbeat.datasets.readers.parquet_footer import open_parquet


class ParquetReader(Reader):
    name = "Parquet"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return head.startswith(b"PAR1")

    def parts(self, file: SourceFile) -> list[Part]:
        with _opened(file) as parquet:
            stored = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
            _check_count(sum(group.num_rows for group in stored), parquet.metadata.num_rows)
            sizes = list(map(_decoded_bytes, stored))
        parts, groups, size = [], [], 0
        for index, group_size in enumerate(sizes):
            groups.append(index)
            size += group_size
            if size >= PART_BYTES or index == len(sizes) - 1:
                parts.append(Part(file, size, tuple(groups)))
                groups, size = [], 0
        return parts

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with _opened(part.file) as parquet:
            rows = sum(parquet.metadata.row_group(index).num_rows for index in part.selector)
            names = parquet.schema_arrow.names
            wanted = [name for name in names if columns is None or name in columns]
            found = 0
            for batch in parquet.iter_batches(
                batch_size=max(1, rows * TABLE_BYTES // max(part.size, TABLE_BYTES)),
                row_groups=part.selector,
                columns=wanted if 0 < len(wanted) < len(names) else None,
                use_threads=False,
            ):
                found += len(batch)
                yield pa.Table.from_batches([batch])
            _check_count(found, rows)


def _check_count(found: int, stated: int) -> None:
    if found != stated:
        raise ValueError(f"its footer states {stated:,} rows, but {found:,} are there")


def _decoded_bytes(group: pq.RowGroupMetaData) -> int:
    # Dictionary and run-length encoding can make the recorded size far smaller than the values.
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return max(group.total_byte_size, 4 * values)


@contextmanager
def _opened(file: SourceFile) -> Iterator[pq.ParquetFile]:
    with decoding(file.name, "Parquet"), file.open() as source:
        yield open_parquet(source)
