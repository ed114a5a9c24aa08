"""Minari datasets stored as one HDF5 file with a group for each episode."""

import posixpath
import re
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from offbeat.datasets.readers import base
from offbeat.datasets.readers.base import Declared, Part, Reader, SourceFile
from offbeat.datasets.readers.binary import hdf5
from offbeat.datasets.readers.binary.arrays import NOTES
from offbeat.datasets.readers.binary.jpeg import JpegFrames
from offbeat.datasets.readers.dialects import minari
from offbeat.datasets.readers.episodes import stored_episode
from offbeat.datasets.readers.tensors import Column, row_bytes, row_count

_EPISODE_GROUP = re.compile(r"episode_(0|[1-9]\d*)")


class MinariHdf5Reader(Reader):
    name = "Minari HDF5"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        if not hdf5.is_hdf5(head):
            return False
        with hdf5.opened(file, "HDF5") as root:
            return any(map(_EPISODE_GROUP.fullmatch, root))

    def parts(self, file: SourceFile) -> list[Part]:
        with hdf5.opened(file, self.name) as root:
            numbers = sorted(_episode_number(name) for name in root if name not in NOTES)
            arrays = _episode(root, numbers[0], _metadata(file, root))
            steps = row_count(arrays["action"]) or 0
            size = max(steps * row_bytes(arrays), file.size // len(numbers))
        return [
            Part(file, part.size, tuple(numbers[index] for index in part.selector))
            for part in base.even_parts(file, len(numbers), size)
        ]

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with hdf5.opened(part.file, self.name) as root:
            yield from base.merged(_tables(root, part))

    def declared(self, file: SourceFile) -> Declared:
        with hdf5.opened(file, self.name) as root:
            return _metadata(file, root).declared(file.hints.rules)

    def sidecars(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        places = (posixpath.split(file.path) for file in files)
        return minari.sidecars({at for at, name in places if name == "main_data.hdf5"}, files)


def _episode_number(name: str) -> int:
    if not (match := _EPISODE_GROUP.fullmatch(name)):
        raise ValueError(f"{name!r} is not an episode")
    return int(match[1])


def _metadata(file: SourceFile, root: hdf5.Group) -> minari.Metadata:
    beside = minari.load_metadata(file.filesystem, posixpath.dirname(file.path))
    return beside or minari.Metadata.parse(root.attrs)


def _tables(root: hdf5.Group, part: Part) -> Iterator[pa.Table]:
    metadata = _metadata(part.file, root)
    for number in part.selector:
        yield from stored_episode(part.file.label, number, _episode(root, number, metadata), 1)


def _episode(root: hdf5.Group, number: int, metadata: minari.Metadata) -> dict[str, Column]:
    group = hdf5.member(root, f"episode_{number}")
    return {
        role: _in_space(hdf5.column(group, stored), metadata.spaces.get(role, {}))
        for role, stored in minari.STORED_AS.items()
    }


def _in_space(stored: Column, space: minari.Space) -> Column:
    """Stored arrays with the field names, field order and pixels of their space."""
    if isinstance(stored, Mapping):
        fields = {name.removeprefix("_index_"): field for name, field in stored.items()}
        members = minari.subspaces(space) or {name: {} for name in fields}
        return {name: _in_space(fields[name], member) for name, member in members.items()}
    # Datasets from before JPEG storage do not say so, but their frames have the space's rank.
    shape = tuple(space.get("shape", ()))
    if space.get("dtype") == "uint8" and len(shape) >= 2 and len(stored.shape) <= 2:
        return JpegFrames(stored, shape)
    if not space and stored.dtype.metadata == {"vlen": np.uint8}:
        raise ValueError(f"decoding its frames needs the dataset's {minari.METADATA}")
    return stored
