"""Writes a file and reads it back the way the pipeline does."""

import base64
import pickle

import pyarrow as pa
import pyarrow.fs as pafs

from offbeat.datasets.readers import reader_for
from offbeat.datasets.readers.base import SourceFile


def saved(folder, content):
    path = folder / "log"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return SourceFile(pafs.LocalFileSystem(), str(path), "log", path.stat().st_size, 0)


def tables(folder, content, columns=None):
    file = saved(folder, content)
    reader = reader_for(file)
    return [table for part in reader.parts(file) for table in reader.read(part, columns)]


def rows(folder, content, columns=None):
    return [row for table in tables(folder, content, columns) for row in table.to_pylist()]


def declared(folder, content):
    file = saved(folder, content)
    return reader_for(file).declared(file)


def packed(value):
    return base64.b64encode(pa.compress(pickle.dumps(value, 5), "lz4", asbytes=True)).decode()


def use_small_blocks(patch, length):
    patch.setattr("offbeat.datasets.readers.textual.text.BLOCK_LENGTH", length)
    patch.setattr("offbeat.datasets.readers.textual.json_rows._CHUNK_LENGTH", length)
