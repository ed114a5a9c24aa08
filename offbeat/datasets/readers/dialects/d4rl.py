"""HDF5 files of flat arrays, one entry a step, as D4RL writes them."""

from collections.abc import Container, Iterator

import pyarrow as pa

from offbeat.datasets.readers.base import Part, Reader, SourceFile, even_parts
from offbeat.datasets.readers.binary import hdf5
from offbeat.datasets.readers.binary.array_layout import find_layout
from offbeat.datasets.readers.binary.arrays import NOTES, tables_from_arrays
from offbeat.datasets.readers.tensors import Column, row_bytes


class D4rlReader(Reader):
    name = "D4RL HDF5"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return hdf5.is_hdf5(head)

    def parts(self, file: SourceFile) -> list[Part]:
        with hdf5.opened(file, self.name) as root:
            arrays = _arrays(root)
            layout = find_layout(arrays)
            size = sum(row_bytes(arrays[name]) for name in layout.per_step + layout.with_finals)
            return even_parts(file, layout.steps, size)

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with hdf5.opened(part.file, self.name) as root:
            file = part.file
            yield from tables_from_arrays(
                _arrays(root), file.name, columns, part.selector, file.label
            )


def _arrays(root: hdf5.Group) -> dict[str, Column]:
    return {name: hdf5.column(root, name) for name in root if name not in NOTES}
