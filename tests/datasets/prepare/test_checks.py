"""Bad input is refused with its cause and place, and doubtful input is warned of."""

import numpy as np
import pyarrow as pa
import pytest

from offbeat.datasets import limits
from tests.datasets.logs import (
    HEADER,
    ROWS,
    inspected,
    prepared,
    refusal,
    transitions,
    warnings_of,
    with_cell,
    write_csv,
    write_parquet,
)


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("obs_x", "NaN", "a value is NaN"),
        ("obs_y", "-inf", "a value is infinite"),
        ("obs_y", "1e39", "1e+39 is too large for a 32-bit float"),
        ("obs_x", "broken", "'broken' is not a number"),
        ("obs_x", "[1 2]", "the cell holds 2 numbers, not 1"),
        ("reward", "", "the cell is empty"),
        ("action", "", "the cell is empty (null or NaN), although the episode goes on"),
        ("terminated", "2", "2 is neither true nor false"),
    ],
)
def test_a_bad_cell_is_named_or_its_episode_dropped(tmp_path, column, cell, cause):
    path = write_csv(tmp_path / "log.csv", with_cell(1, column, cell))
    store = prepared(path, on_bad_rows="drop-episode")
    assert store.manifest.accounting.dropped == {"bad row": 1, "in an episode with a bad row": 2}
    assert [transition[0][0] for transition in transitions(store)] == [3.5, 4.5]
    assert f"log.csv, row 1, column {column}: {cause}" in store.manifest.warnings[0]
    # The store that is now cached must not let the bad row pass.
    assert f"log.csv, row 1, column {column}: {cause}" in refusal(path)


def test_rows_count_within_their_own_file(tmp_path):
    write_parquet(tmp_path / "log/1.parquet", {"obs": [[1.0, 2.0]] * 3, "action": [0] * 3})
    write_parquet(tmp_path / "log/2.parquet", {"obs": [[1.0, np.nan], [1.0]], "action": [0] * 2})
    message = refusal(tmp_path / "log")
    assert "2.parquet, row 0, column obs: a value is NaN" in message
    assert "2.parquet, row 1, column obs: the cell holds 1 numbers, not 2" in message


@pytest.mark.parametrize(
    ("row", "column", "cell", "warning"),
    [
        (2, "step", "1", "log.csv, row 2: a duplicate step"),
        (2, "step", "4", "log.csv, row 2: missing steps"),
        (3, "obs_y", "5e7", "log.csv, row 3, column obs_y: the obs value of magnitude 5e+07"),
        (4, "reward", "-1e9", "log.csv, row 4, column reward: the reward value of magnitude"),
        (0, "action", "20.0", "pass --action-space discrete"),
    ],
)
def test_warnings_give_the_place(tmp_path, row, column, cell, warning):
    assert warning in warnings_of(write_csv(tmp_path / "log.csv", with_cell(row, column, cell)))


def test_a_next_observation_that_differs_and_a_constant_column():
    obs = np.array([[1.0, 7], [2, 7], [3, 7]])
    log = {"obs": obs, "next_obs": obs[[1, 0, 0]], "action": [0, 1, 0], "episode": [4, 4, 4]}
    warnings = warnings_of(log)
    assert "row 1: the next observation differs from the next row's" in warnings
    assert "Constant observation columns: obs[1]." in warnings


def test_actions_out_of_bounds(tmp_path):
    path = write_parquet(tmp_path / "log.parquet", {"obs": [1, 2, 3], "action": [0.5, 1.5, 0.0]})
    [warning] = inspected(path, "--normalized-actions")["warnings"]
    assert "from 0.5 to 1.5, but --normalized-actions allows -1 to 1" in warning


def episodes_of(lengths, **flags):
    last = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    log = {"obs": np.arange(sum(lengths)), "action": np.arange(sum(lengths)) % 2}
    log["episode"] = np.repeat(np.arange(len(lengths)), lengths)
    return log | {name: last & value for name, value in flags.items()}


