"""Containers that are made of several files, or of the members of a zip archive."""

import zipfile
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from offbeat.datasets.readers.base import HEAD_BYTES, SourceFile
from offbeat.datasets.readers.textual.compression import compression_of, contents
from offbeat.errors import InputError

ZIP_MAGIC = b"PK\3\4"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_POINTER_BYTES = 1024  # the most that the specification allows


@dataclass(frozen=True)
class Bundle(SourceFile):
    """Files that are read as one. `path` is their folder."""

    members: tuple[SourceFile, ...] = ()  # the first shows the format

    def open(self) -> pa.NativeFile:
        return self.members[0].open()


def zip_names(file: SourceFile, head: bytes) -> list[str]:
    """The members' names, if this is a whole zip archive."""
    if not head.startswith(ZIP_MAGIC):
        return []
    try:
        with file.open() as source, zipfile.ZipFile(source) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return []  # a later reader says that it is damaged


def first_zip_name(head: bytes) -> bytes:
    """The first member's name, which an archive that is cut short still has."""
    length = int.from_bytes(head[26:28], "little")
    return head[30 : 30 + length] if head.startswith(ZIP_MAGIC) else b""


def refuse_pointer(file: SourceFile) -> None:
    if file.size < _POINTER_BYTES:
        with file.open() as source:
            if source.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(
                    f"{file.name}: this is a Git LFS pointer, not the data that it stands for. "
                    "Fetch that with `git lfs pull` in its repository."
                )


def plain_head(file: SourceFile, head: bytes) -> bytes:
    """The first bytes once they are decompressed."""
    if not compression_of(head):
        return head
    with closing(contents(file)) as members:
        return next((stream.read(HEAD_BYTES) for _, stream in members), b"")
