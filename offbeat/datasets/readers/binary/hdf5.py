"""Access to HDF5 files that never leaves the file, for the dialects built on the format."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from offbeat.datasets.limits import NESTING
from offbeat.datasets.readers.base import SourceFile, decoding
from offbeat.datasets.readers.tensors import Column
from offbeat.datasets.readers.trees import nodes

Group = Any  # an h5py.Group, or a whole h5py.File
_MAGIC = b"\x89HDF\r\n\x1a\n"
_MAGIC_OFFSETS = (0, 512, 1024, 2048)  # a user block may come first
_BUFFER_BYTES = 64 << 10  # HDF5 makes many tiny reads, each a request to an object store


def is_hdf5(head: bytes) -> bool:
    return any(head.startswith(_MAGIC, offset) for offset in _MAGIC_OFFSETS)


def has_members(file: SourceFile, head: bytes, *names: str) -> bool:
    """Whether this is an HDF5 file with all these names at its top level."""
    if not is_hdf5(head):
        return False
    with opened(file, "HDF5") as root:
        return all(root.id.links.exists(name.encode()) for name in names)


@contextmanager
def opened(file: SourceFile, format_name: str) -> Iterator[Group]:
    import h5py

    with (
        decoding(file.name, format_name),
        io.BufferedReader(file.open(), _BUFFER_BYTES) as source,
        h5py.File(source, "r") as root,
    ):
        yield root


def member(group: Group, name: str) -> Any:
    """A dataset or group that is stored in this very file."""
    import h5py

    link = group.get(name, getlink=True)
    if link is None:
        raise KeyError(f"{group.name}/{name}".lstrip("/"))
    if not isinstance(link, h5py.HardLink):  # a soft link can lead through an external one
        raise ValueError(f"{name!r} is a link, and links are not followed")
    node = group[name]
    if isinstance(node, h5py.Dataset) and (node.is_virtual or node.external):
        raise ValueError(f"{name!r} keeps its data in other files, which are not opened")
    return node


def column(group: Group, name: str, depth: int = 0) -> Column:
    """A dataset, or a group as the mapping of what it holds."""
    import h5py

    node = member(group, name)
    if isinstance(node, h5py.Dataset):
        return node
    if depth >= NESTING:
        raise ValueError(f"groups are nested more than {NESTING} deep")
    fields = node if isinstance(node, h5py.Group) else ()  # a named datatype holds nothing
    return nodes.Group(fields, lambda field: column(node, field, depth + 1))
