import datetime as dt
import json
import pickle
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from offbeat.core.preprocessing import Derivation
from offbeat.datasets.columns.deriving import Deriver
from offbeat.datasets.readers.base import FAULT_COLUMN
from offbeat.errors import InputError, MissingColumn

TYPED = pa.table(
    {
        "price": [1.5, None, 4.0],
        "count": [2, 3, 2**60],
        "paid": [True, False, None],
        "zip": ["007", "010", "123"],
        "at": [dt.datetime(2024, 1, 31, hour) for hour in (0, 9, 23)],
        "zoned": [dt.datetime(2024, 1, 31, hour, tzinfo=dt.UTC) for hour in (0, 9, 23)],
        "day": [dt.date(2024, 1, day) for day in (1, 2, 3)],
        "sizes": [[1.5, 2.0], [], None],
        "grid": [[[1, 2], [3, 4]]] * 3,
        "tags": [["a b", "c"], ["c"], []],
        "user": [{"age": 30, "city": "Oslo"}, {"age": None, "city": "NA"}, None],
        "version": ["1.10", "1.1", "2"],
    }
)


def as_text(table):
    def text(cell):
        return json.dumps(cell) if isinstance(cell, list | dict) else str(cell)

    return pa.table(
        {
            name: ["" if cell is None else text(cell) for cell in column]
            for name, column in table.to_pydict().items()
        }
    )


def derived(table, sql, sample=None):
    deriver = Deriver.of(sample or table, {"new": sql}, (), "log")
    return pickle.loads(pickle.dumps(deriver)).apply(table, "log")[0].to_pydict()


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("Price * 2 -- twice", [3.0, None, 8.0]),
        ("count + 1", [3, 4, 2**60 + 1]),
        ("0.1", [0.1] * 3),
        ("[0.5, 0.1]", [[0.5, 0.1]] * 3),
        ("NULL", [None] * 3),
        ("NOT paid", [False, True, None]),
        ("paid - 0.5", [0.5, -0.5, None]),
        ("zip", ["007", "010", "123"]),
        ("zip + 1", [8, 11, 124]),
        ("zip.substr(1, 2)", ["00", "01", "12"]),
        ('hour("at")', [0, 9, 23]),
        ("hour(zoned AT TIME ZONE 'Europe/Oslo')", [1, 10, 0]),
        ("day - DATE '2024-01-01'", [0, 1, 2]),
        ("sizes[1]", [1.5, None, None]),
        ("list_transform(sizes, lambda x: x * 2)", [[3.0, 4.0], [], None]),
        ("grid[2][1]", [3] * 3),
        ("len(tags)", [2, 1, 0]),
        ("user.age + 1", [31, None, None]),
        ("user['city']", ["Oslo", "NA", None]),
        ("version = '1.1'", [False, True, False]),
        ("version IN ('1.10', 'beta')", [True, False, False]),
    ],
)
def test_text_gives_what_typed_columns_give(sql, expected):
    for table in (TYPED, as_text(TYPED)):
        found = derived(table, sql)
        assert FAULT_COLUMN not in found
        assert found["new"] == expected
        assert list(map(type, found["new"])) == list(map(type, expected))


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("(SELECT 1)", "subquery"),
        ("price IN (FROM 'other.csv')", "subquery"),
        ("sum(price)", "aggregate"),
        ("max(price, 0)", "greatest"),
        ("geomean(price)", "aggregate"),
        ("lag(price) OVER ()", "--shift"),
        ("1; SELECT 2", "exactly one expression"),
        ("1; DROP TABLE t", "exactly one expression"),
        ("price, count", "exactly one expression"),
        ("price FROM t", "exactly one expression"),
        ("1) + (2", "not SQL"),
        ("", "not SQL"),
        ("*", "Name each column"),
        ("COLUMNS('p.*')", "Name each column"),
        ("unnest(sizes)", "several rows"),
        ("random()", "same result"),
        ("now()", "same result"),
        ("current_date", "same result"),
        ("ago(INTERVAL 1 DAY)", "same result"),
        ("age(zoned)", "same result"),
        ("-(price - 80)^2", "loses the minus"),
        ("1 + (-price ** 2) / 3", "loses the minus"),
        ("3 * -price^2", "loses the minus"),
        ("-2^price", "loses the minus"),
        ("price = NULL", "IS NULL"),
        ("0 < price < 2", "chain|not SQL"),
        ("sizes[0]", "count from 1"),
        ("nonesuch(price)", "nonesuch does not exist"),
        ("tags * 2", "tags as a list"),
    ],
)
def test_what_is_no_expression_of_one_row_is_refused(sql, message):
    with pytest.raises(InputError, match=f"--derive new: .*({message})"):
        Deriver.of(TYPED, {"new": sql}, (), "log")
    with pytest.raises(InputError, match=f"--where .*({message})"):
        Deriver.of(TYPED, {}, [sql], "log")


