import bz2
import gzip
import io
import zipfile

import numpy as np
import pyarrow as pa
import pytest

from offbeat.datasets import limits
from offbeat.datasets.readers import reader_for
from offbeat.errors import InputError
from tests.datasets.logs import warnings_of
from tests.datasets.readers.text_files import doubts, rows, saved, use_small_blocks

CSV = "obs,action\n1.5,café\n2,€\n"
JSON = '{"obs": "1.5", "action": "café"}\n{"obs": "2", "action": "€"}\n'
ROWS = [{"obs": "1.5", "action": "café"}, {"obs": "2", "action": "€"}]
LONG = ("obs,action\n" + "".join(f"{step},{step % 7}\n" for step in range(20_000))).encode()


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": lambda data: zipped({"a": data}),
    "gz in zip": lambda data: zipped({"a": gzip.compress(data)}),
}


@pytest.mark.parametrize("text", [CSV, JSON])
@pytest.mark.parametrize("kind", COMPRESSORS)
def test_compression_is_found_from_content(tmp_path, text, kind):
    assert rows(tmp_path, COMPRESSORS[kind](text.encode())) == ROWS


@pytest.mark.parametrize("kind", ["gz", "bz2", "zst"])
def test_compressed_files_joined_end_to_end(tmp_path, kind):
    assert rows(tmp_path, COMPRESSORS[kind](JSON.encode()) * 2) == ROWS * 2


@pytest.mark.parametrize("kept", [20, 2000, -1])
@pytest.mark.parametrize("kind", COMPRESSORS)
def test_a_truncated_file_is_named(tmp_path, kind, kept):
    with pytest.raises(InputError, match=r"^log.*cut short"):
        rows(tmp_path, COMPRESSORS[kind](LONG)[:kept])


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_a_corrupt_file_is_named(tmp_path, kind):
    data = COMPRESSORS[kind](LONG)
    with pytest.raises(InputError, match=r"^log"):
        rows(tmp_path, data[:1000] + bytes(500) + data[1400:])


def test_zip_members_come_in_natural_order_without_clutter(tmp_path):
    clutter = dict.fromkeys(["__MACOSX/._p2", "logs/.DS_Store", "README.md"], b"\0\5\0\0")
    data = zipped({"p10": "a,b\n10,x\n", "p2": "b;a\ny;2\n", "logs/": ""} | clutter)
    assert rows(tmp_path, data) == [{"a": "2", "b": "y"}, {"a": "10", "b": "x"}]


def test_errors_name_the_zip_member(tmp_path):
    with pytest.raises(InputError, match="log/second, line 4: expected 2 cells"):
        rows(tmp_path, zipped({"first": CSV, "second": CSV + "3"}))


def test_binary_content_is_not_taken_for_text(tmp_path):
    arrays = io.BytesIO()
    np.savez(arrays, obs=np.array([44], np.uint8))
    noise = np.random.default_rng(0).bytes(5000)
    for data in (gzip.compress(arrays.getvalue()), noise, gzip.compress(noise), bytes(100)):
        with pytest.raises(InputError, match="not in a format"):
            rows(tmp_path, data)


@pytest.mark.parametrize("text", [CSV, JSON])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends(tmp_path, text, encoding, line_end):
    assert rows(tmp_path, text.replace("\n", line_end).encode(encoding)) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-8", "cp1252"])
def test_a_table_of_symbols_is_decoded_although_it_is_no_prose(tmp_path, encoding):
    text = "A|B|ÉTÉ\n" + "±|°µ|€\n" * 50
    assert rows(tmp_path, text.encode(encoding)) == [{"A": "±", "B": "°µ", "ÉTÉ": "€"}] * 50


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "cell"), [("状态", "1.5"), ("наблюдение", "2"), ("obs", "向左转弯")]
)
def test_utf_16_without_a_mark_in_other_scripts(tmp_path, encoding, name, cell):
    text = f"{name},action\n" + f"{cell},{cell}\n" * 50
    assert rows(tmp_path, text.encode(encoding)) == [{name: cell, "action": cell}] * 50


