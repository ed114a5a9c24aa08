"""Filters, gaps, shifts and carried values, against plain Python, in shards of every size."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from tests.datasets.episode_logs import small_pieces
from tests.datasets.logs import prepared, refusal, transitions, write_csv, write_parquet


def make_episodes(random):
    """Each row's `obs` is its own number in the log, so that any wrong pairing shows."""
    episodes, number = [], 0
    for name in range(random.integers(1, 5)):
        length, time, rows = random.choice([1, 2, 3, 9, 150]), 0, []
        for step in range(length):
            number, time = number + 1, time + (10 if random.random() > 0.05 else 500)
            rows.append(
                {
                    "episode": name,
                    "timestamp": time,
                    "obs_x": float(number),
                    "obs_lab": float(random.integers(9)) if random.random() < 0.1 else None,
                    "action": number + 0.5,
                    "reward": number + 0.25,
                    "terminated": bool(step == length - 1 and name % 2 == 0),
                    "junk": bool(random.random() < 0.08),
                }
            )
        episodes.append(rows)
    return episodes


def cut(episodes, ends_between):
    for rows in episodes:
        edges = [at + 1 for at, pair in enumerate(pairwise(rows)) if ends_between(*pair)]
        yield from (rows[start:stop] for start, stop in pairwise([0, *edges, len(rows)]))


def shifted(rows, name, by):
    moved = [
        row | {name: rows[at + by][name] if 0 <= at + by < len(rows) else ...}
        for at, row in enumerate(rows)
    ]
    kept = [row for row in moved if row[name] is not ...]
    if by > 0 and name != "obs_x":
        kept.append(moved[len(kept)] | {"action": None})
    return kept


def carried(rows):
    last = None
    for row in rows:
        last = last if row["obs_lab"] is None else row["obs_lab"]
        yield row | {"lab": last}


def expected_transitions(episodes, observe):
    found = []
    for rows in episodes:
        for row, following in zip(rows, [*rows[1:], None], strict=False):
            is_last = following is None or following["action"] is None
            ends = is_last and rows[-1]["terminated"]
            if row["action"] is not None and (following or ends):
                later = None if ends else observe(following)
                found.append((observe(row), [row["action"]], row["reward"], later, ends))
    return sorted(found, key=lambda transition: transition[0])


@pytest.mark.parametrize("seed", range(60))
def test_edits_give_the_transitions_that_plain_python_does(tmp_path, seed):
    random = np.random.default_rng(seed)
    episodes = make_episodes(random)
    episodes.append([episodes[0][0] | {"episode": 9, "obs_lab": 4.0, "obs_x": -1.0}])
    rows = [row for each in episodes for row in each]
    table = pa.Table.from_pylist(rows).take(random.permutation(len(rows)))
    options = {"on_missing": {"obs_lab": "last"}}
    if random.random() < 0.5:
        options["where"] = "NOT junk"
        episodes = [
            e for e in cut(episodes, lambda a, b: a["junk"] or b["junk"]) if not e[0]["junk"]
        ]
    if random.random() < 0.5:
        options["max_gap"] = 15
        episodes = list(cut(episodes, lambda a, b: b["timestamp"] - a["timestamp"] > 15))
    if random.random() < 0.7:
        name, by = (
            random.choice(["action", "reward", "obs_x"]),
            int(random.choice([-2, -1, 1, 2, 70])),
        )
        options["shift"] = {str(name): by}
        episodes = [shifted(each, name, by) for each in episodes]
    episodes = [list(carried(each)) for each in episodes]
    path = write_parquet(tmp_path / "log.parquet", table)
    if not expected_transitions(episodes, lambda row: row["obs_x"]):
        assert refusal(path, **options)
        return
    with small_pieces(int(random.choice([7, 40, 1000]))):
        store = prepared(path, **options)

    median = store.manifest.observations.filling.values[1]

    def observe(row):
        return [row["obs_x"], median if row["lab"] is None else row["lab"], row["obs_lab"] is None]

    counts = store.manifest.accounting
    assert transitions(store) == expected_transitions(episodes, observe)
    assert counts.transitions + counts.final_observations == sum(map(len, episodes))
    assert sum(counts.dropped.values()) == len(rows) - sum(map(len, episodes))
    assert counts.episodes == sum(map(bool, episodes))


def test_rows_that_are_no_steps_or_are_anothers_cut_nothing(tmp_path):
    rows = ["1,a,1,0,1", "1,b,7,1,1", "2,a,2,1,1", "2,b,8,1,1", "2.5,a,oops,,", "3,a,3,0,1"]
    path = write_csv(tmp_path / "log.csv", rows, "time,unit,obs,action,reward")
    store = prepared(path, where=["unit = 'a'", "action IS NOT NULL"])
    assert transitions(store) == [([1], 0, 1, [2], False), ([2], 1, 1, [3], False)]
    assert store.manifest.accounting.dropped == {"left out by --where": 3}


