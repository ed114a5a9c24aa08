import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.errors import InputError
from tests.datasets.logs import prepared, transitions
from tests.datasets.readers.text_files import doubts, rows, use_small_blocks

NAMES = ("obs", "reward", "action")
BODY = "0,1,left\n0.5,2,right\n"
ROWS = [dict(zip(NAMES, line.split(","), strict=True)) for line in BODY.split()]
SAVED = {
    "no header": BODY,
    "the same header": "obs,reward,action\n" + BODY,
    "another header": "x,r,a\n" + BODY,
    "a header in another order": "Reward,Obs,Action\n1,0,left\n2,0.5,right\n",
    "a title": "Boiler 4, March\n\n" + BODY,
    "a title and a header": "Boiler,,\nx,r,a\n" + BODY,
    "comments": "# 2 rows\n# of 3, 4, 5\n" + BODY,
    "blank lines": "\n\n" + BODY,
    "a sep line": "sep=:\n" + BODY.replace(",", ":"),
    "decimal commas": "0;1;left\n0,5;2;right\n",
    "trailing separators": BODY.replace("\n", ",\n"),
    "commas and spaces": BODY.replace(",", ", "),
    "spaces": BODY.replace(",", " "),
    "spaces below a comment": "# 2 by 3\n" + BODY.replace(",", " "),
    "spaces below names with commas": "# x,r,a\n" + BODY.replace(",", " "),
    "spaces and decimal commas": "0 1 left\n0,5 2 right\n",
    "aligned": '    x   r  a\n    0   1  "left" \n  0.5   2  right\n',
}


@pytest.mark.parametrize("way", SAVED)
def test_no_row_is_lost_and_no_header_is_a_row(tmp_path, way):
    assert rows(tmp_path, SAVED[way], names=NAMES) == ROWS
    assert not doubts(tmp_path, SAVED[way], names=NAMES)


@pytest.mark.parametrize("first", ["NA,NA,left", "0.5,,", "0,ERR,left", "#DIV/0!,1,left", ",,left"])
def test_a_first_row_with_gaps_is_data(tmp_path, first):
    assert rows(tmp_path, f"{first}\n{BODY}", names=NAMES)[1:] == ROWS


def test_numbered_columns_beside_a_name_are_a_header(tmp_path):
    assert len(rows(tmp_path, "0,1,action\n0.5,2.5,1\n", names=NAMES)) == 1


@pytest.mark.parametrize("text", ["0,1,2\n0.5,1.5,2.5\n", "a,b,c\nhot,good,up\nhot,bad,up\n"])
def test_a_row_that_may_be_a_header_is_kept_with_a_warning(tmp_path, text):
    assert len(rows(tmp_path, text, names=NAMES)) == text.count("\n")
    assert "was read as data" in doubts(tmp_path, text, names=NAMES)


@pytest.mark.parametrize("names", [("a",), ("a", "b"), ("a", "b", "c", "d")])
@pytest.mark.parametrize(
    "text", ["1,2,3\n4,5,6\n", "1 2 3\n", "[1,2,3]\n[4,5,6]\n", "[[1,2,3],[4,5,6],[7,8,9]]"]
)
def test_a_count_that_does_not_match_is_refused(tmp_path, text, names):
    with pytest.raises(InputError, match=f"line 1: --names gives {len(names)} name.*has 3 cells"):
        rows(tmp_path, text, names=names)


def test_a_repeated_name_is_refused(tmp_path):
    with pytest.raises(InputError, match="--names gives a more than once"):
        rows(tmp_path, BODY, names=("a", "b", "a"))


@pytest.mark.parametrize("text", ["1.5 2 3\n4 5 6\n", "[1, 2]\n[3, 4]\n", "[[1, 2], [3, 4]]"])
def test_rows_without_names_are_refused_with_the_option(tmp_path, text):
    with pytest.raises(InputError, match=r"log, line 1: .*--names"):
        rows(tmp_path, text)


def test_prose_is_no_table(tmp_path):
    with pytest.raises(InputError, match="not in a format"):
        rows(tmp_path, "taken on Monday\nby rig 4\nsee the notes\n")


@pytest.mark.parametrize("header", ["", "obs_0 obs_1 action reward"])
def test_savetxt_defaults(tmp_path, header):
    np.savetxt(tmp_path / "log.txt", [[1, 2, 0.5, 1], [3, 4, -0.5, 0]], header=header)
    names = () if header else "obs_0,obs_1,action,reward"
    store = prepared(tmp_path / "log.txt", names=names)
    assert transitions(store) == [([1, 2], [0.5], 1, [3, 4], False)]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.lists(st.integers(-999, 999), min_size=3, max_size=3), min_size=1, max_size=20),
    st.sampled_from([" ", ",", ", ", "\t", ";"]),
    st.sampled_from(["%.18e", "%d", "%9.2f"]),
    st.sampled_from(["", "made by rig 4", "x{0}y{0}z"]),
)
def test_whatever_savetxt_writes_comes_back(tmp_path_factory, values, delimiter, fmt, header):
    text = io.StringIO()
    np.savetxt(text, values, fmt, delimiter, header=header.format(delimiter))
    found = rows(tmp_path_factory.getbasetemp(), text.getvalue(), names=NAMES)
    assert [[float(row[name]) for name in NAMES] for row in found] == values


CELLS = st.sampled_from(
    [
        st.integers(-(2**50), 2**50),
        st.floats(-1e30, 1e30),
        st.lists(st.integers(0, 9), min_size=2, max_size=2),
    ]
)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.data(), CELLS, st.booleans(), st.booleans(), st.integers(1, 40))
def test_json_arrays_survive_any_block_boundary(
    tmp_path_factory, data, first, one_a_line, has_header, length
):
    row = st.tuples(first, st.booleans(), st.just("up"))
    values = data.draw(st.lists(row, min_size=1, max_size=5))
    listed = [("x", "r", "a")] * has_header + values
    text = "\n".join(map(json.dumps, listed)) if one_a_line else json.dumps(listed, indent=1)
    with pytest.MonkeyPatch.context() as patch:
        use_small_blocks(patch, length)
        found = rows(tmp_path_factory.getbasetemp(), text, names=NAMES)
    assert [tuple(row.values()) for row in found] == values


@pytest.mark.parametrize("text", ['{"a": 1}', '[{"a": 1}]'])
def test_json_objects_keep_their_own_names(tmp_path, text):
    assert rows(tmp_path, text, names=NAMES) == [{"a": 1}]
