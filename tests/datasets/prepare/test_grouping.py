"""However a log marks and orders its episodes, the same ones come out."""

import numpy as np
import pytest

from offbeat.errors import InputError
from offbeat.runtime import engines, pipelines
from tests.datasets.episode_logs import (
    assert_holds,
    flat,
    interleaved,
    loaded,
    make_episodes,
    prepared,
    shuffled,
    stored_episodes,
)

NO_IDS = ("episode_id", "step", "timestamp")
seeds = pytest.mark.parametrize("seed", range(12))


def random_case(seed, ends=("terminated", "truncated", None), shortest=1):
    """Episodes, some longer than the overlap, and a way to cut their log into files and shards."""
    random = np.random.default_rng(seed)
    lengths = [*random.integers(shortest, 9, 10), 75, 3]
    episodes = make_episodes(
        lengths,
        [ends[index] for index in random.integers(len(ends), size=len(lengths))],
        next_obs=bool(seed % 2),
        state_only=(None, None, "step", "final", "both")[seed % 5],
        seed=seed,
    )
    pieces = {"files": int(random.integers(1, 6)), "shard_rows": (4, 30, 1000)[seed % 3]}
    return episodes, pieces, random


@seeds
def test_interleaved_ids_spanning_files(tmp_path, seed):
    episodes, pieces, random = random_case(seed)
    rows = interleaved(episodes, random)
    assert_holds(prepared(tmp_path, rows, without=("step", "timestamp"), **pieces), episodes)


@seeds
def test_shuffled_rows_are_ordered_by_step_or_time(tmp_path, seed):
    episodes, pieces, random = random_case(seed)
    without = ("step",) if seed < 6 else ("timestamp",)
    data = prepared(tmp_path, shuffled(flat(episodes), random), without=without, **pieces)
    assert_holds(data, episodes)
    assert not any("again" in warning or "step" in warning for warning in data.warnings)


@seeds
@pytest.mark.parametrize("told_by", ["flags", "steps"])
def test_reused_ids(tmp_path, seed, told_by):
    ends = ("terminated", "truncated") if told_by == "flags" else ("terminated", None)
    episodes, pieces, random = random_case(seed, ends, shortest=2)
    for row in flat(episodes):
        row["episode_id"] %= 3
    without = ("step",) if told_by == "flags" else ()
    data = prepared(tmp_path, interleaved(episodes, random), without=without, **pieces)
    assert_holds(data, episodes)
    assert sum("(and 8 more rows): an episode id is used again" in w for w in data.warnings) == 1


@pytest.mark.parametrize("shard_rows", [40, 100_000])
@pytest.mark.parametrize("first_step", [0, 1])
def test_a_few_ids_that_each_fill_many_shards(tmp_path, shard_rows, first_step):
    random = np.random.default_rng(0)
    episodes = make_episodes(random.integers(2, 20, 80))
    for row in flat(episodes):
        row["episode_id"] %= 4
        row["step"] += first_step
    rows = interleaved(episodes, random)
    assert_holds(prepared(tmp_path, rows, files=7, shard_rows=shard_rows), episodes)


@pytest.mark.parametrize("shard_rows", [3, 1000])
@pytest.mark.parametrize("lengths", [[3, 4, 2], [3, 9]])
def test_a_reused_id_whose_first_episode_began_before_the_log(tmp_path, shard_rows, lengths):
    episodes = make_episodes(lengths)
    for row in flat(episodes):
        row["step"] += 5 * (row["episode_id"] == 0)
        row["episode_id"] = 0
    assert_holds(prepared(tmp_path, flat(episodes), files=3, shard_rows=shard_rows), episodes)


@pytest.mark.parametrize("shard_rows", [10, 1000])
def test_reused_ids_in_shuffled_rows_are_refused(tmp_path, shard_rows):
    rows = flat(make_episodes([6] * 10, ["terminated"] * 10))
    for row in rows:
        row["episode_id"] %= 2
    with pytest.raises(InputError, match=r"duplicate step.*--column episode=A,B"):
        prepared(tmp_path, shuffled(rows, np.random.default_rng(0)), shard_rows=shard_rows)


