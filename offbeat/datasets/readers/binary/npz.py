"""NumPy's NPZ archives, read a run of rows at a time and never unpickled."""

import math
import zipfile
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from offbeat.datasets.readers.base import Part, Reader, SourceFile, decoding
from offbeat.datasets.readers.binary.arrays import NOTES, tables_from_arrays

COLUMN_MAJOR_BYTES = 1 << 30  # such an array has no runs of rows, so it is read whole


class NpzReader(Reader):
    """An archive is one part: a member can be inflated and checksummed only from its start."""

    name = "NPZ"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        name_length = int.from_bytes(head[26:28], "little")  # in the first member's zip header
        return head.startswith(b"PK\3\4") and head[30 : 30 + name_length].endswith(b".npy")

    def parts(self, file: SourceFile) -> list[Part]:
        with self._opened(file) as archive:
            return [Part(file, sum(member.file_size for member in archive.infolist()))]

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with self._opened(part.file) as archive, ExitStack() as streams:
            arrays = {}
            for member in archive.infolist():
                # Opening compares the two copies of a member's name, so a damaged one shows.
                stream = streams.enter_context(archive.open(member))
                name = member.filename.removesuffix(".npy")
                if name != member.filename and name not in NOTES:
                    arrays[name] = _Member(name, stream, member.file_size)
            yield from tables_from_arrays(arrays, part.file.name, columns, label=part.file.label)

    @contextmanager
    def _opened(self, file: SourceFile) -> Iterator[zipfile.ZipFile]:
        with decoding(file.name, self.name), file.open() as source, zipfile.ZipFile(source) as zip_:
            yield zip_


class _Member:
    """One array of an archive. Reading is quick as long as it moves forwards."""

    def __init__(self, name: str, stream: IO[bytes], size: int) -> None:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._column_major, self.dtype = read_header(stream)
        self._name, self._stream, self._start = name, stream, stream.tell()
        self._bytes = math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and self._start + self._bytes != size:
            raise ValueError(f"the size of {name!r} does not match its shape")

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self.dtype.hasobject:
            raise ValueError(
                f"{self._name!r} holds pickled Python objects, which are not safe to load. "
                "Save it as an array of numbers or strings."
            )
        if self._column_major:
            return self._whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        width = math.prod(self.shape[1:])
        values = self._read(start * width, (stop - start) * width)
        return values.reshape(stop - start, *self.shape[1:])

    @cached_property
    def _whole(self) -> np.ndarray:
        if self._bytes > COLUMN_MAJOR_BYTES:
            raise ValueError(
                f"{self._name!r} is in Fortran order and over {COLUMN_MAJOR_BYTES >> 30} GiB. "
                "Save it through numpy.ascontiguousarray."
            )
        return self._read(0, math.prod(self.shape)).reshape(self.shape, order="F")

    def _read(self, first: int, count: int) -> np.ndarray:
        position = self._start + first * self.dtype.itemsize
        if position != self._stream.tell():
            self._stream.seek(position)
        return np.frombuffer(self._stream.read(count * self.dtype.itemsize), self.dtype, count)