@pytest.mark.parametrize(
    ("sql", "message"),
    [("prise", "Did you mean 'price'"), ("user.aeg", "'aeg'"), ("later", "only after")],
)
def test_an_unknown_column_is_named(sql, message):
    with pytest.raises(MissingColumn, match=f"log: --derive new: .*{message}"):
        Deriver.of(TYPED, {"new": sql, "later": "1"}, (), "log")


def test_bad_rows_stay_unless_sound_cells_leave_them_out():
    table = pa.table(
        {
            "x": ["1", "2", "n/a", "-1", "fast", "fast", "-1", "", "3"],
            "kind": ["a", "a", "a", "a", "a", "test", "test", "a", "a"],
            FAULT_COLUMN: [None] * 7 + ["torn", "odd"],
        }
    )
    deriver = Deriver.of(table, {"y": "ln(x)"}, ["y > 0.5 AND kind <> 'test'"], "log")
    found, keep = deriver.apply(table, "log")
    assert keep.tolist() == [False, True, False, True, True, False, False, True, True]
    assert found[FAULT_COLUMN].to_pylist() == [
        *[None] * 3,
        "--derive y fails: cannot take logarithm of a negative number",
        "'fast' in the column x is not a number",
        *(None, None, "torn", "odd"),
    ]


def test_a_fraction_after_whole_numbers_is_a_number_and_leaves_other_rows_alone():
    table = pa.table({"x": ["7", "7.5", "9"]})
    assert derived(table, "x // 2", table[:1]) == {"x": ["7", "7.5", "9"], "new": [3, 3.75, 4]}


def test_a_derivation_has_just_what_its_columns_need():
    derive = {"price": "price * 2", "total": "price * count", "other": "NOT paid"}
    deriver = Deriver.of(TYPED, derive, ["zip = '007'"], "log")
    assert deriver.inputs == ("price", "count", "paid", "zip")
    assert deriver.apply(TYPED, "log")[0].column_names == [*TYPED.column_names, "total", "other"]
    assert deriver.derivation(["count"]) is None
    assert deriver.derivation(["-total", "zip"]) == Derivation(
        (("price", "price * 2"), ("total", "price * count")),
        (("price", "number"), ("count", "whole")),
    )


@pytest.mark.parametrize("seed", range(3))
def test_no_result_depends_on_where_batches_end(seed):
    random = np.random.default_rng(seed)
    words = ["1", "2", "0", "-3", "4.5", "", "NA", "x", "1e2", " 8 "]
    table = pa.table({name: random.choice(words, 40) for name in "ab"})
    sample = pa.table({"a": ["1"], "b": ["0.5"]})
    deriver = Deriver.of(sample, {"c": "a // 2 + sqrt(b)"}, ["c / a < 2"], "log")

    def outcome(part):
        found, keep = deriver.apply(part, "log")
        rows = zip(found.to_pylist(), keep, strict=True)
        return [(bool(row.get(FAULT_COLUMN)) or row["c"]) if kept else None for row, kept in rows]

    edges = [0, *sorted(random.choice(np.arange(1, 40), 6, replace=False)), 40]
    pieces = [table[start:end] for start, end in pairwise(edges)]
    assert [row for piece in pieces for row in outcome(piece)] == outcome(table)


def test_a_power_with_brackets_stands_and_a_doubtful_spelling_is_warned_of(caplog):
    where = ["(-price)^2 > 3 AND 0 - price^2 < 0 AND -(price^2) < 0"]
    deriver = Deriver.of(TYPED, {"a": "count // 2"}, where, "log")
    assert deriver.apply(TYPED, "log")[1].tolist() == [False, False, True]
    assert not caplog.text
    Deriver.of(TYPED, {"b": "log(price) // 3"}, (), "log")
    assert "base 10" in caplog.text and "floor(a / b)" in caplog.text


def test_a_structs_field_may_be_named_like_a_type():
    deriver = Deriver.of(TYPED, {"s": "{'INTEGER': 1, 'TINYINT': 0.5}"}, (), "log")
    assert deriver.apply(TYPED, "log")[0]["s"][0].as_py() == {"INTEGER": 1, "TINYINT": 0.5}
