import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.datasets import limits
from offbeat.errors import InputError
from tests.datasets.readers.text_files import packed, rows, tables, use_small_blocks

LAYOUTS = {
    "lines": lambda objects: "".join(json.dumps(row) + "\n" for row in objects),
    "spaced lines": lambda objects: "".join(f"\n {json.dumps(row)} \n" for row in objects),
    "indented objects": lambda objects: "\n".join(json.dumps(row, indent=1) for row in objects),
    "array": json.dumps,
    "indented array": lambda objects: json.dumps(objects, indent=2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([20, 30], [20, 30]),
        ([20.0, 30], [20.0, 30.0]),
        ([float("nan"), float("-inf")], [float("nan"), float("-inf")]),
        ([2**63 - 1, 1], [9223372036854775807, 1]),
        ([2**64 + 1, 1], ["18446744073709551617", "1"]),
        ([2**53 + 1, 0.5], ["9007199254740993", "0.5"]),
        (["2024-01-02"], ["2024-01-02"]),
        ([1.5, True, "x", [1], None], ["1.5", "true", "x", "[1]", None]),
        ([[None, 1], [2], None], [[None, 1], [2], None]),
        ([[None, None], [None]], [[None, None], [None]]),
        ([[1], ["x"]], ["[1]", '["x"]']),
        ([{"b": 1}, {"a": 0.5}, None], [{"b": 1, "a": None}, {"b": None, "a": 0.5}, None]),
        ([{}, None], [{}, None]),
    ],
)
def test_cells_keep_their_meaning(tmp_path, layout, cells, expected):
    text = LAYOUTS[layout]([{"x": cell} for cell in cells])
    assert repr([row["x"] for row in rows(tmp_path, text)]) == repr(expected)


def test_missing_keys_are_null(tmp_path):
    assert rows(tmp_path, '{"a": 1}\n{"b": 2}') == [{"a": 1, "b": None}, {"a": None, "b": 2}]


@pytest.mark.parametrize(
    ("early", "late"),
    [
        (1, 0.5),
        (None, [None, 1]),
        ([], [None, 1]),
        ({}, {"a": 1}),
        (0.5, True),
        (None, "2024-01-02"),
    ],
)
def test_a_late_change_of_type(tmp_path, monkeypatch, early, late):
    use_small_blocks(monkeypatch, 1)
    assert repr(rows(tmp_path, LAYOUTS["lines"]([{"x": early}, {"x": late}]))[1]["x"]) == repr(late)


@pytest.mark.parametrize("length", [1, 1000])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n\n{"a": [1,', "line 3: the row is cut short"),
        ('{"a": 1}\n{"a": "x\n{"a": 1}\n', "line 2: the row is cut short"),
        ('{"a": 1}\nnull\n{"a": 1}\n', "line 2: expected a row"),
        ('{"a": 1}\n{"a": 1, "a": 2}\n', "line 2: .*key a appears twice"),
        ('[{"a": 1},\n{"a": 2}', "line 2: expected ',' or ']'"),
        ('[{"a": 1},\n', "line 2: .*found the end of the file"),
        ('// note\n{"a": 1, "b": 2}', "line 1: expected a row as a JSON object, found '/'"),
        ("[[1, 2]]", "line 1: expected a row as a JSON object"),
        ('{"a": ' + "[" * 17 + "]" * 17 + "}", "line.*nested deeper than the limit of 16"),
        pytest.param('{"a": [1]}\n{"a": ' + "[" * 100_000, "line 2: .*nested deeper", id="deep"),
        ('{"a": "\\ud800"}', "line.*surrogates"),
    ],
)
def test_broken_json_is_named(tmp_path, monkeypatch, text, message, length):
    use_small_blocks(monkeypatch, length)
    with pytest.raises(InputError, match=f"log, {message}"):
        rows(tmp_path, text)


def test_key_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "COLUMNS", 1)
    assert rows(tmp_path, '{"a": {"b": 1, "c": 2}}') == [{"a": '{"b": 1, "c": 2}'}]
    with pytest.raises(InputError, match="too many different keys"):
        rows(tmp_path, '{"a": 1, "b": 2}')


def test_packed_cells(tmp_path):
    objects = [{"obs": packed(np.float32([step, 2])), "t": step} for step in range(2)]
    [table] = tables(tmp_path, LAYOUTS["lines"](objects))
    assert table["obs"].type == pa.list_(pa.float32(), 2)
    assert table.to_pydict() == {"obs": [[0, 2], [1, 2]], "t": [0, 1]}


def test_packed_cells_of_unequal_shape_are_left_to_the_checks(tmp_path):
    objects = [{"obs": cell} for cell in (packed(np.ones(1)), None, packed(np.ones(2)))]
    assert rows(tmp_path, json.dumps(objects)) == [{"obs": [1]}, {"obs": None}, {"obs": [1, 1]}]


def test_a_damaged_packed_cell_is_named(tmp_path):
    cell = packed(np.ones(2))
    with pytest.raises(InputError, match=r"log, data row 1 .*column obs: not a packed"):
        rows(tmp_path, json.dumps([{"obs": cell}, {"obs": cell[:40]}]))


ROW = st.fixed_dictionaries(
    {
        "id": st.integers(-(2**63), 2**63 - 1),
        "obs": st.none() | st.lists(st.none() | st.floats(allow_nan=False), max_size=3),
        "info": st.none() | st.fixed_dictionaries({"note": st.none() | st.text('a"\\{]\né')}),
    }
)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(ROW, min_size=1, max_size=10), st.sampled_from(list(LAYOUTS)), st.integers(1, 300))
def test_any_rows_survive_any_block_boundary(tmp_path_factory, objects, layout, length):
    with pytest.MonkeyPatch.context() as patch:
        use_small_blocks(patch, length)
        assert rows(tmp_path_factory.getbasetemp(), LAYOUTS[layout](objects)) == objects
