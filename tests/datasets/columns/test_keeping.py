"""Side columns: those that are kept, the time column and the group."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.csv as pacsv
import pyarrow.parquet as pq
import pytest

from offbeat import OfflineData
from offbeat.datasets.inspection import describe_data
from offbeat.datasets.logs import open_log
from offbeat.datasets.options import DataOptions
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.store import read_shard
from offbeat.errors import InputError, MissingColumn

ROWS = 120
START = datetime(2024, 1, 1, tzinfo=UTC)
DATES = [START + timedelta(hours=row) for row in range(ROWS)]


def log(**more):
    """Forty episodes of three steps. The observation is the row's number."""
    row = np.arange(ROWS)
    columns = {"episode": row // 3, "step": row % 3, "obs": 1.0 * row, "action": row % 2}
    return pa.table(columns | {"reward": row % 5 / 5, "terminated": row % 3 == 2} | more)


def stored(data):
    """The rows of the shards in the log's order, and which of them are held out."""
    [member] = data.members
    table = pa.concat_tables(map(read_shard, member.store.shards))
    table = table.append_column("held", pa.array(member.split.held_out(table)))
    return table.take(np.argsort([obs[0] for obs in table["obs"].to_pylist()]))


def sides():
    return {
        "price": np.arange(ROWS) / 4,
        "is_member": np.arange(ROWS) % 2 == 0,
        "when": DATES,
        "city": ["Oslo", "Lima", None] * 40,
        "token": np.arange(ROWS) + 2**60,
        "essay": ["word " * 100] * ROWS,
    }


@pytest.mark.parametrize("write", [pq.write_table, pacsv.write_csv])
def test_the_star_keeps_short_scalars_each_as_its_kind(tmp_path, write):
    write(log(**sides()), tmp_path / "log")
    data = OfflineData(tmp_path / "log", keep="*")
    [manifest], table = data.manifests, stored(data)
    assert manifest.kept == {
        **dict.fromkeys(["step", "price", "is_member"], "number"),
        "when": "time",
        "city": "text",
        "token": "text",
    }
    assert manifest.time_column == "when"
    assert table["kept.price"].to_pylist() == list(np.arange(ROWS) / 4)
    assert table["kept.is_member"].to_pylist() == [1.0, 0.0] * 60
    assert table["kept.when"].to_pylist() == [1e6 * each.timestamp() for each in DATES]
    assert table["kept.city"].to_pylist() == ["Oslo", "Lima", None] * 40
    assert table["kept.token"][1].as_py() == str(2**60 + 1)


def test_keeping_changes_nothing_that_is_trained_on():
    plain, kept = (OfflineData(log(**sides()), holdout=0.3, keep=keep) for keep in ((), "*,obs"))
    assert plain.digest == kept.digest
    assert plain.manifests[0].ignored_columns == kept.manifests[0].ignored_columns
    assert stored(kept).select(stored(plain).column_names) == stored(plain)


def test_any_column_can_be_named(tmp_path):
    info = [{"age": row, "tags": [1, 2]} for row in range(ROWS)]
    pq.write_table(log(info=info, Unit_Cost=np.ones(ROWS), tax=np.ones(ROWS)), tmp_path / "log")
    keep = ["info.age", "-unit cost", "OBS", "twice", "-tax"]
    table = stored(OfflineData(tmp_path / "log", keep=keep, derive={"twice": "2 * obs"}))
    names = ["info.age", "-Unit_Cost", "obs", "twice", "-tax"]
    assert [table[f"kept.{name}"][7].as_py() for name in names] == [7, -1, 7, 14, -1]
    assert "info.age" in OfflineData(tmp_path / "log", keep="*").manifests[0].kept
    with pytest.raises(MissingColumn, match="no column 'taxx', which --keep names"):
        OfflineData(tmp_path / "log", keep="taxx")


def test_an_odd_or_absent_cell_is_blank_and_no_bad_row(tmp_path):
    odd = log(price=["1.5"] * 59 + ["dear"] * 61, day=["2024-01-01"] * 59 + ["soon"] * 61)
    pacsv.write_csv(odd[:60], tmp_path / "1.csv")
    pq.write_table(odd[60:].drop_columns("day"), tmp_path / "2.parquet")
    table = stored(OfflineData([tmp_path / "1.csv", tmp_path / "2.parquet"], keep="*"))
    for name in ("kept.price", "kept.day"):
        assert np.isnan(table[name].to_numpy()).tolist() == [False] * 59 + [True] * 61


@pytest.mark.parametrize("cell", ["1,234", "[" * 40 + "]" * 40], ids=["comma", "deep"])
def test_a_cell_that_the_reader_would_refuse_is_blank_in_a_kept_column(tmp_path, cell):
    table = pa.concat_tables([log(price=["7"] * ROWS)] * 2).drop_columns(["episode", "step"])
    table = table.set_column(0, "obs", [np.arange(2 * ROWS)]).drop_columns("reward")
    pacsv.write_csv(table, tmp_path / "1.csv")
    pacsv.write_csv(table[:3].set_column(3, "price", [["7", cell, "7"]]), tmp_path / "2.csv")
    prices = stored(OfflineData(str(tmp_path / "*.csv"), keep="*"))["kept.price"].to_numpy()
    assert (np.isnan(prices).sum(), np.nanmax(prices)) == (1, 7)


@pytest.mark.parametrize(
    ("users", "options", "expected"),
    [
        (np.arange(ROWS) // 12, {}, "user_id"),
        (np.arange(ROWS) // 3, {}, None),
        (np.arange(ROWS) // 3, {"one_step": True}, "user_id"),
        (np.arange(ROWS) // 12, {"columns": {"group": "user_id"}}, None),
    ],
)
def test_an_id_that_episodes_share_is_suggested_as_the_group(users, options, expected):
    data = OfflineData(log(user_id=users), **options)
    assert any("pass --column group=user_id" in line for line in describe_data(data)) == bool(
        expected
    )


def test_the_star_keeps_at_most_64_and_ids_first():
    wide = {f"x{number}": np.arange(ROWS) * 0.5 for number in range(100)}
    [manifest] = OfflineData(log(**wide, shop_id=np.arange(ROWS)), keep="*").manifests
    assert len(manifest.kept) == 64
    assert "shop_id" in manifest.kept


@pytest.mark.parametrize(
    ("more", "options", "expected"),
    [
        ({"signup_date": DATES, "created_at": DATES}, {}, "created_at"),
        ({"birth_date": DATES, "week": np.arange(ROWS)}, {}, "week"),
        ({"seen": DATES, "timestamp": np.arange(ROWS)}, {"one_step": True}, "timestamp"),
        ({"date": DATES, "n": np.arange(ROWS)}, {"one_step": True, "columns": {"time": "n"}}, "n"),
        ({"n": np.arange(ROWS)}, {"columns": {"time": "n", "step": "step"}}, "n"),
        ({"day": ["Mon", "Tue"] * 60}, {}, None),
    ],
)
def test_the_time_column(more, options, expected):
    [manifest] = OfflineData(log(**more), keep="*", **options).manifests
    assert manifest.time_column == expected
    assert expected is None or manifest.kept[expected] != "text"


def test_a_converted_store_keeps_side_columns_and_says_which_it_lacks(tmp_path):
    open_log(log(**sides()), DataOptions(), out=Place.parse(tmp_path / "store"))
    assert "city" in OfflineData(tmp_path / "store", keep="*,City").manifests[0].kept
    with pytest.raises(MissingColumn, match="Convert the original log again with --keep essay"):
        OfflineData(tmp_path / "store", keep="essay")


def test_a_group_is_held_out_whole_and_leaves_the_digest_alone():
    table = log(user=np.arange(ROWS) // 12)
    data = OfflineData(table, holdout=0.5, columns={"group": "user"})
    held = stored(data)["held"].to_numpy().reshape(10, 12)
    assert (held == held[:, :1]).all() and 0 < held.mean() < 1
    assert data.manifests[0].columns["group"] == ("user",)
    assert data.digest == OfflineData(table).digest


def test_a_group_may_be_observed_too():
    data = OfflineData(log(obs_ward=np.arange(ROWS) // 12), columns={"group": "obs_ward"})
    assert data.manifests[0].columns["obs"] == ("obs",)
    table = log(obs_ward=np.arange(ROWS) // 12).rename_columns({"obs": "obs_row"})
    data = OfflineData(table, columns={"group": "obs_ward"})
    assert data.manifests[0].columns["obs"] == ("obs_row", "obs_ward")


def test_a_group_must_not_change_within_one_of_many_episodes():
    with pytest.raises(InputError, match=r"row 10: the group \(user\) changes within an episode"):
        OfflineData(log(user=np.arange(ROWS) // 10), columns={"group": "user"})


@pytest.mark.parametrize("options", [{}, {"max_gap": 5}])
def test_the_days_of_a_continuing_log_are_groups(options):
    row = np.arange(ROWS)
    table = log(day=row // 10, time=row + 50 * (row > 64))
    table = table.drop_columns(["episode", "step", "terminated"])
    data = OfflineData(table, holdout=0.5, columns={"group": "day"}, **options)
    held = stored(data)["held"].to_numpy().reshape(12, 10)
    assert (held == held[:, :1]).all() and 0 < held.mean() < 1


@pytest.mark.parametrize(("rules", "group"), [(2, ("user",)), (1, None)])
def test_the_episode_column_of_a_one_step_log_is_its_group(rules, group):
    table, columns = log(user=np.arange(ROWS) // 12), {"episode": "user"}
    [manifest] = OfflineData(table, one_step=True, columns=columns, rules=rules).manifests
    assert manifest.columns.get("group") == group
    assert any("taken as the group" in note for note in manifest.notes) == bool(group)
