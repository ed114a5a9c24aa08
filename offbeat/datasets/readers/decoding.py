"""What the readers of binary formats share: error reporting and the sizing of their output."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from offbeat.datasets.readers.base import PART_BYTES, TABLE_BYTES, Part, SourceFile
from offbeat.errors import InputError, printable


@contextmanager
def decoding(source: str, format_name: str) -> Iterator[None]:
    """Reports any failure inside as bad input that names its source."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # on damaged bytes, decoders raise nearly every kind there is
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        reason = printable(" ".join(reason.split()) or type(error).__name__, most=300)
        raise InputError(f"{source}: cannot be read as {format_name}: {reason}") from error


def table_spans(rows: range, row_bytes: int) -> Iterator[range]:
    """The rows in runs that each fill about one table."""
    return _spans(rows, TABLE_BYTES // max(row_bytes, 1))


def even_parts(file: SourceFile, count: int, item_bytes: int) -> list[Part]:
    """Parts whose selectors are ranges over `count` rows, batches or episodes of similar size."""
    spans = _spans(range(count), PART_BYTES // max(item_bytes, 1))
    return [Part(file, len(span) * item_bytes, span) for span in spans]


def merged(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Small neighbouring tables joined, since every table has a fixed cost downstream."""
    pending: list[pa.Table] = []
    size = 0
    for table in tables:
        table_bytes = table.nbytes
        if pending and (size + table_bytes > TABLE_BYTES or table.schema != pending[0].schema):
            yield pa.concat_tables(pending).combine_chunks()
            pending, size = [], 0
        pending.append(table)
        size += table_bytes
    if pending:
        yield pa.concat_tables(pending).combine_chunks()


def _spans(items: range, most: int) -> Iterator[range]:
    most = max(most, 1)
    return (items[start : start + most] for start in range(0, len(items), most))
