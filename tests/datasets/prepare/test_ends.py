"""How episodes end, and where every row goes."""

import numpy as np
import pytest

from offbeat.errors import InputError
from tests.datasets.episode_logs import (
    assert_holds,
    flat,
    loaded,
    make_episodes,
    prepared,
    shuffled,
)


@pytest.mark.parametrize(
    ("end", "length", "options", "terminated"),
    [
        ("terminated", 3, {}, True),
        ("terminated", 5, {"time_limit": 5}, True),
        ("truncated", 3, {"episode_end": "terminated"}, False),
        ("done", 5, {}, True),
        ("done", 4, {"time_limit": 5}, True),
        ("done", 5, {"time_limit": 5}, False),
        (None, 3, {}, False),
        (None, 3, {"episode_end": "terminated"}, True),
        (None, 4, {"episode_end": "terminated", "time_limit": 5}, True),
        (None, 5, {"episode_end": "terminated", "time_limit": 5}, False),
    ],
)
@pytest.mark.parametrize("state_only", [None, "step", "final"])
def test_end_rules(tmp_path, end, length, options, terminated, state_only):
    episodes = make_episodes([length], [end], state_only=state_only)
    data = prepared(tmp_path, flat(episodes), shard_rows=2, **options)
    steps = length if terminated or state_only else length - 1
    assert [t["terminated"] for t in loaded(data)] == [False] * (steps - 1) + [terminated]
    assert_holds(data, episodes, **options)


@pytest.mark.parametrize("shard_rows", [9, 70, 1000])
@pytest.mark.parametrize(("end", "episode_end"), [("done", "truncated"), (None, "terminated")])
def test_the_time_limit_counts_a_whole_episode_across_shards(
    tmp_path, shard_rows, end, episode_end
):
    episodes, options = make_episodes([150, 149], [end] * 2), {"episode_end": episode_end}
    rows = flat(episodes)
    data = prepared(
        tmp_path, rows, without=["step"], shard_rows=shard_rows, time_limit=150, **options
    )
    assert [t["obs"] for t in loaded(data) if t["terminated"]] == [298]
    assert_holds(data, episodes, time_limit=150, **options)


def test_both_flags_at_once_terminate(tmp_path):
    rows = [row | {"truncated": row["terminated"]} for row in make_episodes([2], ["terminated"])[0]]
    assert [t["terminated"] for t in loaded(prepared(tmp_path, rows))] == [False, True]


def test_done_on_the_limit_is_known_by_step_when_the_first_rows_are_missing(tmp_path):
    [episode] = make_episodes([5], ["done"])
    assert prepared(tmp_path, episode[2:], time_limit=5).accounting.terminated_episodes == 0


def test_returns_count_the_reward_of_a_final_observation(tmp_path):
    rows = [{"obs": float(n), "action": 0.5, "reward": 10.0**n} for n in range(3)]
    data = prepared(tmp_path, rows)
    counts = data.accounting
    assert (counts.rows, counts.transitions, counts.final_observations) == (3, 2, 1)
    assert data.return_mean == 111


@pytest.mark.parametrize("shard_rows", [6, 1000])
@pytest.mark.parametrize(
    ("column", "step"),
    [("reward", 0), ("obs", 89), ("action", 0), ("action", 40), ("next_obs", 40), ("step", 40)],
)
def test_drop_episode_drops_all_of_it(tmp_path, shard_rows, column, step):
    episodes = make_episodes([4, 90, 4, 20, 4], ["terminated"] * 5, next_obs=True)
    episodes[1][step][column] = None
    rows = shuffled(flat(episodes), np.random.default_rng(0))
    data = prepared(tmp_path, rows, shard_rows=shard_rows, on_bad_rows="drop-episode")
    assert data.accounting.dropped == {"bad row": 1, "in an episode with a bad row": 89}
    assert_holds(data, episodes[:1] + episodes[2:], dropped=90)


@pytest.mark.parametrize("step", range(11))
def test_a_missing_action_is_found_on_either_side_of_a_cut(tmp_path, step):
    episodes = make_episodes([12, 2], ["terminated"] * 2)
    episodes[0][step]["action"] = None
    data = prepared(tmp_path, flat(episodes), shard_rows=3, on_bad_rows="drop-episode")
    assert_holds(data, episodes[1:], dropped=12)


@pytest.mark.parametrize("spoiled", range(4))
def test_a_missing_first_action_is_refused_whichever_episode_precedes_it(tmp_path, spoiled):
    episodes = make_episodes([3] * 4, ["terminated"] * 4)
    episodes[spoiled][0]["action"] = None
    with pytest.raises(InputError, match=f"row {3 * spoiled}, column action"):
        prepared(tmp_path, flat(episodes))


@pytest.mark.parametrize("without", [("step",), ("step", "episode_id")])
def test_a_row_with_no_time_spoils_its_own_episode(tmp_path, without):
    episodes = make_episodes([3, 4, 3], ["terminated"] * 3)
    episodes[1][1]["timestamp"] = None
    data = prepared(tmp_path, flat(episodes), without=without, on_bad_rows="drop-episode")
    assert_holds(data, episodes[::2], dropped=4)


def test_a_reused_id_loses_only_the_episode_with_an_unreadable_step(tmp_path):
    episodes = make_episodes([4, 4, 4])
    episodes[1][1]["step"] = None
    rows = [row | {"episode_id": 0} for row in flat(episodes)]
    assert_holds(prepared(tmp_path, rows, on_bad_rows="drop-episode"), episodes[::2], dropped=4)


def test_a_one_step_decision_needs_an_action(tmp_path):
    [rows] = make_episodes([5])
    rows[2]["action"] = None
    with pytest.raises(InputError, match="row 2, column action"):
        prepared(tmp_path, rows, one_step=True)
    counts = prepared(tmp_path, rows, one_step=True, on_bad_rows="drop-episode").accounting
    assert (counts.episodes, counts.transitions, counts.dropped) == (4, 4, {"bad row": 1})


@pytest.mark.parametrize(
    ("end", "options", "flags"),
    [
        ("done", {}, ["--time-limit 9"]),
        ("done", {"time_limit": 20}, ["--time-limit 9"]),
        ("done", {"time_limit": 9}, []),
        (None, {"time_limit": 9}, ["--episode-end terminated"]),
        (None, {"time_limit": 9, "episode_end": "terminated"}, []),
        (None, {}, ["--time-limit 9", "--episode-end terminated"]),
    ],
)
def test_episode_end_warnings_name_the_flag(tmp_path, end, options, flags):
    rows = flat(make_episodes([9, 9, 9, 9, 4, 6], [end] * 6))
    warnings = prepared(tmp_path, rows, shard_rows=5, **options).warnings
    assert len(warnings) == len(flags)
    assert all(flag in warning for flag, warning in zip(flags, warnings, strict=True))