def test_an_episode_that_a_filter_cuts_short_does_not_terminate(tmp_path):
    log = {"episode": [0, 0, 0], "obs": [1, 2, 3], "action": [0, 1, 7], "reward": [1, 1, 9]}
    store = prepared(log, where="obs < 3", episode_end="terminated")
    assert transitions(store) == [([1], 0, 1, [2], False)]
    assert store.manifest.actions.labels == (0, 1)


def test_a_shift_replaces_empty_and_placeholder_cells(tmp_path):
    rows = ["1,start,,0", "2,up,5,0", "3,down,6,1", "7,start,,0", "8,up,2,1"]
    path = write_csv(tmp_path / "log.csv", rows, "obs,move,reward,done")
    store = prepared(path, columns={"action": "move"}, shift={"action": 1, "reward": 1, "done": 1})
    assert store.manifest.actions.labels == ("down", "up")
    assert transitions(store) == [
        ([1], "up", 5, [2], False),
        ([2], "down", 6, None, True),
        ([7], "up", 2, None, True),
    ]
    assert "row 0: after --shift it has no reward" in refusal(
        write_csv(path, ["1,0,1,0", "2,0,,0", "3,1,1,1"], "obs,action,reward,done"),
        shift={"reward": 1},
    )


@pytest.mark.parametrize(
    ("times", "gap"),
    [
        (["2026-01-01 00:00", "2026-01-01 00:10", "2026-01-01 09:00", "2026-01-01 09:10"], "15min"),
        ([1_700_000_000 + each for each in (0, 600, 9000, 9600)], "0.25h"),
        ([1_700_000_000_000 + 1000 * each for each in (0, 600, 9000, 9600)], "900 s"),
        ([0, 1, 5, 6], "2"),
        (np.array([0, 60, 900, 960], "timedelta64[s]").astype("timedelta64[ns]"), "5min"),
    ],
)
def test_a_gap_is_in_the_units_of_the_times(times, gap):
    log = {"timestamp": times, "obs": [1, 2, 3, 4], "action": [0, 1, 0, 1]}
    assert [each[0] for each in transitions(prepared(log, max_gap=gap))] == [[1], [3]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_gap": "15min"}, "plain numbers, whose unit is not known"),
        ({"max_gap": "soon"}, "no length of time"),
        ({"max_gap": 1, "columns": {"time": ""}}, "--max-gap needs times"),
        ({"shift": {"timestamp": 1}}, "the time column cannot be shifted"),
        ({"shift": {"note": 1}}, "no column of that name plays a role"),
        ({"shift": {"action": 5000}}, "at most 1,000 rows"),
        ({"where": "obs > 9"}, "--where keeps none"),
        ({"on_missing": {"obs": "mean"}}, "median, last or a number"),
        ({"encoding": "rot13"}, "no text encoding"),
    ],
)
def test_an_option_that_cannot_work_is_named(options, words):
    log = {"timestamp": [0, 1, 2], "obs": [1, 2, 3], "action": [0, 1, 0], "note": [1, 2, 3]}
    assert words in refusal(log, **options)


def test_each_option_is_part_of_the_caches_key(tmp_path):
    log = {"time": [0, 1, 5, 6], "obs": [1, 2, 3, 4], "action": [0, 1, 0, 1], "reward": [1] * 4}
    path = write_parquet(tmp_path / "log.parquet", log)
    variants = [
        {},
        {"derive": {"reward": "2 * reward"}},
        {"derive": {"reward": "3 * reward"}},
        {"where": "obs > 1"},
        {"shift": {"action": 1}},
        {"max_gap": 2},
        {"columns": {"reward": "-reward"}},
        {"on_missing": {"obs": 0}},
    ]
    assert len({prepared(path, **each).manifest.digest for each in variants}) == len(variants)


@pytest.mark.parametrize("options", [{"where": "obs <> 2"}, {"shift": {"reward": 1}}])
def test_an_end_at_the_time_limit_stays_a_truncation(options):
    log = {"obs": range(12), "action": [0, 1] * 6, "reward": [1] * 12}
    log = {name: list(cells) for name, cells in log.items()} | {
        "done": [0] * 5 + [1] + [0] * 4 + [1, 0]
    }
    with small_pieces(3):
        assert prepared(log, time_limit=6, **options).manifest.accounting.terminated_episodes == 1


def test_a_hole_among_rows_of_one_day_cuts():
    log = {"time": [1, 1, 1, 2, 2], "obs": [0, 1, 2, 3, 4], "action": [0, 1, 0, 1, 0]}
    assert [each[0] for each in transitions(prepared(log, where="obs <> 1"))] == [[2], [3]]


def test_a_filter_that_parts_two_spellings_of_a_word_is_warned_of():
    log = {"mode": ["auto", "Auto", "auto", "test"], "action": [0, 1, 1, 0], "obs": [1, 2, 3, 4]}
    [warning] = prepared(log, one_step=True, where="mode = 'auto'").manifest.warnings
    assert "keeps 'auto' in mode but leaves out 'Auto'" in warning
    assert prepared(log, one_step=True, where="mode ILIKE 'auto'").manifest.warnings == ()
