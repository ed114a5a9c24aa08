"""Paths on any filesystem that pyarrow knows."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.fs as pafs

from offbeat.core.uris import public_uri
from offbeat.datasets.readers.filesystems import located
from offbeat.datasets.storage.retrying import patiently
from offbeat.errors import InputError


@dataclass(frozen=True)
class Place:
    """A file or folder, on this machine or in an object store."""

    filesystem: pafs.FileSystem
    path: str
    name: str  # as the user would write it, without options or credentials
    lease: object = field(default=None, compare=False, repr=False)  # on the store that it is in

    @classmethod
    def parse(cls, text: str | os.PathLike[str]) -> Self:
        return cls(*located(os.fspath(text)))

    def __truediv__(self, child: str) -> "Place":
        name = f"{self.name.rstrip('/')}/{child}"
        return Place(self.filesystem, f"{self.path}/{child}", name, self.lease)

    def sibling(self, name: str) -> "Place":
        return Place(self.filesystem, f"{self.path.rpartition('/')[0]}/{name}", self.name)

    @property
    def basename(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, pafs.LocalFileSystem)

    def info(self) -> pafs.FileInfo:
        try:
            return patiently(self.filesystem.get_file_info)(self.path)
        except OSError as error:
            raise InputError(f"{self.name}: {error}") from error

    def exists(self) -> bool:
        return self.info().type != pafs.FileType.NotFound

    def children(self, recursive: bool = False) -> list[pafs.FileInfo]:
        selector = pafs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        try:
            return patiently(self.filesystem.get_file_info)(selector)
        except OSError as error:
            raise InputError(f"{self.name}: {error}") from error

    def make_folder(self) -> None:
        if self.is_local:  # object stores have no folders to make
            self.filesystem.create_dir(self.path)

    @patiently
    def remove_folder(self) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_dir(self.path)

    def reader(self) -> pa.NativeFile:
        if self.is_local:
            return pa.memory_map(self.path)
        return self.filesystem.open_input_file(self.path)

    @patiently
    def read_table(self) -> pa.Table:
        with self.reader() as file:
            return pa.ipc.open_file(file).read_all()

    @patiently
    def read_batch(self, index: int) -> pa.RecordBatch:
        with self.reader() as file:
            return pa.ipc.open_file(file).get_batch(index)

    @patiently
    def write_table(self, table: pa.Table) -> None:
        """Under another name at first, since the table may be mapped from the file it replaces."""
        draft = self.sibling(f".{self.basename}.new") if self.is_local else self
        with draft.writer() as file, pa.ipc.new_file(file, table.schema) as out:
            out.write(table)
        if self.is_local:
            self.filesystem.move(draft.path, self.path)

    @patiently
    def share_with(self, other: "Place") -> None:
        """On a disk the two are one file, so it must never be written to again."""
        if self.is_local:
            os.link(self.path, other.path)
        else:
            self.filesystem.copy_file(self.path, other.path)

    def writer(self) -> pa.NativeFile:
        return self.filesystem.open_output_stream(self.path, compression=None)

    @patiently
    def read(self) -> bytes:
        with self.filesystem.open_input_file(self.path) as file:
            return file.read()

    @patiently
    def write(self, content: bytes) -> None:
        """Write the whole file or nothing. An object store does that by itself."""
        draft = self.sibling(f".{self.basename}.{os.getpid()}") if self.is_local else self
        with draft.writer() as file:
            file.write(content)
        if self.is_local:
            self.filesystem.move(draft.path, self.path)


def absolute_name(source: str) -> str:
    """A path, glob or URI that means the same from any folder, and is safe to record."""
    if "://" in source:
        return public_uri(source)
    return os.path.abspath(Path(source).expanduser())  # noqa: PTH100 - `resolve` would follow links
