"""Minari datasets stored as an Arrow or Parquet file for each episode."""

import math
import posixpath
import re
from collections.abc import Container, Iterator, Sequence

import numpy as np
import pyarrow as pa

from offbeat.datasets.readers.base import Declared, Part, Reader, SourceFile, decoding, table_spans
from offbeat.datasets.readers.binary.arrow import ArrowReader
from offbeat.datasets.readers.binary.jpeg import decode_frames
from offbeat.datasets.readers.binary.parquet import ParquetReader, open_parquet
from offbeat.datasets.readers.dialects import minari
from offbeat.datasets.readers.episodes import episode_table
from offbeat.datasets.readers.tensors import nested, struct, to_arrow

_EPISODE_FILE = re.compile(r"(^|/)\d+/part-0\.(arrow|parquet)$")


class MinariArrowReader(Reader):
    name = "Minari Arrow"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        # The content is a plain table: only its place in a dataset says the last row is padding.
        storage = _storage(file)
        if not (_EPISODE_FILE.search(file.path) and storage.recognises(file, head)):
            return False
        with decoding(file.name, storage.name), file.open() as source:
            is_arrow = isinstance(storage, ArrowReader)
            schema = (
                pa.ipc.open_file(source).schema if is_arrow else open_parquet(source).schema_arrow
            )
            return set(minari.STORED_AS.values()) <= set(schema.names)

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        file, storage = part.file, _storage(part.file)
        stored = list(minari.STORED_AS.values())
        with decoding(file.name, self.name):
            metadata = _metadata(file)
            step = 0
            held: list[pa.Table] = []
            for piece in storage.parts(file):
                for table in storage.read(piece, stored):
                    # A row is a step only once another follows it, so the last is held back.
                    rows = pa.concat_tables([*held, table.select(stored)])
                    yield from _steps(file, step, rows, metadata)
                    step, held = step + len(rows) - 1, [rows[-1:]]

    def declared(self, file: SourceFile) -> Declared:
        with decoding(file.name, self.name):
            return _metadata(file).declared(file.hints.rules)

    def sidecars(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        episodes = {posixpath.dirname(f.path) for f in files if _EPISODE_FILE.search(f.path)}
        return minari.sidecars(episodes | set(map(posixpath.dirname, episodes)), files)


def _storage(file: SourceFile) -> Reader:
    return ParquetReader() if file.path.endswith(".parquet") else ArrowReader()


def _metadata(file: SourceFile) -> minari.Metadata:
    folder = posixpath.dirname(posixpath.dirname(file.path))
    return minari.load_metadata(file.filesystem, folder) or minari.Metadata.parse({})


def _steps(
    file: SourceFile, first: int, rows: pa.Table, metadata: minari.Metadata
) -> Iterator[pa.Table]:
    episode = posixpath.dirname(file.label) or "0"
    size = rows.nbytes // len(rows) + _pixels(metadata.spaces["obs"])
    for span in table_spans(range(len(rows) - 1), 2 * size + len(episode)):
        columns = {
            role: _in_space(
                rows[stored].slice(span.start, len(span) + (role == "obs")).combine_chunks(),
                metadata.spaces.get(role, {}),
                file.hints.rules,
            )
            for role, stored in minari.STORED_AS.items()
        }
        yield episode_table(episode, range(first + span.start, first + span.stop), columns)


def _pixels(space: minari.Space) -> int:
    own = math.prod(space.get("shape", ())) if space.get("dtype") == "uint8" else 0
    return own + sum(map(_pixels, minari.subspaces(space).values()))


def _in_space(stored: pa.Array, space: minari.Space, rules: int) -> pa.Array:
    """A stored column with the field order, shape and pixels of its space."""
    if pa.types.is_struct(stored.type):
        members = minari.subspaces(space) or {field.name: {} for field in stored.type}
        return struct(
            {name: _in_space(stored.field(name), m, rules) for name, m in members.items()}
        )
    if pa.types.is_binary(stored.type):
        if "shape" not in space:
            raise ValueError(f"decoding its frames needs the dataset's {minari.METADATA}")
        return to_arrow(decode_frames(stored.to_pylist(), space["shape"]))
    shape = space.get("shape", _implied_shape(space) if rules > 1 else None)
    if pa.types.is_fixed_size_list(stored.type) and shape is not None:
        return nested(stored.flatten(), shape)
    return stored


def _implied_shape(space: minari.Space) -> tuple[int, ...] | None:
    if space.get("type") == "MultiBinary":
        return tuple(np.ravel(space["n"]).tolist())
    return np.shape(space["nvec"]) if "nvec" in space else None
