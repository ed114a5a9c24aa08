"""Shares, passes and windows. Tasks run in this process; test_stream_on_ray.py uses Ray."""

import threading
from collections import Counter

import numpy as np
import pytest

from offbeat.errors import InputError
from offbeat.prelearners import OfflinePreLearner
from offbeat.runtime import pipelines
from tests.datasets.episode_logs import flat, loaded, make_episodes, prepared


def log_of(tmp_path, lengths, **options):
    return prepared(tmp_path, flat(make_episodes(lengths, next_obs=True)), **options)


def streams(data, batch_size, ranks=1, transforms=(), **arguments):
    prelearner = OfflinePreLearner(data.spec, transforms)
    return data.sample(batch_size, ranks, prelearner=prelearner, **arguments)


def one_pass(stream):
    return [batch["obs"][:, 0].astype(int).tolist() for batch in stream]


@pytest.mark.parametrize("lengths", [[7] * 143, [1001]], ids=["short episodes", "one episode"])
@pytest.mark.parametrize("shard_rows", [120, 5000])
@pytest.mark.parametrize(("ranks", "updates"), [(1, 41), (2, 21), (3, 14), (8, 6)])
@pytest.mark.parametrize("window_rows", [60, 5000])
def test_shares_of_1001_rows(tmp_path, lengths, shard_rows, ranks, updates, window_rows):
    data = log_of(tmp_path, lengths, shard_rows=shard_rows)
    shares = []
    for stream in streams(data, 25, ranks, window_rows=window_rows):
        batches = one_pass(stream)
        assert stream.resident == (window_rows == 5000)
        assert len(stream) == stream.updates_per_pass == updates
        assert np.shape(batches) == (updates, 25)
        shares.append(set(flat(batches)))
        assert len(shares[-1]) == stream.rows
        assert stream.rows in (1001 // ranks, 1001 // ranks + 1)
    assert sorted(flat(shares)) == list(range(1001))


@pytest.mark.parametrize("batch_size", [1, 2, 3, 16])
@pytest.mark.parametrize("ranks", [2, 3, 11])
def test_the_smallest_windows_still_give_every_rank_a_full_pass(tmp_path, batch_size, ranks):
    passes = list(map(one_pass, streams(log_of(tmp_path, [11]), batch_size, ranks, window_rows=1)))
    assert np.shape(passes) == (ranks, -(-11 // (ranks * batch_size)), batch_size)
    assert sorted(flat(set(flat(batches)) for batches in passes)) == list(range(11))


def test_a_block_loaded_without_ray_is_a_sign_of_life(tmp_path):
    [stream] = streams(log_of(tmp_path, [7] * 143, shard_rows=120), 25)
    before = pipelines.blocks_received
    stream.load(0, 0)
    assert pipelines.blocks_received - before == len(stream.blocks) > 1


def test_more_learners_than_rows_are_refused(tmp_path):
    with pytest.raises(InputError, match="3 training transitions are too few for 4 learners"):
        log_of(tmp_path, [3]).sample(2, 4)


@pytest.mark.parametrize("window_rows", [40, 1000])
def test_order_is_a_function_of_seed_pass_and_rank(tmp_path, window_rows):
    def passes(seed, rank):
        data = log_of(tmp_path, [5] * 80, shard_rows=40, data_seed=seed)
        stream = streams(data, 10, 2, window_rows=window_rows)[rank]
        return one_pass(stream), one_pass(stream)

    first, second = passes(3, 1)
    assert passes(3, 1) == (first, second)
    assert first not in (second, passes(4, 1)[0], passes(3, 0)[0])
    assert flat(first) != sorted(flat(first))


def test_later_passes_are_complete_too(tmp_path):
    ranks = streams(log_of(tmp_path, [5] * 80, shard_rows=40), 10, 2, window_rows=40)
    seen = [[set(flat(one_pass(stream))) for stream in ranks] for _ in range(3)]
    assert [sorted(flat(shares)) for shares in seen] == [list(range(400))] * 3
    assert seen[0][0] != seen[1][0]


def test_any_window_can_be_loaded_without_those_before_it(tmp_path):
    data = log_of(tmp_path, [5] * 80, shard_rows=40)
    [walked], [resumed] = (streams(data, 10, window_rows=100) for _ in range(2))
    third_pass = [one_pass(walked) for _ in range(3)][-1]
    obs = resumed.load(2, 3)["obs"][:, 0]
    assert (resumed.windows_per_pass, len(obs)) == (4, 100)
    assert obs[resumed.order(2, 3, 100)].tolist() == third_pass[30:]


@pytest.mark.parametrize(("window_rows", "loads"), [(50, 1), (49, 3)])
def test_a_share_of_two_windows_is_loaded_only_once(tmp_path, window_rows, loads):
    def noted(episodes, spec):
        with (tmp_path / "calls").open("a") as calls:
            calls.write(".")
        return episodes

    [stream] = streams(log_of(tmp_path, [100]), 10, transforms=[noted], window_rows=window_rows)
    (tmp_path / "calls").unlink()  # one block was pre-learned to measure its columns
    for _ in range(3):
        assert Counter(flat(one_pass(stream))) == Counter(range(100))
    assert (tmp_path / "calls").read_text() == "." * loads


def test_two_windows_fit_the_memory_budget(tmp_path):
    [stream] = log_of(tmp_path, [5] * 200, memory_budget=8000).sample(5)
    assert not stream.resident
    assert 2000 < sum(values.nbytes for values in stream.load(0, 0).values()) <= 4000


def test_a_cancelled_load_is_not_kept(tmp_path):
    [stream], cancelled = streams(log_of(tmp_path, [10]), 5), threading.Event()
    cancelled.set()
    assert stream.load(0, 0, cancelled) == {}
    assert len(stream.load(0, 0)["obs"]) == 10


def test_held_out_streams_the_complement(tmp_path):
    data = log_of(tmp_path, [5] * 80, shard_rows=40, holdout=0.25)
    [trained], [held] = streams(data, 5), streams(data, 5, held_out=True)
    held_rows = sorted(flat(one_pass(held)))
    assert held_rows == [t["obs"] for t in loaded(data, held_out=True)]
    assert sorted(flat(one_pass(trained)) + held_rows) == list(range(400))


@pytest.mark.parametrize("window_rows", [20, 1000])
def test_filtered_rows_are_shared_out_once(tmp_path, window_rows):
    def every_third(episodes, spec):
        return episodes.filter(episodes["obs"][:, 0] % 3 == 0)

    data = log_of(tmp_path, [5] * 60, shard_rows=70)
    ranks = streams(data, 4, 3, [every_third], window_rows=window_rows)
    assert sorted(flat(set(flat(one_pass(stream))) for stream in ranks)) == list(range(0, 300, 3))


def test_a_pre_learner_may_make_more_rows(tmp_path):
    class Mirrored(OfflinePreLearner):
        def __call__(self, episodes):
            obs = super().__call__(episodes)["obs"] + 1
            return {"obs": np.concatenate([obs, -obs])}

    data = log_of(tmp_path, [5] * 20, shard_rows=20)
    [stream] = data.sample(10, prelearner=Mirrored(data.spec, []))
    assert sorted(flat(one_pass(stream))) == [*range(-100, 0), *range(1, 101)]


def test_a_column_that_only_some_blocks_have_is_refused(tmp_path):
    def marks_the_first(episodes, spec):
        is_first = episodes["obs"][:, 0] == 0
        return episodes.with_columns(first=is_first) if is_first.any() else episodes

    [stream] = streams(log_of(tmp_path, [5] * 20, shard_rows=20), 10, 1, [marks_the_first])
    with pytest.raises(InputError, match="column first for some blocks only"):
        one_pass(stream)
