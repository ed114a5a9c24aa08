"""Each row's candidates reach the store whole, in an order that says nothing."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from offbeat import Log, OfflineData, OfflinePreLearner
from offbeat.core.offers import KEY_SIZE, MOST_CANDIDATES, chosen, keys_of
from offbeat.core.spaces import CandidateSet, Discrete
from offbeat.datasets import limits
from offbeat.datasets.columns.lists import lists_in
from offbeat.datasets.prepare import preparation
from offbeat.datasets.readers import base
from offbeat.errors import InputError
from tests.datasets.logs import inspected, run, write_jsonl, write_parquet
from tests.datasets.offer_logs import (
    assert_holds,
    columns_of,
    in_words,
    item,
    offer_rows,
    opened,
    with_ids_only,
    with_positions,
)


def refused(source, **options):
    with pytest.raises(InputError) as caught:
        opened(source, **options)
    return str(caught.value)


def changed(rows, at, **cells):
    return [row | cells if number == at else row for number, row in enumerate(rows)]


def with_feature(rows, name, value):
    """`value` takes the row and the candidate."""
    return [
        row | {"candidates": [each | {name: value(row, each)} for each in row["candidates"]]}
        for row in rows
    ]


@pytest.mark.parametrize("form", [list, with_ids_only], ids=["structs", "ids"])
def test_every_format_gives_the_same_store(tmp_path, form):
    rows = form(offer_rows())
    frame = pd.DataFrame(rows)
    frame.to_csv(tmp_path / "python.csv", index=False)
    as_json = frame.assign(candidates=frame["candidates"].map(json.dumps))
    as_json.to_csv(tmp_path / "json.csv", index=False, sep=";")
    parquet = write_parquet(tmp_path / "log.parquet", pa.Table.from_pylist(rows))
    pd.read_parquet(parquet).to_csv(tmp_path / "numpy.csv", index=False)
    sources = [frame, parquet, write_jsonl(tmp_path / "log.jsonl", rows), *tmp_path.glob("*.csv")]
    assert len({opened(source).digest for source in sources}) == 1


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("[3 14 7]", [3, 14, 7]),
        ("[3. 14.]", [3, 14]),
        ("['a b' 'c']", ["a b", "c"]),
        ("['it\\'s', \"x,y\"]", ["it's", "x,y"]),
        ("[np.int64(3), np.int64(4)]", [3, 4]),
        ("array([3, 4], dtype=int32)", [3, 4]),
        ("{red hat,007}", ["red hat", "007"]),
        ("a|b|c", ["a", "b", "c"]),
        ("[{'v': np.float64(-1.5)}, {'v': nan}]", [{"v": -1.5}, {"v": None}]),
        ("[1 2 ... 9]", None),
        ('["a", "b', None),
        ("[{'v': open('x').read()}]", None),
    ],
)
def test_lists_as_people_write_them(text, items):
    lists = lists_in(pa.array([text]))
    assert (None if lists.odd[0] else lists.items.to_pylist()) == items


@pytest.mark.parametrize("seed", range(2))
def test_lists_survive_any_cutting_and_their_order_leaves_no_trace(monkeypatch, seed):
    monkeypatch.setattr(preparation, "SHARD_BYTES", 2500)
    monkeypatch.setattr(base, "TABLE_BYTES", 2000)
    monkeypatch.setattr("offbeat.datasets.prepare.staging.PART_BYTES", 1000)
    rows, rng = offer_rows(80, seed, most=9), np.random.default_rng(seed)
    data = opened(rows)
    assert len(data.manifests[0].shards) > 3
    assert_holds(data, rows)
    shuffled = [row | {"candidates": rng.permutation(row["candidates"]).tolist()} for row in rows]
    assert opened(shuffled).digest == data.digest
    assert_holds(opened(with_positions(shuffled, seed % 2)), rows)
    space, prices = data.spec.actions, [c["price"] for row in rows for c in row["candidates"]]
    assert (space.size, space.mean_count) == (9, len(prices) / len(rows))
    np.testing.assert_allclose(
        [space.shift, space.scale], [[np.mean(prices), 0], [np.std(prices), 1]]
    )


def test_equal_candidates_do_not_keep_the_chosen_one_first():
    rows = [{"obs": float(at), "candidates": [{"v": 1.0}] * 4, "item": 0} for at in range(200)]
    assert np.bincount(columns_of(opened(rows))["action"]).min() > 25


def test_features_may_be_nested_vectors_truths_and_named_labels():
    rows = with_feature(
        offer_rows(), "more", lambda _, c: {"v": [c["price"], 2], "new": True, "k": 7}
    )
    data = opened(rows, categorical="more.k", ignore_features="genre")
    fields = [(f.name, f.shape, f.categories, f.boolean) for f in data.spec.actions.fields]
    assert fields == [
        ("price", (), None, False),
        ("more.v", (2,), None, False),
        ("more.new", (), None, True),
        ("more.k", (), ("7",), False),
    ]
    assert data.spec.actions.scale[2:] == (1, 1, 1)
    assert "no feature 'colour'" in refused(rows, ignore_features="colour")
    tagged = with_feature(rows, "tags", lambda *_: ["a", "b"])
    assert "--ignore-features tags" in refused(tagged)


def test_arrays_hold_a_vector_for_each_candidate():
    vectors = np.random.default_rng(0).random((9, 4, 2), np.float32)
    log = {"obs": np.arange(9.0), "candidates": vectors, "item": np.arange(9) % 4}
    columns = columns_of(opened(log))
    taken = chosen(columns["candidates"], columns["action"])[:, :2]
    np.testing.assert_equal(taken, vectors[np.arange(9), log["item"]])


def test_the_id_is_found_in_any_case_and_is_a_feature_only_if_alone(monkeypatch):
    rows = [{"ITEM" if k == "item" else k: v for k, v in row.items()} for row in offer_rows()]
    space = opened(with_ids_only(offer_rows())).spec.actions
    assert [(f.name, len(f.categories)) for f in space.fields] == [("item", 12)]
    monkeypatch.setattr(limits, "CATEGORIES", 5)
    data = opened(rows, columns={"action": "ITEM"})
    assert (data.spec.actions.id_name, data.spec.actions.has_whole_ids) == ("item", False)
    keys = columns_of(data)["candidates"][0][:, -KEY_SIZE:].tolist()
    assert sorted(keys) == sorted(keys_of(c["item"] for c in rows[0]["candidates"]).tolist())
    assert "--action-features" in refused(with_ids_only(offer_rows(seed=1)))
    titled = with_feature(offer_rows(), "title", lambda _, each: each["item"].upper())
    assert "--ignore-features title" in refused(titled)


def test_the_column_is_read_only_if_it_is_named_and_is_otherwise_pointed_out():
    rows = [{"obs": 0.5 * at, "candidates": [1, 2, 3 + at], "action": 2} for at in range(9)]
    named = {"candidates": "candidates"}
    data = OfflineData(pa.Table.from_pylist(rows), one_step=True, keep="*", columns=named)
    assert isinstance(data.spec.actions, CandidateSet) and data.spec.actions.has_whole_ids
    assert not (data.manifests[0].ignored_columns or data.manifests[0].kept or data.warnings)
    for options in ({"rules": 1}, {"columns": {"candidates": ""}}):
        data = OfflineData(pa.Table.from_pylist(rows), one_step=True, **options)
        assert isinstance(data.spec.actions, Discrete) and "candidates" not in str(data.warnings)
    other = OfflineData(pa.Table.from_pylist(rows), one_step=True)
    assert "--column candidates=candidates" in other.warnings[0]


@pytest.mark.parametrize("first", [0, 1])
def test_where_positions_start_is_settled_by_the_rows(first):
    rows = [row for row in with_positions(offer_rows(), first) if len(row["candidates"]) > 1]
    rows = [row for row in rows if first or row["item"] < len(row["candidates"])]
    data = opened(rows)
    assert data.spec.actions.first_position == first and data.spec.actions.id_name is None
    assert f"--first-position {first}" in data.manifests[0].notes[0]
    assert "is no position among" in refused(rows, first_position=1 - first)


def test_positions_that_are_open_or_are_none():
    offers = [{"sku": 7, "v": 0.5}, {"sku": 1, "v": 1.5}, {"sku": 2, "v": 2.5}]
    rows = [{"obs": float(at), "candidates": offers, "item": 1 + at % 2} for at in range(6)]
    warnings = "\n".join(opened(rows).warnings)
    assert "pass --first-position 1" in warnings
    assert "--derive sku=item --column action=sku" in warnings
    message = refused([row | {"item": 7} for row in rows])
    assert "Their fields are sku, v" in message and "--derive sku=item" in message
    assert opened(rows, derive={"sku": "item"}, columns={"action": "sku"}).spec.actions.id_name
    assert "--first-position does not apply" in refused(offer_rows(), first_position=1)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"candidates": []}, "column candidates: it lists no candidates"),
        ({"candidates": None}, "column candidates: it lists no candidates"),
        ({"candidates": "[{"}, "column candidates: '[{' is no list"),
        ({"item": "sku99"}, "column item: sku99 is not among the row's candidates"),
        ({"candidates": [item(1), item(1)]}, "the candidate sku1 is listed more than once"),
        ({"candidates": [item(1), {"price": 1}]}, "the candidate at position 1 has no item"),
        ({"candidates": [item(1) | {"price": None}]}, "sku1 lacks a number in price"),
        ({"candidates": [item(1) | {"price": "low", "genre": "odd"}]}, "'low' is not a number"),
        (
            {"candidates": list(map(item, range(MOST_CANDIDATES + 1)))},
            "it lists 1,001 candidates; the limit is 1,000",
        ),
    ],
)
def test_a_bad_row_is_named_or_dropped(tmp_path, cells, cause):
    rows = offer_rows()
    path = write_jsonl(tmp_path / "log.jsonl", changed(rows, 7, **{"item": "sku1"} | cells))
    message = refused(path)
    assert message.startswith(f"{path}, row 7, ") and cause in message
    data = opened(path, on_bad_rows="drop-episode")
    assert data.accounting.dropped == {"bad row": 1}
    assert data.spec.actions.fields[1].categories == ("books", "games", "tools")
    assert_holds(data, rows[:7] + rows[8:])


def test_amounts_written_as_text_are_warned_of():
    rows = with_feature(offer_rows(), "price", lambda _, each: f"${each['price']}")
    assert "price begins mostly with text" in opened(rows).warnings[0]


def test_rows_that_are_left_out_may_hold_anything(tmp_path):
    rows = offer_rows()
    write_jsonl(tmp_path / "0.jsonl", rows)
    write_jsonl(tmp_path / "1.jsonl", [{"obs": 99, "candidates": "?", "item": None}])
    assert_holds(opened(tmp_path, where="obs < 99"), rows)
    assert_holds(opened(changed(rows, 0, candidates=[{}, {}]), where="obs > 0"), rows[1:])


def test_missing_values_are_nan_or_the_empty_category():
    rows = changed(offer_rows(), 0, item="a", candidates=[{"item": "a"}])
    assert "--on-missing fill" in refused(rows)
    data = opened(rows, on_missing="fill")
    [(price, genre)] = in_words(columns_of(data)["candidates"][0], data.spec.actions)
    assert np.isnan(price) and genre == "" and data.spec.actions.gaps == (0,)
    assert np.isfinite(data.spec.actions.shift).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("flag", lambda row, each: each["item"] == row["item"]),
        ("note", lambda row, each: "x" if each["item"] == row["item"] else None),
        ("dwell", lambda row, each: row["obs"] + 1 if each["item"] == row["item"] else 0.0),
        ("order", lambda row, each: 1.0 if each["item"] == row["item"] else 2 + each["price"]),
        ("rank", lambda row, each: row["candidates"].index(each)),
    ],
)
def test_a_feature_that_gives_the_choice_away_is_warned_of(name, value):
    rows = with_feature(offer_rows(), name, value)
    [warning] = opened(rows).warnings
    assert "give away" in warning and f"--ignore-features {name}" in warning
    assert not opened(rows, ignore_features=name).warnings


@pytest.mark.parametrize("written", [list, json.dumps])
def test_a_propensity_for_each_candidate_gives_the_chosen_ones(written):
    rows = offer_rows()
    listed = [r | {"propensity": written([c["price"] / 20 for c in r["candidates"]])} for r in rows]
    columns = columns_of(opened(listed))
    np.testing.assert_allclose(np.exp(columns["log_propensity"]), columns["reward"] / 20)


def episodes(rows):
    """Of four rows each. The first terminates, and the next two end in a final observation."""
    rows = [row | {"episode": at // 4, "terminated": at == 3} for at, row in enumerate(rows)]
    rows = changed(rows, 7, item=None, reward=None)
    return changed(rows, 11, item=None, reward=None, candidates=None)


def test_a_step_is_a_transition_if_the_next_list_is_known_or_it_terminates():
    rows = offer_rows(16)
    data = opened(episodes(rows), one_step=False)
    columns, space = columns_of(data), data.spec.actions
    assert columns["obs"][:, 0].tolist() == [0, 1, 2, 3, 4, 5, 6, 8, 9, 12, 13, 14]
    assert data.accounting.final_observations == 4 and "mask" not in columns
    for at, matrix in zip(
        columns["obs"][:, 0].astype(int), columns["next_candidates"], strict=True
    ):
        expected = [(c["price"], c["genre"]) for c in rows[at + (at != 3)]["candidates"]]
        assert sorted(in_words(matrix, space)) == sorted(expected)
    with_next = [row | {"next_obs": row["obs"] + 1} for row in episodes(rows)]
    assert opened(with_next, one_step=False).accounting.transitions == 12


def test_lists_follow_one_another_across_shards(monkeypatch):
    monkeypatch.setattr(preparation, "SHARD_BYTES", 8000)
    rows = offer_rows(300)
    data = opened(rows, one_step=False)
    columns = columns_of(data)
    assert len(data.manifests[0].shards) > 2
    assert_holds(data, rows[:-1])
    np.testing.assert_equal(list(columns["next_candidates"][:-1]), list(columns["candidates"][1:]))


def test_only_what_stays_with_its_list_can_be_shifted():
    rows = offer_rows()
    for name in ("item", "candidates"):
        assert "neither can be shifted" in refused(rows, one_step=False, shift={name: 1})
    assert_holds(opened(rows, one_step=False, shift={"reward": 1}), rows[:-1])


def test_a_window_counts_the_padded_candidates():
    data = opened(offer_rows())
    prelearner = OfflinePreLearner(data.spec, columns=("obs", "next_obs", "action", "reward"))
    batch = next(iter(data.sample(4, prelearner=prelearner)[0]))
    assert data.row_bytes(prelearner) == 8 + sum(each[0].nbytes for each in batch.values())


def test_codes_follow_the_vocabularies_of_a_mixture_or_an_earlier_run():
    rows = offer_rows(60)
    rows[30:] = with_feature(rows[30:], "genre", lambda _, each: each["genre"].replace("b", "z"))
    for row in rows[30:]:
        row["candidates"] = [dict(reversed(each.items())) for each in row["candidates"]]
    data = opened([Log(pa.Table.from_pylist(part)) for part in (rows[:30], rows[30:])])
    assert_holds(data, rows)
    whole = opened(rows).spec.actions
    np.testing.assert_allclose(data.spec.actions.scale, whole.scale)
    price, genre = whole.fields
    earlier = replace(whole, fields=(price, replace(genre, categories=("tools", "x"))), size=3)
    data.spec = replace(data.spec, actions=earlier)
    values = np.concatenate(list(columns_of(data)["candidates"]))
    np.testing.assert_equal(values[:, 1], np.where(values[:, 0] % 3 == 0.5, 0, -1))
    logs = [Log(pa.Table.from_pylist(part)) for part in (rows, with_ids_only(rows))]
    assert "features differ" in refused(logs)


def test_inspect_shows_lists_and_features_and_a_store_keeps_them(tmp_path):
    path = write_jsonl(tmp_path / "log.jsonl", offer_rows())
    flags = "--one-step", "--column", "action=item", "--column", "candidates=candidates"
    shown = run("inspect", path, *flags)
    assert "price, genre (3 categories)" in shown and "from 1 to 5" in shown
    assert "rarest" not in shown
    run("convert", path, tmp_path / "store", *flags)
    facts = inspected(tmp_path / "store")
    assert sum(rows for _, rows in facts["candidate_counts"]) == 40 and not facts["action_counts"]
    assert OfflineData(tmp_path / "store").spec == OfflineData(path, **facts["options"]).spec
