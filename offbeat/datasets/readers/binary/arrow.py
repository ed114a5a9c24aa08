"""Arrow IPC files (Feather version 2) and streams."""

import posixpath
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from offbeat.datasets.readers import base
from offbeat.datasets.readers.base import Declared, Part, Reader, SourceFile, decoding

_FILE_MAGIC = b"ARROW1\0\0"
_MESSAGE_MARK = b"\xff\xff\xff\xff"
_END_OF_STREAM = _MESSAGE_MARK + bytes(4)
_HUGGING_FACE_SIDECARS = ("dataset_info.json", "state.json")


@dataclass(frozen=True)
class WrittenFile(SourceFile):
    """Rows that were in memory, with what their layout there declared."""

    declared: Declared = field(default_factory=Declared)


class ArrowReader(Reader):
    name = "Arrow"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return head.startswith((_FILE_MAGIC, _MESSAGE_MARK))

    def parts(self, file: SourceFile) -> list[Part]:
        with decoding(file.name, self.name), file.open() as source:
            if source.read(len(_FILE_MAGIC)) != _FILE_MAGIC:
                return [Part(file, file.size)]  # a stream has no index to cut by
            reader = pa.ipc.open_file(source)
            if not (count := reader.num_record_batches):
                return []
            first_bytes = reader.get_batch(0).get_total_buffer_size()  # after decompression
            return base.even_parts(file, count, max(first_bytes, file.size // count))

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with decoding(part.file.name, self.name), part.file.open() as source:
            if part.selector is None:
                batches = _stream_batches(source)
            else:
                batches = map(pa.ipc.open_file(source).get_batch, part.selector)
            yield from base.merged(table for batch in batches for table in _tables(batch))

    def declared(self, file: SourceFile) -> Declared:
        return file.declared if isinstance(file, WrittenFile) else Declared()

    def sidecars(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        folders = {posixpath.dirname(file.path) for file in files if file.path.endswith(".arrow")}
        paths = {posixpath.join(at, name) for at in folders for name in _HUGGING_FACE_SIDECARS}
        return [file for file in files if file.path in paths]


def _stream_batches(source: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    # pyarrow takes a stream cut between two batches for a whole one.
    mark = len(_END_OF_STREAM)
    if source.read_at(mark, max(source.size() - mark, 0)) != _END_OF_STREAM:
        raise ValueError("the stream has no end mark, so it was cut short or never closed")
    source.seek(0)
    yield from pa.ipc.open_stream(source)
    if source.tell() < source.size():
        raise ValueError("more data follows the end of the stream")


def _tables(batch: pa.RecordBatch) -> Iterator[pa.Table]:
    batch.validate(full=True)  # IPC buffers are used as stored, and a bad offset would crash
    for span in base.table_spans(range(len(batch)), batch.nbytes // max(len(batch), 1)):
        yield pa.Table.from_batches([batch.slice(span.start, len(span))])
