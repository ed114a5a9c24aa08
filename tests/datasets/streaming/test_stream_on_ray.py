"""Streams through real Ray Data tasks, and the same streams in this process."""

import os

import numpy as np
import pytest
import torch
from torch import nn

from offbeat.algos import BC
from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import InputError, TrainingError
from offbeat.prelearners import NStep, OfflinePreLearner, ReturnToGo, ScaleRewards
from tests.datasets.episode_logs import flat, make_episodes, prepared, small_pieces
from tests.support import random_log, write_log


class WithProcessId(OfflinePreLearner):
    def transform(self, episodes):
        return super().transform(episodes).with_columns(pid=np.full(len(episodes), os.getpid()))


@pytest.fixture(params=["ray", "local"])
def data(tmp_path, request):
    rows = flat(make_episodes([5] * 8, next_obs=True))
    return prepared(tmp_path, rows, shard_rows=15, engine=request.param)


@pytest.mark.parametrize(("discrete", "obs_size"), [(True, 1), (False, 3)])
def test_ray_gives_the_batches_that_this_process_would(tmp_path, discrete, obs_size):
    columns = random_log([150, 1, 9], discrete=discrete, obs_size=obs_size)
    with small_pieces(60):
        data = OfflineData(write_log(tmp_path / "log.parquet", **columns), engine="ray")
    prelearner = OfflinePreLearner(data.spec, [ReturnToGo(), NStep(3)])

    on_ray = list(data.sample(16, prelearner=prelearner, window_rows=64)[0])
    data.engine = "local"
    here = list(data.sample(16, prelearner=prelearner, window_rows=64)[0])
    assert len(on_ray) == 10
    for batch, expected in zip(on_ray, here, strict=True):
        assert batch.keys() == expected.keys()
        for name in batch:
            np.testing.assert_array_equal(batch[name], expected[name], strict=True)


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 2048), nn.ReLU(), nn.Linear(2048, 8))


@pytest.mark.slow
def test_a_frozen_module_rounds_alike_under_both_engines(tmp_path):
    log, threads = write_log(tmp_path / "log.parquet", **random_log([300])), torch.get_num_threads()
    batches = []
    for engine in ("ray", "local"):
        data = OfflineData(log, engine=engine)
        embedding = OfflinePreLearner.for_algorithm(
            BC(), data.spec, module_spec=Wide, module_use="embed"
        )
        batches += data.sample(300, prelearner=embedding)[0]
    np.testing.assert_array_equal(batches[0]["obs"], batches[1]["obs"])
    assert torch.get_num_threads() == threads


def test_a_users_subclass_runs_where_the_engine_says(data):
    [batch] = data.sample(40, prelearner=WithProcessId(data.spec, []))[0]
    assert sorted(batch["obs"][:, 0]) == list(range(40))
    assert (os.getpid() in batch["pid"]) == (data.engine == "local")


class Counts:
    def __init__(self):
        self.calls = []

    def __call__(self, episodes, spec):
        self.calls.append(len(episodes))
        return episodes.with_columns(calls=np.full(len(episodes), len(self.calls)))


def test_each_block_meets_a_fresh_copy_of_a_transform(data):
    counts, random = Counts(), np.random.default_rng(0)

    def draws(episodes, spec):
        return episodes.with_columns(draw=np.full(len(episodes), random.integers(10**9)))

    [stream] = data.sample(40, prelearner=OfflinePreLearner(data.spec, [counts, draws]))
    stream.peek(8)
    [batch] = stream
    assert len(stream.blocks) > 1
    assert (set(batch["calls"]), counts.calls) == ({1}, [])
    assert set(batch["draw"]) == {random.integers(10**9)}


@pytest.mark.parametrize("columns", [None, ("obs", "action", "goal_obs", "flags")])
def test_windows_with_columns_of_a_users_own_keep_to_the_budget(data, columns):
    def add(episodes, spec):
        rows = len(episodes)
        return episodes.with_columns(goal_obs=np.ones((rows, 512)), flags=np.ones((rows, 3), bool))

    data.memory_budget = 20_000
    prelearner = OfflinePreLearner(data.spec, [add], columns=columns)
    assert data.row_bytes(prelearner) == (16 if columns else 32) + 512 * 4 + 3
    [stream] = data.sample(1, prelearner=prelearner)
    assert 7000 < sum(values.nbytes for values in stream.load(0, 0).values()) <= 10_000


def test_a_transform_that_works_in_place_spoils_no_later_pass(data):
    def halve(episodes, spec):
        episodes["discount"][:] /= 2
        return episodes

    prelearner = OfflinePreLearner(data.spec, [halve], gamma=1)
    [stream] = data.sample(19, prelearner=prelearner, window_rows=19)
    assert not stream.resident
    assert [max(batch["discount"].max() for batch in stream) for _ in "ab"] == [0.5, 0.5]


@pytest.mark.parametrize("wanted", [[], [7]])
def test_a_filter_may_empty_blocks(data, wanted):
    def only(episodes, spec):
        return episodes.filter(np.isin(episodes["obs"][:, 0], wanted))

    [stream] = data.sample(1, prelearner=OfflinePreLearner(data.spec, [only]))
    assert [batch["obs"].item() for batch in stream] == wanted


def test_an_exception_in_a_users_transform_shows_where_and_why(data):
    def add_bonus(episodes, spec):
        raise KeyError("no bonus table")

    [stream] = data.sample(8, prelearner=OfflinePreLearner(data.spec, [add_bonus]))
    with pytest.raises(
        TrainingError, match=r"(?s)^A data task failed: .*in add_bonus.*KeyError: 'no bonus table'$"
    ):
        list(stream)


def test_transforms_in_the_wrong_order_get_one_plain_message(data):
    [stream] = data.sample(8, prelearner=OfflinePreLearner(data.spec, [NStep(2), ScaleRewards()]))
    with pytest.raises(InputError, match=r"^ScaleRewards must come before NStep[^\n]*$"):
        list(stream)
