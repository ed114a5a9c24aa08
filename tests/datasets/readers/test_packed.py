import base64
import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.datasets import limits
from offbeat.datasets.readers.packed import is_packed, unpack

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def framed(pickled):
    return base64.b64encode(pa.compress(pickled, "lz4", asbytes=True)).decode()


def pack(value, protocol=5):
    return framed(pickle.dumps(value, protocol))


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize(
    "array",
    [
        GRID,
        GRID.T,
        GRID.transpose(1, 2, 0),
        GRID[:, ::2],
        GRID.astype(">i4"),
        GRID > 3,
        GRID[:0],
        np.frombuffer(b"read only", np.uint8),
        np.float64(2.5),
    ],
)
def test_numeric_arrays_come_back(array, protocol):
    result = unpack(pack(array, protocol))
    assert result.tolist() == array.tolist()
    assert result.dtype == array.dtype.newbyteorder("=")


def test_text_and_bytes_are_recognised():
    assert is_packed(pack(GRID))
    assert is_packed(pack(GRID).encode())
    assert not is_packed("left")


def test_numpy_1_names_are_read():
    pickled = pickle.dumps(GRID, 3).replace(b"numpy._core", b"numpy.core")
    assert unpack(framed(pickled)).tolist() == GRID.tolist()


def test_a_pickle_cannot_run_code(tmp_path):
    marker = tmp_path / "ran"
    with pytest.raises(ValueError, match=r"names os\.mkdir"):
        unpack(framed(f"cos\nmkdir\n(V{marker}\ntR.".encode()))
    assert not marker.exists()


@pytest.mark.parametrize("value", [np.array([None]), np.array(["a"]), {"a": GRID}, [1.0], 3])
def test_only_numeric_arrays_are_built(value):
    with pytest.raises(ValueError, match="not a packed numeric array"):
        unpack(pack(value))


def test_shape_must_match_the_bytes():
    pickled = pickle.dumps(np.zeros(7, np.uint8), 5).replace(b"K\x07", b"K\x09")
    with pytest.raises(ValueError, match=r"shape \(9,\) does not match its 7 bytes"):
        unpack(framed(pickled))


def test_a_huge_memo_index_is_not_allocated():
    with pytest.raises(ValueError, match="something other than an array"):
        unpack(framed(b"Nr\xff\xff\xff\x7f."))


def test_the_decompressed_size_is_capped(monkeypatch):
    monkeypatch.setattr(limits, "PACKED_BYTES", 1000)
    with pytest.raises(ValueError, match="limit of 1,000 bytes"):
        unpack(pack(np.zeros(1000)))


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 200), st.integers(0, 255))
def test_damage_gives_an_array_or_a_value_error(position, byte):
    pickled = bytearray(pickle.dumps(GRID, 5))
    pickled[position] = byte
    try:
        assert unpack(framed(bytes(pickled))).dtype.kind in "biuf"
    except ValueError as error:
        assert "not a packed numeric array" in str(error)