@pytest.mark.parametrize("shard_rows", [5, 1000])
def test_one_tangled_id_among_sound_ones_is_refused(tmp_path, shard_rows):
    rows = flat(make_episodes([4] * 80))
    for row in rows:
        row["episode_id"] %= 8
    del rows[32]  # one of id 0's episodes now begins at step 1, so its order cannot be trusted
    with pytest.raises(InputError, match="duplicate step"):
        prepared(tmp_path, rows, shard_rows=shard_rows)


def test_a_stray_duplicate_row_is_kept_and_warned_of(tmp_path):
    [rows] = make_episodes([10], ["terminated"])
    data = prepared(tmp_path, rows[:5] + rows[4:])
    assert (data.accounting.episodes, data.accounting.transitions) == (1, 11)
    assert "row 5: a duplicate step" in data.warnings[0]


def test_an_episode_whose_second_file_comes_first_is_one_episode(tmp_path):
    [episode] = make_episodes([10])
    assert_holds(prepared(tmp_path, episode[5:] + episode[:5], files=2), [episode])


@seeds
def test_end_flags_without_ids(tmp_path, seed):
    episodes, pieces, _ = random_case(seed, ("terminated", "truncated"))
    assert_holds(prepared(tmp_path, flat(episodes), without=NO_IDS, **pieces), episodes)


@pytest.mark.parametrize("seed", range(6))
def test_start_flags_without_ids(tmp_path, seed):
    episodes, pieces, _ = random_case(seed)
    rows = [row | {"is_first": row["step"] == 0} for row in flat(episodes)]
    assert_holds(prepared(tmp_path, rows, without=NO_IDS, **pieces), episodes)


@seeds
def test_step_resets_without_ids(tmp_path, seed):
    episodes, pieces, _ = random_case(seed)
    assert_holds(prepared(tmp_path, flat(episodes), without=["episode_id"], **pieces), episodes)


@pytest.mark.parametrize("order", ["step", "timestamp"])
@pytest.mark.parametrize("ids", [True, False])
def test_state_only_rows_with_no_step_or_time(tmp_path, order, ids):
    episodes = make_episodes([3, 1, 1, 4], ["terminated", "truncated"] * 2, state_only="step")
    for episode in episodes:
        episode[-1][order] = None
    without = {"step", "timestamp", "episode_id"} - {order, "episode_id" if ids else ""}
    assert_holds(prepared(tmp_path, flat(episodes), without=without, files=4), episodes)


@pytest.mark.parametrize("state_only", [None, "step"])
@pytest.mark.parametrize("files", [1, 7])
@pytest.mark.parametrize("sorted_by_time", [True, False])
def test_a_log_without_ids_is_cut_at_the_time_limit(tmp_path, state_only, files, sorted_by_time):
    ends = [None, None, "terminated", None, "terminated", None]
    episodes = make_episodes([5, 5, 3, 5, 5, 2], ends, state_only=state_only)
    rows = flat(episodes) if sorted_by_time else flat(episodes)[::-1]
    data = prepared(tmp_path, rows, without=NO_IDS[:2], files=files, time_limit=5)
    assert_holds(data, episodes, time_limit=5)


@pytest.mark.parametrize("shard_rows", [7, 90, 1000])
@pytest.mark.parametrize("order", [None, "step", "timestamp"])
def test_one_continuing_log(tmp_path, shard_rows, order):
    [episode] = make_episodes([200])
    rows = shuffled(episode, np.random.default_rng(0)) if order else episode
    data = prepared(tmp_path, rows, without=set(NO_IDS) - {order}, files=3, shard_rows=shard_rows)
    assert_holds(data, [episode])


@pytest.mark.parametrize("seed", range(6))
def test_a_log_without_ids_that_is_not_in_time_order(tmp_path, seed):
    episodes, pieces, random = random_case(seed, ("terminated", "truncated"))
    data = prepared(tmp_path, shuffled(flat(episodes), random), without=NO_IDS[:2], **pieces)
    assert_holds(data, episodes)
    assert not any("used again" in warning for warning in data.warnings)


