"""Parquet files, opened so that their columns mean the same whether or not Ray is imported."""

import base64
import re
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from offbeat.datasets.readers import base
from offbeat.datasets.readers.base import TABLE_BYTES, Part, Reader, SourceFile, decoding

_SLACK = 2  # a table may be so many times too large, since texts are judged by the longest


class ParquetReader(Reader):
    name = "Parquet"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return head.startswith(b"PAR1")

    def parts(self, file: SourceFile) -> list[Part]:
        with _opened(file) as parquet:
            stored = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
            _check_count(sum(group.num_rows for group in stored), parquet.metadata.num_rows)
            sizes = list(map(_decoded_bytes, stored))
        runs = base.runs(range(len(sizes)), sizes.__getitem__, base.PART_BYTES)
        return [Part(file, sum(sizes[group] for group in run), tuple(run)) for run in runs]

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with _opened(part.file) as parquet:
            rows = sum(parquet.metadata.row_group(index).num_rows for index in part.selector)
            names = parquet.schema_arrow.names
            wanted = [name for name in names if columns is None or name in columns]
            found, size = 0, max(part.size, _text_bytes(part, parquet, wanted or names) // _SLACK)
            for batch in parquet.iter_batches(
                batch_size=max(1, rows * TABLE_BYTES // max(size, TABLE_BYTES)),
                row_groups=part.selector,
                columns=wanted if 0 < len(wanted) < len(names) else None,
                use_threads=False,
            ):
                found += len(batch)
                yield pa.Table.from_batches([batch])
            _check_count(found, rows)


def _text_bytes(part: Part, parquet: pq.ParquetFile, names: list[str]) -> int:
    """The most that these columns' texts can take. The footer counts a repeated text only once."""
    leaves = [
        (index, leaf)
        for index, leaf in enumerate(map(parquet.schema.column, range(len(parquet.schema))))
        if leaf.physical_type.endswith("BYTE_ARRAY")
        and (leaf.path in names or any(leaf.path.startswith(f"{name}.") for name in names))
    ]
    total = 0
    with part.file.open() as source:
        for group, (index, leaf) in product(part.selector, leaves):
            chunk = parquet.metadata.row_group(group).column(index)
            longest = leaf.length or chunk.total_uncompressed_size
            if not leaf.length and longest * chunk.num_values > TABLE_BYTES // len(leaves):
                coded = [leaf.path] if chunk.has_dictionary_page else []
                probe = pq.ParquetFile(
                    source,
                    metadata=parquet.metadata,
                    read_dictionary=coded,
                    buffer_size=1 << 16,
                    pre_buffer=False,
                )
                # One row brings the whole dictionary with it.
                first = next(probe.reader.iter_batches(1, [group], [index], use_threads=False))
                longest = _longest(first.column(0))
            total += longest * chunk.num_values
    return total


def _longest(array: pa.Array) -> int:
    if isinstance(array, pa.StructArray):
        return max(map(_longest, array.flatten()), default=0)
    for inner in ("dictionary", "values", "storage"):
        if hasattr(array, inner):
            return _longest(getattr(array, inner))
    if pa.types.is_decimal(array.type):
        return array.type.byte_width
    return pc.max(pc.binary_length(array.cast(pa.large_binary()))).as_py() or 0


def _check_count(found: int, stated: int) -> None:
    if found != stated:
        raise ValueError(f"its footer states {stated:,} rows, but {found:,} are there")


def _decoded_bytes(group: pq.RowGroupMetaData) -> int:
    # Dictionary and run-length encoding can make the recorded size far smaller than the values.
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return max(group.total_byte_size, 4 * values)


@contextmanager
def _opened(file: SourceFile, buffer_size: int = 1 << 20) -> Iterator[pq.ParquetFile]:
    with decoding(file.name, "Parquet"), file.open() as source:
        yield open_parquet(source, buffer_size)


_MAGIC = b"PAR1"
_TAIL_BYTES = 8  # the footer's length, then the magic number
# In Thrift: the key, the value's field header, its length as a varint, and the value.
_ARROW_SCHEMA = re.compile(rb"(ARROW:schema\x18[\x80-\xff]*[\x00-\x7f])([A-Za-z0-9+/=]+)")


def open_parquet(source: pa.NativeFile, buffer_size: int = 1 << 20) -> pq.ParquetFile:
    footer = _ARROW_SCHEMA.sub(_without_ray_types, _footer(source))
    return pq.ParquetFile(
        source,
        metadata=pq.read_metadata(pa.BufferReader(_MAGIC + footer)),
        buffer_size=buffer_size,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _footer(source: pa.NativeFile) -> bytes:
    size = source.size()
    tail = source.read_at(_TAIL_BYTES, max(size - _TAIL_BYTES, 0))
    length = int.from_bytes(tail[:4], "little") + _TAIL_BYTES
    if not tail.endswith(_MAGIC) or length > size - len(_MAGIC):
        raise ValueError("it has no footer, so it was cut short or never closed")
    return source.read_at(length, size - length)


def _without_ray_types(found: re.Match[bytes]) -> bytes:
    # The new name is as long as the old, so no offset moves.
    schema = base64.b64decode(found[2]).replace(b"ray.data.arrow_", b"ray.file.arrow_")
    return found[1] + base64.b64encode(schema)


def first_row(file: SourceFile, choose: Callable[[pa.Schema], Collection[str]]) -> dict[str, Any]:
    """The first cell of the chosen columns. Only the footer is read if none is chosen."""
    with _opened(file, buffer_size=1 << 16) as parquet:
        if names := list(choose(parquet.schema_arrow)):
            for batch in parquet.iter_batches(1, columns=names, use_threads=False):
                return batch.to_pylist()[0]
    return {}
