"""The table of --action-features, and new lists read against a trained policy's space."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from offbeat import Log
from offbeat.datasets import limits
from offbeat.datasets.columns.candidates import offers_in, with_table
from offbeat.datasets.columns.rows import CheckedTable
from offbeat.datasets.options import DataOptions
from offbeat.errors import InputError, SettingError
from tests.datasets.logs import inspected, write_jsonl
from tests.datasets.offer_logs import (
    assert_holds,
    in_words,
    item,
    offer_rows,
    opened,
    with_ids_only,
    with_positions,
)

ROWS = offer_rows()
UNSEEN = {"item": "new", "price": 99.5, "genre": "atlases"}
ITEMS = [*map(item, range(12)), UNSEEN]


def table(path, items=ITEMS):
    pd.DataFrame(items).to_csv(path)
    return path


def read(lists, space):
    source = CheckedTable(pa.table({"x": np.zeros(2 if lists is None else len(lists))}), "new", ())
    return offers_in(source, lists and pa.array(lists), space), source.faults


def test_features_are_joined_by_id_and_cover_unseen_items(tmp_path):
    frame, path = pd.DataFrame(ITEMS).rename(columns={"item": "Item"}), table(tmp_path / "a.csv")
    (tmp_path / "parts").mkdir()
    frame[:5].to_parquet(tmp_path / "parts/0.parquet", index=True)
    frame[5:].to_parquet(tmp_path / "parts/1.parquet", index=True)
    for features in (path, tmp_path / "parts", write_jsonl(tmp_path / "a.jsonl", ITEMS)):
        data = opened(with_ids_only(ROWS), action_features=features)
        assert_holds(data, ROWS)
        space = data.spec.actions
        assert space.fields[1].categories == ("atlases", "books", "games", "tools")
        assert (space.table.ids[-1], space.table.values[-2:]) == ("new", (99.5, 0))


def test_a_structs_own_field_wins(tmp_path):
    path = table(tmp_path / "a.csv", [each | {"price": -1} for each in ITEMS])
    own = [
        row | {"candidates": [{k: c[k] for k in ("item", "price")} for c in row["candidates"]]}
        for row in ROWS
    ]
    assert_holds(opened(own, action_features=path), ROWS)


def test_without_lists_every_row_offers_the_table(tmp_path):
    options = {"action_features": table(tmp_path / "a.csv"), "columns": {"candidates": ""}}
    data = opened(ROWS, **options)
    assert_holds(data, [row | {"candidates": ITEMS} for row in ROWS])
    offers, faults = read(None, data.spec.actions)
    assert offers.ids.tolist() == 2 * [each["item"] for each in ITEMS] and not faults
    table(tmp_path / "a.csv", map(item, range(1001)))
    with pytest.raises(InputError, match="--column candidates=NAME"):
        opened(ROWS, **options)


def test_a_changed_table_is_read_again_and_its_path_is_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = write_jsonl(tmp_path / "log.jsonl", with_ids_only(ROWS))
    flags = "--one-step", "--column", "action=item", "--action-features", "a.csv"
    table("a.csv")
    first = inspected(log, *flags)
    assert first["options"]["action_features"] == str(tmp_path / "a.csv")
    assert first["actions"]["table"] == {"items": 13, "fields": ["price", "genre"]}
    table("a.csv", [each | {"price": 1} for each in ITEMS])
    assert inspected(log, *flags)["digest"] != first["digest"]
    with pytest.raises(SettingError, match="in the environment") as caught:
        DataOptions(action_features="s3://me:secret@bucket/a.csv")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (ITEMS[1:], r"row \d+, column candidates: the candidate sku0 is not in --action-features"),
        ([*ITEMS, item(3)], "a.csv, row 13, column item: the id sku3 is repeated"),
        ([*ITEMS, {"price": 1}], "a.csv, row 13, column item: the cell is empty"),
        ([*ITEMS, item(20) | {"price": "x"}], "row 13, column price: 'x' is not a number"),
        (
            [item(0) | {"price": None}, *ITEMS[1:]],
            "(?s)sku0 of --action-features lacks.*--on-missing",
        ),
        ([{"sku": 1, "price": 2}], "named like the action's, item, but its columns are sku, price"),
        (list(map(item, range(21))), "more than the limit of 20 items"),
        (None, "no such file or folder, which --action-features names"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, monkeypatch, items, message):
    monkeypatch.setattr(limits, "ITEMS", 20)
    path = table(tmp_path / "a.csv", items) if items else tmp_path / "a.csv"
    with pytest.raises(InputError, match=message):
        opened(with_ids_only(ROWS), action_features=path)


def test_a_mixture_has_the_items_of_all_its_tables(tmp_path):
    tables = table(tmp_path / "a.csv", ITEMS[:12]), table(tmp_path / "b.csv", ITEMS[::-1])
    parts = (pa.Table.from_pylist(with_ids_only(part)) for part in (ROWS[:20], ROWS[20:]))
    data = opened(
        [Log(part, action_features=path) for part, path in zip(parts, tables, strict=True)]
    )
    assert_holds(data, ROWS)
    offers, _ = read([["new", "sku1"]], data.spec.actions)
    assert in_words(offers.values, data.spec.actions) == [(99.5, "atlases"), (1.5, "books")]


def test_new_lists_keep_their_order_and_their_ids():
    space = opened(ROWS).spec.actions
    offers, faults = read([[item(5), UNSEEN | {"extra": 1}], [], [item(0)]], space)
    assert offers.ids.tolist() == ["sku5", "new", "", "sku0"]
    assert offers.features.tolist() == [[5.5, 1], [99.5, -1], [0, 0], [0.5, 2]]
    assert faults == [(1, "candidates", "it lists no candidates")]
    offers, _ = read([[item(5), item(2)]], opened(with_positions(ROWS, 1)).spec.actions)
    assert offers.ids.tolist() == [1, 2]
    numbered = [{"obs": 0.5, "candidates": [4, 2**60 + 1], "item": 2**60 + 1}] * 3
    offers, _ = read(["[1152921504606846977, 9]"], opened(numbered).spec.actions)
    assert offers.ids.tolist() == [2**60 + 1, 9] and offers.features.tolist() == [[1], [-1]]


def test_a_fresh_table_is_read_with_the_trained_vocabularies(tmp_path):
    space = opened(with_ids_only(ROWS), action_features=table(tmp_path / "a.csv")).spec.actions
    assert read([["later"]], space)[1][0][2] == "the candidate later is not in --action-features"
    later = [{"genre": "maps", "item": "later", "price": 3, "stock": 1}, item(1)]
    fresh = with_table(space, table(tmp_path / "b.csv", later))
    offers, faults = read([["later", "sku1"]], fresh)
    assert offers.features.tolist() == [[3, -1], [1.5, 1]] and not faults
    assert fresh.fields == space.fields
    with pytest.raises(InputError, match="the policy reads genre"):
        with_table(space, table(tmp_path / "c.csv", [{"item": "a", "price": 1}]))
