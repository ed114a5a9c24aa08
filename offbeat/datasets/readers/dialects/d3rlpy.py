"""d3rlpy's HDF5 files. Neither version stores the observation after an episode's last step."""

from collections.abc import Container, Iterator
from itertools import count, takewhile

import pyarrow as pa

from offbeat.datasets.readers import base
from offbeat.datasets.readers.base import Declared, Part, Reader, SourceFile
from offbeat.datasets.readers.binary import hdf5
from offbeat.datasets.readers.episodes import checked_steps, stored_episode
from offbeat.datasets.readers.tensors import Column, as_scalars, read_rows, row_bytes

_STORED_AS = {"obs": "observations", "action": "actions", "reward": "rewards"}


class D3rlpyV1Reader(Reader):
    name = "d3rlpy v1"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        marks = ("episode_terminals", "discrete_action")
        return any(hdf5.has_members(file, head, mark) for mark in marks)

    def parts(self, file: SourceFile) -> list[Part]:
        with hdf5.opened(file, self.name) as root:
            arrays = _flat_arrays(root)
            return base.even_parts(file, checked_steps("the file", arrays), row_bytes(arrays))

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with hdf5.opened(part.file, self.name) as root:
            arrays = _flat_arrays(root)
            for span in base.table_spans(part.selector, row_bytes(arrays)):
                rows = {name: read_rows(a, span.start, span.stop) for name, a in arrays.items()}
                # `terminals` can be set a row early as well, so it counts only at an episode's end.
                terminal, ends = (
                    as_scalars(rows.pop(name)).to_numpy(zero_copy_only=False) != 0
                    for name in ("terminals", "episode_terminals")
                )
                flags = {"terminated": ends & terminal, "truncated": ends & ~terminal}
                yield pa.table(rows | {"reward": as_scalars(rows["reward"])} | flags)

    def declared(self, file: SourceFile) -> Declared:
        with hdf5.opened(file, self.name) as root:
            if "discrete_action" not in root:
                return Declared(layout=self.name)
            discrete = hdf5.member(root, "discrete_action")[()]
            return Declared(action_space="discrete" if discrete else "continuous", layout=self.name)


class D3rlpyV2Reader(Reader):
    name = "d3rlpy v2"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return hdf5.has_members(file, head, "num_episodes", "columns")

    def parts(self, file: SourceFile) -> list[Part]:
        with hdf5.opened(file, self.name) as root:
            episodes = int(hdf5.member(root, "num_episodes")[()])
            if not 0 <= episodes <= len(root) or f"rewards_{episodes}" in root:
                raise ValueError(f"it does not hold the {episodes:,} episodes that it states")
            return base.even_parts(file, episodes, file.size // max(episodes, 1))

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with hdf5.opened(part.file, self.name) as root:
            yield from base.merged(
                table for number in part.selector for table in _episode(root, number, part.file)
            )

    def declared(self, file: SourceFile) -> Declared:
        return Declared(layout=self.name)


def _flat_arrays(root: hdf5.Group) -> dict[str, Column]:
    ends = "episode_terminals" if "episode_terminals" in root else "terminals"
    stored_as = _STORED_AS | {"terminals": "terminals", "episode_terminals": ends}
    return {name: hdf5.column(root, stored) for name, stored in stored_as.items()}


def _episode(root: hdf5.Group, number: int, file: SourceFile) -> Iterator[pa.Table]:
    arrays = {name: _series(root, f"{stored}_{number}") for name, stored in _STORED_AS.items()}
    terminated = bool(hdf5.member(root, f"terminated_{number}")[()])
    ends = {"terminated": terminated, "truncated": not terminated}
    return stored_episode(file.label, number, arrays, 0, **ends)


def _series(root: hdf5.Group, name: str) -> Column:
    """One array, or the members of a tuple, which are stored as `name_0`, `name_1`..."""
    members = takewhile(lambda index: f"{name}_{index}" in root, count())
    fields = {str(index): hdf5.column(root, f"{name}_{index}") for index in members}
    return fields or hdf5.column(root, name)
