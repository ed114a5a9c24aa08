import pyarrow as pa
import pytest

from offbeat.datasets.readers.binary.arrow import ArrowReader
from offbeat.errors import InputError
from tests.datasets.readers.binary_files import format_of, listed, read, shrink, source, tables

COLUMNS = {"obs": [[0.0], [1.0], None, [3.0]], "action": ["a", "b", "a", "c"]}


def write(path, new_writer, compression=None):
    table = pa.table(COLUMNS)
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new_writer(str(path), table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=2)
    return path


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize(("new_writer", "parts"), [(pa.ipc.new_file, 2), (pa.ipc.new_stream, 1)])
def test_files_and_streams(tmp_path, monkeypatch, new_writer, parts, compression):
    path = write(tmp_path / "log", new_writer, compression)
    assert format_of(path) == "Arrow"
    assert len(tables(path)) == 1
    shrink(monkeypatch)
    assert len(ArrowReader().parts(source(path))) == parts
    assert len(tables(path)) == 4
    assert read(path) == COLUMNS


@pytest.mark.parametrize(
    ("damage", "message"), [(lambda b: b[:-8], "cut short"), (lambda b: b + b, "more data follows")]
)
def test_a_stream_must_end_where_the_file_does(tmp_path, damage, message):
    path = write(tmp_path / "log", pa.ipc.new_stream)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"^log: .*{message}"):
        read(path)


def test_hugging_face_metadata_holds_no_rows(tmp_path):
    for name in ("data-00000-of-00001.arrow", "state.json", "more.json"):
        (tmp_path / name).touch()
    assert [file.name for file in ArrowReader().sidecars(listed(tmp_path))] == ["state.json"]
