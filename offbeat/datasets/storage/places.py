"""Paths on any filesystem that pyarrow knows."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import parse_qs, urlencode

import pyarrow as pa
import pyarrow.fs as pafs

from offbeat.core.uris import public_uri
from offbeat.errors import InputError


@dataclass(frozen=True)
class Place:
    """A file or folder, on this machine or in an object store."""

    filesystem: pafs.FileSystem
    path: str
    name: str  # as the user would write it, without options or credentials

    @classmethod
    def parse(cls, text: str | os.PathLike[str]) -> Self:
        text = os.fspath(text)
        if "://" not in text:
            return cls(pafs.LocalFileSystem(), Path(text).expanduser().resolve().as_posix(), text)
        name = public_uri(text)
        try:
            filesystem, path = pafs.FileSystem.from_uri(_self_contained(text))
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{name}: {str(error).replace(text, name)}") from None
        return cls(filesystem, path.rstrip("/"), name)

    def __truediv__(self, child: str) -> "Place":
        return Place(self.filesystem, f"{self.path}/{child}", f"{self.name.rstrip('/')}/{child}")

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
            return self.filesystem.get_file_info(self.path)
        except OSError as error:
            raise InputError(f"{self.name}: {error}") from error

    def exists(self) -> bool:
        return self.info().type != pafs.FileType.NotFound

    def children(self, recursive: bool = False) -> list[pafs.FileInfo]:
        selector = pafs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        try:
            return self.filesystem.get_file_info(selector)
        except OSError as error:
            raise InputError(f"{self.name}: {error}") from error

    def make_folder(self) -> None:
        if self.is_local:  # object stores have no folders to make
            self.filesystem.create_dir(self.path)

    def remove_folder(self) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_dir(self.path)

    def reader(self) -> pa.NativeFile:
        if self.is_local:
            return pa.memory_map(self.path)
        return self.filesystem.open_input_file(self.path)

    def read_table(self) -> pa.Table:
        with self.reader() as file:
            return pa.ipc.open_file(file).read_all()

    def write_table(self, table: pa.Table) -> None:
        """Under another name at first, since the table may be mapped from the file it replaces."""
        draft = self.sibling(f".{self.basename}.new") if self.is_local else self
        with draft.writer() as file, pa.ipc.new_file(file, table.schema) as out:
            out.write(table)
        if self.is_local:
            self.filesystem.move(draft.path, self.path)

    def writer(self) -> pa.NativeFile:
        return self.filesystem.open_output_stream(self.path, compression=None)

    def read(self) -> bytes:
        with self.filesystem.open_input_file(self.path) as file:
            return file.read()

    def write(self, content: bytes) -> None:
        """Write the whole file or nothing. An object store does that by itself."""
        draft = self.sibling(f".{self.basename}.{os.getpid()}") if self.is_local else self
        with draft.writer() as file:
            file.write(content)
        if self.is_local:
            self.filesystem.move(draft.path, self.path)


def _self_contained(uri: str) -> str:
    """Keeps an S3 client whose server and keys are given from asking Amazon about either.

    Without an endpoint Arrow looks the bucket's region up, and the AWS library asks EC2's metadata
    address for defaults unless the environment, which Ray's workers inherit, forbids it.
    """
    address, _, query = uri.partition("?")
    if not address.startswith("s3://"):
        return uri
    if "endpoint_override" not in parse_qs(query):
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        if not endpoint:
            return uri
        query = "&".join(filter(None, [query, urlencode({"endpoint_override": endpoint})]))
    if os.environ.get("AWS_ACCESS_KEY_ID") or public_uri(address) != address:
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    return f"{address}?{query}"


def absolute_name(source: str) -> str:
    """A path, glob or URI that means the same from any folder, and is safe to record."""
    if "://" in source:
        return public_uri(source)
    return os.path.abspath(Path(source).expanduser())  # noqa: PTH100 - `resolve` would follow links
