"""RLlib's packed cells: base64 of an LZ4 frame of a pickled NumPy array."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from offbeat.datasets import limits
from offbeat.datasets.readers.base import TABLE_BYTES, runs
from offbeat.datasets.readers.tensors import cells_to_arrow
from offbeat.datasets.readers.unpickling import Budget, Unpickler
from offbeat.errors import InputError, printable

PACKED_PREFIX = "BCJNG"  # the LZ4 frame's magic number, in base64
_CHUNK_BYTES = 1 << 16
_MOST_OPCODES = 200  # an array takes about 60


def is_packed(cell: str | bytes) -> bool:
    if isinstance(cell, bytes):
        return cell.startswith(PACKED_PREFIX.encode())
    return cell.startswith(PACKED_PREFIX)


def unpack(cell: str | bytes) -> np.ndarray:
    """The numeric array in a packed cell. Anything else raises `ValueError` with the cause."""
    try:
        data = _decompressed(base64.b64decode(cell, validate=True))
        result = Unpickler(io.BytesIO(data), Budget(_MOST_OPCODES)).load()
        if not isinstance(result, np.ndarray | np.generic) or result.dtype.kind not in "biuf":
            raise ValueError("it holds something other than an array of numbers")
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"not a packed numeric array: {error}") from error
    return np.asarray(result, result.dtype.newbyteorder("="))


def unpacked(
    table: pa.Table, names: Sequence[str], where: Callable[[int, str], str]
) -> Iterator[pa.Table]:
    """The table with the named columns decoded, cut up because images can grow a thousandfold.

    `where` begins the message for a damaged cell, given its row and column.
    """

    def decoded(row: int, name: str) -> np.ndarray | None:
        cell = table[name][row].as_py()
        try:
            return None if cell is None else unpack(cell)
        except ValueError as error:
            raise InputError(f"{where(row, printable(name))} {error}.") from error

    if not names:
        yield table
        return
    rows = ([decoded(row, name) for name in names] for row in range(len(table)))
    start = 0
    for run in runs(rows, lambda row: sum(c.nbytes for c in row if c is not None), TABLE_BYTES):
        piece = table.slice(start, len(run))
        for name, cells in zip(names, zip(*run, strict=True), strict=True):
            piece = piece.set_column(piece.column_names.index(name), name, cells_to_arrow(cells))
        yield piece
        start += len(run)


def _decompressed(frame: bytes) -> bytes:
    data = io.BytesIO()
    with pa.CompressedInputStream(pa.BufferReader(frame), "lz4") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            data.write(chunk)
            if data.tell() > limits.PACKED_BYTES:
                raise ValueError(f"it expands past the limit of {limits.PACKED_BYTES:,} bytes")
    return data.getvalue()
