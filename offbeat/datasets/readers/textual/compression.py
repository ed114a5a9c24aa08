"""The bytes inside a file that may be compressed or a zip archive."""

import io
import re
import zipfile
from collections.abc import Generator, Iterator
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from offbeat.datasets import limits
from offbeat.datasets.readers.base import SourceFile, reported_as
from offbeat.datasets.roles import natural
from offbeat.errors import InputError, printable

_MAGIC_BYTES = 10
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame
    "zip": rb"PK\x03\x04",
}
_NOT_DATA = re.compile(r"\..*|__MACOSX|_SUCCESS|(README|LICEN[CS]E)(\.\w+)?", re.IGNORECASE)
_DAMAGED = "cannot be read, perhaps cut short or damaged"


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def contents(file: SourceFile) -> Generator[tuple[str, io.BufferedReader]]:
    """A name for messages and a stream of plain bytes, for the file or each member of a zip."""
    with reported_as(f"{file.name}: {_DAMAGED}"), file.open() as raw:
        yield from _streams(file.name, raw)


def check_expansion(file: SourceFile) -> None:
    """Decompresses the file's start, which finds a bomb far sooner than parsing it would."""
    enough = 2 * limits.EXPANSION_FREE_BYTES // limits.EXPANSION
    with reported_as(f"{file.name}: {_DAMAGED}"), file.open() as raw:
        for _, stream in _streams(file.name, raw):
            while stream.read(1 << 20):
                if raw.tell() > enough:
                    return


def _streams(file_name: str, raw: pa.NativeFile) -> Iterator[tuple[str, io.BufferedReader]]:
    budget = _ExpansionBudget(raw)
    for name, member in _members(file_name, raw):
        codec = compression_of(member.read(_MAGIC_BYTES))
        member.seek(0)
        plain = member if codec in (None, "zip") else pa.CompressedInputStream(member, codec)
        yield name, io.BufferedReader(_CheckedStream(name, plain, budget), 1 << 16)


def _members(name: str, raw: pa.NativeFile) -> Iterator[tuple[str, Any]]:
    is_zip = compression_of(raw.read(_MAGIC_BYTES)) == "zip"
    raw.seek(0)
    if not is_zip:
        yield name, raw
        return
    with zipfile.ZipFile(raw) as archive:
        for entry in sorted(archive.infolist(), key=lambda entry: natural(entry.filename)):
            path = PurePosixPath(entry.filename)
            if entry.file_size and not any(map(_NOT_DATA.fullmatch, path.parts)):
                with archive.open(entry) as member:
                    yield f"{name}/{printable(entry.filename)}", member


class _ExpansionBudget:
    """Compares the bytes that came out of a file with how far into it reading has got."""

    def __init__(self, raw: pa.NativeFile) -> None:
        self._raw = raw
        self._spent = 0
        self._furthest = 0

    def spend(self, name: str, size: int) -> None:
        self._spent += size
        self._furthest = max(self._furthest, self._raw.tell())
        if self._spent > max(limits.EXPANSION_FREE_BYTES, limits.EXPANSION * self._furthest):
            raise InputError(
                f"{name}: expands to more than {limits.EXPANSION} times its size, which is the "
                "limit. If it is a real log, decompress it first."
            )


class _CheckedStream(io.RawIOBase):
    def __init__(self, name: str, source: Any, budget: _ExpansionBudget) -> None:
        self._name, self._source, self._budget = name, source, budget

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with reported_as(f"{self._name}: {_DAMAGED}"):
            data = self._source.read(len(buffer))
        self._budget.spend(self._name, len(data))
        buffer[: len(data)] = data
        return len(data)
