import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.datasets import limits
from offbeat.errors import InputError
from tests.datasets.readers.text_files import rows, tables, use_small_blocks

BODY = '"[1,2]",left,0.5\n"[3,4]",,-1\n'
CLEAN = "obs,action,reward\n" + BODY
ROWS = [
    {"obs": "[1,2]", "action": "left", "reward": "0.5"},
    {"obs": "[3,4]", "action": None, "reward": "-1"},
]
SAVED = {
    "clean": CLEAN,
    "no last line end": CLEAN.strip(),
    "tabs": "obs\taction\treward\n[1,2]\tleft\t0.5\n[3,4]\t\t-1\n",
    "pipes": "obs|action|reward\n[1,2]|left|0.5\n[3,4]||-1\n",
    "semicolons": "obs;action;reward\n[1,2];left;0,5\n[3,4];;-1\n",
    "quoted decimal commas": CLEAN.replace("0.5", '"0,5"'),
    "sep line": "sep=:\nobs:action:reward\n[1,2]:left:0.5\n[3,4]::-1\n",
    "sep line beyond ASCII": 'sep=§\nobs§action§reward\n"[1,2]"§left§0.5\n[3,4]§§-1\n',
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,\n,\n"),
    "title": "Line 4, March\n\n" + CLEAN,
    "padded titles": "Export,,\nRows,2,\n,,\n" + CLEAN,
    "comment": "# one, two, three, four\n" + CLEAN,
    "group names": "input,output,output\n" + CLEAN,
    "savetxt": "# " + CLEAN,
    "padding": ' obs , action ,reward \n "[1,2]" , left , 0.5\n "[3,4]", , -1\n',
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing in the header": "obs,action,reward,\n" + BODY,
    "trailing in the rows": "obs,action,reward\n" + BODY.replace("\n", ",\n"),
    "trailing in some rows": "obs,action,reward\n" + BODY.replace("\n", ",\n", 1),
}


@pytest.mark.parametrize("way", SAVED)
def test_ways_of_saving_give_the_same_rows(tmp_path, way):
    assert rows(tmp_path, SAVED[way]) == ROWS


@pytest.mark.parametrize(
    ("header", "names"),
    [
        (",a,b", ["unnamed: 0", "a", "b"]),
        ("a,,b", ["a", "unnamed: 1", "b"]),
        ("a,b,", ["a", "b", "unnamed: 2"]),
        ("a,a,b", ["a", "duplicate 1: a", "b"]),
        ("0,1,action", ["0", "1", "action"]),
    ],
)
def test_column_names(tmp_path, header, names):
    assert rows(tmp_path, f"{header}\n7,8,9\n") == [dict(zip(names, "789", strict=True))]


def test_a_header_alone_keeps_its_columns(tmp_path):
    [table] = tables(tmp_path, "obs,action\n")
    assert (table.column_names, len(table)) == (["obs", "action"], 0)


def test_missing_value_words_are_left_to_the_checks(tmp_path):
    assert rows(tmp_path, "a,b\nNULL,NaN\n") == [{"a": "NULL", "b": "NaN"}]


@pytest.mark.parametrize(
    ("cells", "other", "expected"),
    [
        (["1,234", "0,5", "-2,5E-3"], "1", ["1.234", "0.5", "-2.5E-3"]),
        (["1,234"], "0,5", ["1.234"]),
        (["1,0", "1,10", "1,1"], "1", ["1.0", "1.10", "1.1"]),
        (["1.234"], "1", ["1.234"]),
        (["1.234,5", "2.000", "1\u00a0000,25"], "1", ["1234.5", "2000", "1000.25"]),
        (["1,234.5", "2,000", "1.125"], "1", ["1234.5", "2000", "1.125"]),
        (["0.5", "1.234"], "0,5", ["0.5", "1.234"]),
        (["[1,5]", "a,b", "31.01.2024"], "0,5", ["[1,5]", "a,b", "31.01.2024"]),
    ],
)
def test_decimal_marks(tmp_path, cells, other, expected):
    text = "x;y\n" + "".join(f"{cell};{other}\n" for cell in cells)
    assert [row["x"] for row in rows(tmp_path, text, ["x"])] == expected


