"""HDF5 files as trees of arrays: flat ones, as D4RL writes them, and every other layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from offbeat.datasets.readers.base import SourceFile
from offbeat.datasets.readers.binary import hdf5
from offbeat.datasets.readers.binary.arrays import TreeReader, counters
from offbeat.datasets.readers.trees.nodes import Group


class D4rlReader(TreeReader):
    name = "HDF5"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return hdf5.is_hdf5(head)

    @contextmanager
    def tree(self, file: SourceFile) -> Iterator[Any]:
        with hdf5.opened(file, self.name) as root:
            stated = counters(root.attrs, root)
            yield Group(
                [*root, *stated],
                lambda name: stated[name] if name in stated else hdf5.column(root, name),
            )