@pytest.mark.parametrize("order", ["step", "timestamp"])
def test_restarting_order_without_ids_cannot_be_unshuffled(tmp_path, order):
    rows = [row | {"timestamp": row["step"] / 10} for row in flat(make_episodes([8] * 6))]
    rows = shuffled(rows, np.random.default_rng(0))
    with pytest.raises(InputError, match=rf"row \d+, column {order}: .*--column episode=NAME"):
        prepared(tmp_path, rows, without=set(NO_IDS) - {order})


@pytest.mark.parametrize("without", [(), NO_IDS, ("step",), ("episode_id",)])
@pytest.mark.parametrize("next_obs", [True, False])
def test_100_terminated_one_step_episodes_give_100_transitions(tmp_path, without, next_obs):
    episodes = make_episodes([1] * 100, ["terminated"] * 100, next_obs=next_obs)
    data = prepared(tmp_path, flat(episodes), without=without, shard_rows=30)
    assert (data.accounting.transitions, data.accounting.terminated_episodes) == (100, 100)
    assert_holds(data, episodes)


def test_one_step_decisions_are_terminal_whatever_else_the_log_says(tmp_path):
    data = prepared(tmp_path, flat(make_episodes([4, 6], ["truncated"] * 2)), one_step=True)
    assert [(t["terminated"], t["step"]) for t in loaded(data)] == [(True, 0)] * 10


@pytest.mark.parametrize("without", [(), NO_IDS])
def test_a_log_sorted_by_return_comes_out_mixed(tmp_path, without):
    episodes = make_episodes([2] * 400, ["terminated"] * 400)
    rows = [row | {"reward": row["episode_id"] / 400} for row in flat(episodes)]
    data = prepared(tmp_path, rows, without=without, files=4, shard_rows=200)
    [stream] = data.sample(1)
    means = [block.load()["reward"].mean() for block in stream.blocks]
    assert len(means) >= 3
    assert means == pytest.approx([0.5] * len(means), abs=0.1)


@pytest.mark.parametrize("without", [(), NO_IDS])
def test_the_digest_does_not_depend_on_files_or_runs(tmp_path, without):
    rows = flat(random_case(2, ("terminated", "truncated"))[0])
    stores = [prepared(tmp_path, rows, without=without, files=n, shard_rows=20) for n in (1, 2, 9)]
    assert len({data.digest for data in stores}) == 1
    rows[0]["reward"] += 1
    assert prepared(tmp_path, rows, without=without, shard_rows=20).digest != stores[0].digest


def test_episode_keys_and_statistics_do_not_depend_on_shard_size(tmp_path):
    rows = [row | {"episode_id": row["episode_id"] % 2} for row in flat(random_case(0)[0])]
    small, large = (prepared(tmp_path, rows, shard_rows=size) for size in (3, 1000))
    assert stored_episodes(small) == stored_episodes(large)
    assert small.warnings[0].split(".parquet")[1] == large.warnings[0].split(".parquet")[1]
    for name, moment in vars(small.spec.statistics.obs).items():
        assert moment == pytest.approx(getattr(large.spec.statistics.obs, name))


@pytest.mark.slow
def test_ray_prepares_the_same_store(tmp_path, monkeypatch, ray_running):
    episodes, _, random = random_case(1, shortest=2)
    for row in flat(episodes):
        row["episode_id"] %= 3
    rows = interleaved(episodes, random)
    here = prepared(tmp_path, rows, files=3, shard_rows=30)
    monkeypatch.setattr(engines, "IN_PROCESS_BYTES", 0)
    received = pipelines.blocks_received
    on_ray = prepared(tmp_path, rows, files=3, shard_rows=30, engine="ray")
    assert pipelines.blocks_received > received
    assert on_ray.digest == here.digest
    assert_holds(on_ray, episodes)