def test_a_pair_beside_decimal_points_is_not_a_number(tmp_path):
    assert rows(tmp_path, 'cell,reward\n"3,4",0.5\n') == [{"cell": "3,4", "reward": "0.5"}]


@pytest.mark.parametrize("row", ["1,234;1", "1.234;0,5", "1,234;0.5"])
def test_an_ambiguous_number_is_refused(tmp_path, row):
    with pytest.raises(InputError, match=r"log, data row 1 .*column x: cannot tell"):
        rows(tmp_path, f"x;y\n1;1\n{row}\n")


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("[5],left", "line 4: expected 3 cells, but found 2"),
        ("\n[5],left,1,2\n", "line 5: .*found 4"),
        ('"[5\n6]",left,1\nx\n', "line 6: .*found 1"),
        ('\n \n,\n "[5\n6]" ,left,1\n","\n', "line 9: .*found 1"),
        ('[5],left,"1', "line 4: a quoted cell is not closed"),
        ('[5],"left,1\n[6],"right",1\n', "line 4: a quoted cell is not closed"),
    ],
)
def test_a_broken_row_is_named(tmp_path, ending, message):
    with pytest.raises(InputError, match=f"log, {message}"):
        rows(tmp_path, CLEAN + ending)


def test_a_late_value_after_the_last_column_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 303: expected 2 cells, but found 3"):
        rows(tmp_path, "a,b\n\n" + "1,2,\n" * 300 + "1,2,3\n")


def test_a_row_of_many_tabs_and_one_value_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 302: expected 2 cells, but found 101"):
        rows(tmp_path, "a\tb\n" + "1\t2\n" * 300 + "\t" * 100 + "3\n")


def test_quotes_and_spaces_within_cells_are_kept(tmp_path):
    assert rows(tmp_path, 'a,b\n5" disk, "x"" ,y" \n') == [{"a": '5" disk', "b": 'x" ,y'}]


def test_line_numbers_run_across_blocks(tmp_path, monkeypatch):
    use_small_blocks(monkeypatch, 100)
    with pytest.raises(InputError, match="line 203: expected 3 cells"):
        rows(tmp_path, "Title\na,b,c\n" + '1,"x\ny",3\n' * 100 + "1,2")


def test_a_file_without_a_header_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 1: expected column names.*--names"):
        rows(tmp_path, "0.5,1,left\n0.25,2,right\n")


@pytest.mark.parametrize("cell", ["[" * 17 + "1" + "]" * 17, "[[]" * 17, "{a:" * 100_000], ids=len)
def test_nesting_limit(tmp_path, cell):
    text = f"a;b\n[{'[1] ' * 50}];1\n{cell};2\n"
    with pytest.raises(InputError, match=r"data row 1 .*column a: nested deeper than the limit"):
        rows(tmp_path, text)
    assert rows(tmp_path, text, rules=1)[1]["a"] == cell


@pytest.mark.parametrize("title", ["", "Title\n"])
def test_column_limit(tmp_path, monkeypatch, title):
    monkeypatch.setattr(limits, "COLUMNS", 2)
    with pytest.raises(InputError, match="limit of 2 columns"):
        rows(tmp_path, title + CLEAN)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    st.lists(st.lists(st.text('ab,;"\n\t|é', max_size=6), min_size=2, max_size=2), max_size=30),
    st.sampled_from(",;\t|"),
    st.integers(40, 300),
)
def test_any_cells_survive_any_block_boundary(tmp_path_factory, cells, separator, length):
    text = io.StringIO()
    numbered = [[step, *row] for step, row in enumerate(cells)]
    csv.writer(text, delimiter=separator).writerows([["t", "x", "y"], *numbered])
    with pytest.MonkeyPatch.context() as patch:
        use_small_blocks(patch, length)
        assert rows(tmp_path_factory.getbasetemp(), text.getvalue()) == [
            {"t": str(step), "x": x.strip() or None, "y": y.strip() or None}
            for step, x, y in numbered
        ]
