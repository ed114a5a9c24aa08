"""Streams through real Ray Data tasks."""

import os

import numpy as np
import pytest

from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import InputError, TrainingError
from offbeat.prelearners import NStep, OfflinePreLearner, ReturnToGo, ScaleRewards
from tests.datasets.episode_logs import flat, make_episodes, prepared, run_tasks_here, small_pieces
from tests.support import random_log, write_log

pytestmark = pytest.mark.usefixtures("ray_running")


class WithProcessId(OfflinePreLearner):
    def transform(self, episodes):
        return super().transform(episodes).with_columns(pid=np.full(len(episodes), os.getpid()))


@pytest.fixture
def data(tmp_path):
    return prepared(tmp_path, flat(make_episodes([5] * 8, next_obs=True)), shard_rows=15)


@pytest.mark.parametrize(("discrete", "obs_size"), [(True, 1), (False, 3)])
def test_ray_gives_the_batches_that_this_process_would(tmp_path, monkeypatch, discrete, obs_size):
    columns = random_log([150, 1, 9], discrete=discrete, obs_size=obs_size)
    with small_pieces(60):
        data = OfflineData(write_log(tmp_path / "log.parquet", **columns))
    prelearner = OfflinePreLearner(data.spec, [ReturnToGo(), NStep(3)])

    on_ray = list(data.sample(16, prelearner=prelearner, window_rows=64)[0])
    run_tasks_here(monkeypatch)
    here = list(data.sample(16, prelearner=prelearner, window_rows=64)[0])
    assert len(on_ray) == 10
    for batch, expected in zip(on_ray, here, strict=True):
        assert batch.keys() == expected.keys()
        for name in batch:
            np.testing.assert_array_equal(batch[name], expected[name], strict=True)


def test_a_users_subclass_runs_in_the_workers(data):
    [batch] = data.sample(40, prelearner=WithProcessId(data.spec, []))[0]
    assert sorted(batch["obs"][:, 0]) == list(range(40))
    assert os.getpid() not in batch["pid"]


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
    with pytest.raises(TrainingError, match=r"(?s)in add_bonus.*KeyError: 'no bonus table'"):
        list(stream)


def test_transforms_in_the_wrong_order_get_one_plain_message(data):
    [stream] = data.sample(8, prelearner=OfflinePreLearner(data.spec, [NStep(2), ScaleRewards()]))
    with pytest.raises(InputError, match=r"^ScaleRewards must come before NStep[^\n]*$"):
        list(stream)