def test_hints_about_episode_ends():
    assert "pass --time-limit 5" in warnings_of(episodes_of([5, 5, 5, 2], done=True))
    assert not warnings_of(episodes_of([5, 5, 5, 2], done=True), time_limit=5)
    assert "pass --episode-end terminated" in warnings_of(episodes_of([5, 3]))
    assert not warnings_of(episodes_of([5, 3], terminated=False, truncated=True))


def test_bounds_from_start_flags_and_their_absence():
    log = {"obs": np.arange(6.0), "action": list("abcabc")}
    counts = [
        prepared(source, **options).manifest.accounting
        for source, options in [
            (log | {"is_first": [1, 0, 0, 0, 1, 0]}, {}),
            (log, {}),
            (log, {"one_step": True}),
        ]
    ]
    assert [(c.episodes, c.transitions, c.terminated_episodes) for c in counts] == [
        (2, 4, 0),
        (1, 5, 0),
        (6, 6, 6),
    ]


def test_nothing_to_read(tmp_path):
    (tmp_path / "folder").mkdir()
    assert "folder: the folder is empty" in refusal(tmp_path / "folder")
    assert "absent: no such file" in refusal(tmp_path / "absent")
    assert "*.csv: no file matches" in refusal(tmp_path / "folder/*.csv")
    no_rows = {"obs": pa.array([], pa.float32()), "action": pa.array([], pa.int8())}
    for path in (write_csv(tmp_path / "a.csv", ()), write_parquet(tmp_path / "b.pq", no_rows)):
        assert f"{path.name}: the log is empty: it has zero rows" in refusal(path)


def test_missing_and_ambiguous_columns(tmp_path):
    path = write_csv(tmp_path / "log.csv", header=HEADER.replace("action", "lever"))
    assert "log.csv: no action column found" in refusal(path)
    assert "Did you mean 'lever'?" in refusal(path, columns={"action": "levr"})
    path = write_csv(tmp_path / "log.csv", header=HEADER.replace("step", "rew"))
    assert "Choose with --column reward=NAME" in refusal(path)
    write_csv(tmp_path / "log/1.csv")
    write_csv(tmp_path / "log/2.csv", ROWS, HEADER.replace("reward", "gain"))
    assert "2.csv: the column reward is missing" in refusal(tmp_path / "log")


def test_a_parquet_footer_that_miscounts_is_refused(tmp_path):
    path = write_parquet(tmp_path / "log.parquet", {"obs": [0.5] * 37, "action": [1] * 37})
    whole, count = path.read_bytes(), b"\x16" + bytes([2 * 37])  # Thrift's form of 37
    places = [at for at in range(len(whole)) if whole.startswith(count, at)]
    messages = []
    for at in places:
        path.write_bytes(whole[: at + 1] + b"\0" + whole[at + 2 :])
        messages.append(refusal(path))
    assert len(places) >= 4  # the file's, the row group's, and each column's
    assert all("log.parquet: cannot be read as Parquet" in message for message in messages)


def test_limits(monkeypatch):
    words = [f"user {n}" for n in range(limits.CATEGORIES + 1)]
    assert "obs has more than 10,000 different" in refusal(
        {"obs": words, "action": words[:1] * len(words)}
    )
    numbers = np.arange(limits.CATEGORIES + 1)
    assert "--action-space continuous" in refusal({"obs": numbers, "action": numbers})

    deep = [1.0]
    for _ in range(limits.NESTING + 1):
        deep = [{"inner": deep[0]}]
    assert "nested more than 16 deep" in refusal(pa.table({"obs": deep, "action": [0]}))

    wide = pa.FixedSizeListArray.from_arrays(np.zeros(limits.ROW_WIDTH + 1), limits.ROW_WIDTH + 1)
    assert "from 1 to 1,000,000" in refusal(pa.table({"obs": wide, "action": [0]}))
