"""A cheap look into a Parquet file, for telling its dialects apart."""

from collections.abc import Callable, Collection
from typing import Any

import pyarrow as pa

from offbeat.datasets.readers.base import SourceFile
from offbeat.datasets.readers.decoding import decoding
from offbeat.datasets.readers.parquet_footer import open_parquet


def first_row(file: SourceFile, choose: Callable[[pa.Schema], Collection[str]]) -> dict[str, Any]:
    """The first cell of the chosen columns. Only the footer is read if none is chosen."""
    with decoding(file.name, "Parquet"), file.open() as source:
        parquet = open_parquet(source, buffer_size=1 << 16)
        if names := list(choose(parquet.schema_arrow)):
            for batch in parquet.iter_batches(1, columns=names, use_threads=False):
                return batch.to_pylist()[0]
    return {}
