"""RLlib's packed cells: base64 of an LZ4 frame of a pickled NumPy array.

A pickle can call anything it names, so each name that NumPy writes is answered by a stand-in that
only records and checks its arguments, and every other name is refused.
"""

import base64
import io
import math
import pickle
import pickletools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from offbeat.datasets import limits
from offbeat.datasets.readers.base import TABLE_BYTES, runs
from offbeat.datasets.readers.tensors import cells_to_arrow
from offbeat.errors import InputError, printable

PACKED_PREFIX = "BCJNG"  # the LZ4 frame's magic number, in base64
_CHUNK_BYTES = 1 << 16
_MOST_OPCODES = 200  # an array takes about 60
_CONTAINER_OPCODES = re.compile("DICT|SET|LIST|EXT|PERSID")


def is_packed(cell: str | bytes) -> bool:
    if isinstance(cell, bytes):
        return cell.startswith(PACKED_PREFIX.encode())
    return cell.startswith(PACKED_PREFIX)


def unpack(cell: str | bytes) -> np.ndarray:
    """The numeric array in a packed cell. Anything else raises `ValueError` with the cause."""
    try:
        data = _decompressed(base64.b64decode(cell, validate=True))
        _check_opcodes(data)
        result = _ArrayUnpickler(io.BytesIO(data)).load()
        if not isinstance(result, _Array) or result.values is None:
            raise ValueError("it holds something other than an array")
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"not a packed numeric array: {error}") from error
    return result.values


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


def _check_opcodes(data: bytes) -> None:
    """Walks the pickle unexecuted, since the unpickler allocates whatever sizes it is told."""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if count > _MOST_OPCODES or _CONTAINER_OPCODES.search(opcode.name):
            raise ValueError("it holds something other than an array of numbers")
        most = len(data) if opcode.name == "FRAME" else _MOST_OPCODES
        if opcode.name.endswith(("PUT", "FRAME")) and int(argument or 0) > most:
            raise ValueError("the pickle is damaged")


class _Dtype:
    def __init__(self, code: object, *_flags: object) -> None:
        if not isinstance(code, str) or not re.fullmatch("b1|[iu][1248]|f[248]", code):
            raise ValueError("its elements are not plain numbers")
        self.value = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(">" if state[1] == ">" else "<")


class _Array:
    def __init__(self, values: np.ndarray | None = None) -> None:
        self.values = values

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, fortran, data = state
        self.values = _from_buffer(data, dtype, shape, "F" if fortran else "C").values


def _from_buffer(
    data: object, dtype: object, shape: object, order: Any, axes: Any = None
) -> _Array:
    if not (
        isinstance(data, bytes | bytearray | memoryview)
        and isinstance(dtype, _Dtype)
        and isinstance(shape, tuple)
        and all(isinstance(side, int) and side >= 0 for side in shape)
        and order in ("C", "F", "K")
    ):
        raise ValueError("the array's description is damaged")
    if math.prod(shape) * dtype.value.itemsize != len(data):
        raise ValueError(f"shape {shape} does not match its {len(data)} bytes")
    flat = np.frombuffer(data, dtype.value).astype(dtype.value.newbyteorder("="), copy=False)
    if order == "K":  # contiguous, but with its axes permuted
        return _Array(flat.reshape(shape).transpose(axes))
    return _Array(flat.reshape(shape, order=order))


_STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": lambda *_: None,  # only ever an argument of _reconstruct
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C"),
    "numpy.core.numeric._frombuffer": _from_buffer,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        stand_in = _STAND_INS.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if stand_in is None:
            raise ValueError(f"it names {printable(f'{module}.{name}')}, which is not allowed")
        # A fresh wrapper, because a pickle can also set attributes on what it names.
        return lambda *arguments: stand_in(*arguments)