def test_windows_1252_that_shows_late(tmp_path):
    assert rows(tmp_path, LONG + b"1,caf\xe9\n")[-1] == {"obs": "1", "action": "café"}


@pytest.mark.parametrize("text", [CSV, JSON])
@pytest.mark.parametrize(
    ("word", "encoding"),
    [("нагрев", "cp1251"), ("ソフト", "cp932"), ("加热", "gbk"), ("é", "cp037"), ("é", "utf-16")],
)
def test_a_named_encoding(tmp_path, text, word, encoding):
    data = text.replace("café", word).replace("€", "x").encode(encoding)
    assert rows(tmp_path, gzip.compress(data), encoding=encoding)[0]["action"] == word
    assert not doubts(tmp_path, data, encoding=encoding)


@pytest.mark.parametrize(
    ("saved_as", "named"), [("utf-8-sig", "cp1251"), ("utf-16", "utf-8"), ("utf-16-be", "utf-16")]
)
def test_what_the_file_shows_completes_or_outranks_the_name(tmp_path, saved_as, named):
    assert rows(tmp_path, CSV.encode(saved_as), encoding=named) == ROWS


@pytest.mark.parametrize("start", [b"obs,action\n", LONG], ids=["early", "late"])
def test_a_guessed_encoding_is_warned_of(tmp_path, monkeypatch, start):
    use_small_blocks(monkeypatch, 50_000)
    warning = doubts(tmp_path, start + "1,нагрев\n".encode("cp1251"))
    assert all(part in warning for part in ("log: it is not UTF-8", "'íàãðåâ'", "--encoding"))


def test_the_warning_of_a_later_file_reaches_the_user(tmp_path):
    for name, encoding in (("a", "utf-8"), ("b", "cp1251")):
        (tmp_path / name).write_text("obs,action\n1,нагрев\n2,простой\n", encoding)
    assert "b: it is not UTF-8" in warnings_of([tmp_path / "a", tmp_path / "b"])


def test_a_guess_that_touches_no_column_in_use_is_not_warned_of(tmp_path):
    (tmp_path / "a").write_text("Котёл\nobs,action,note\n1,0,нагрев\n2,1,\n", "cp1251")
    assert not warnings_of(tmp_path / "a")


def test_utf_8_is_warned_of_only_under_another_name(tmp_path):
    assert not doubts(tmp_path, CSV)
    assert "looks like UTF-8" in doubts(tmp_path, CSV, encoding="cp1251")


@pytest.mark.parametrize("named", [None, "utf-8", "ascii"])
def test_bytes_that_the_encoding_lacks_are_refused(tmp_path, named):
    with pytest.raises(InputError, match=r"log: damaged, or not in .*--encoding"):
        rows(tmp_path, b"a,b\n1,\x81\x8d\n", encoding=named)


def test_a_bomb_is_refused_before_any_row_is_parsed(tmp_path, monkeypatch):
    file = saved(tmp_path, COMPRESSORS["zst"](b"a,b\n" + b"1,2\n" * 2_000_000))
    reader = reader_for(file)
    monkeypatch.setattr(limits, "EXPANSION_FREE_BYTES", 7_000_000)
    with pytest.raises(InputError, match="log: expands to more than 500 times"):
        reader.parts(file)


def test_truncated_utf_16(tmp_path):
    with pytest.raises(InputError, match="log: damaged"):
        rows(tmp_path, CSV.encode("utf-16")[:-1])


def test_expansion_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_FREE_BYTES", 1000)
    with pytest.raises(InputError, match="log: expands to more than 500 times"):
        rows(tmp_path, bz2.compress(b"a,b\n" * 100_000))


@pytest.mark.parametrize("start", ["a,b\n1,", '[\n{"a": "'])
def test_line_limit(tmp_path, monkeypatch, start):
    monkeypatch.setattr(limits, "LINE_LENGTH", 1000)
    with pytest.raises(InputError, match="log, line 2: longer than the limit of 1,000"):
        rows(tmp_path, start + "x" * 2000)
