"""Holding episodes out."""

import numpy as np
import pytest

from offbeat import OfflineData
from offbeat.datasets.streaming import split
from offbeat.errors import InputError
from offbeat.prelearners import OfflinePreLearner
from tests.datasets.episode_logs import flat, loaded, make_episodes, prepared, shuffled

ROWS = flat(make_episodes([3] * 300, next_obs=True))


def held_out(data):
    return [int(t["obs"]) for t in loaded(data, held_out=True)]


def test_whole_episodes_are_held_out_and_the_rest_is_trained_on(tmp_path):
    data = prepared(tmp_path, ROWS, shard_rows=200, holdout=0.2)
    held, trained = held_out(data), [int(t["obs"]) for t in loaded(data)]
    assert sorted(held + trained) == list(range(900))
    assert not {row // 3 for row in held} & {row // 3 for row in trained}
    assert len(held) == data.held_out_transitions == 3 * data.members[0].census.held_out_episodes
    assert len(held) / 900 == pytest.approx(0.2, abs=0.06)


def test_only_the_split_seed_changes_the_split(tmp_path):
    held = held_out(prepared(tmp_path, ROWS, holdout=0.2))
    mixed = shuffled(ROWS, np.random.default_rng(0))
    assert held_out(prepared(tmp_path, mixed, files=5, shard_rows=90, holdout=0.2)) == held
    assert held_out(prepared(tmp_path, ROWS, holdout=0.2, data_seed=7)) == held
    other = held_out(prepared(tmp_path, ROWS, holdout=0.2, split_seed=1))
    assert len(set(other) & set(held)) < 0.4 * len(held)


def test_a_growing_log_keeps_each_episode_on_its_side(tmp_path):
    earlier, later = (held_out(prepared(tmp_path, ROWS[:n], holdout=0.2)) for n in (450, 900))
    assert earlier == [row for row in later if row < 450]


@pytest.mark.parametrize(("steps", "expected"), [(500, 100), (101, 20), (51, 10), (10, 2)])
@pytest.mark.parametrize("split_seed", range(3))
def test_a_continuing_log_holds_out_its_share_in_time_blocks(tmp_path, steps, expected, split_seed):
    [rows] = make_episodes([steps + 1])
    data = prepared(tmp_path, rows, shard_rows=120, holdout=0.2, split_seed=split_seed)
    held = held_out(data)
    assert len(held) == pytest.approx(expected, abs=1 if steps in (101, 51) else 0)
    assert sorted(held + [t["obs"] for t in loaded(data)]) == list(range(steps))
    if steps == 500:
        assert len({row // 10 for row in held}) == 10


def test_scalers_and_action_bounds_see_training_rows_only(tmp_path):
    held = set(held_out(prepared(tmp_path, ROWS, holdout=0.3)))
    wild = {"obs": 1e4, "action": -1e4, "reward": 1e4}
    rows = [row | wild if row["obs"] in held else row for row in ROWS]
    data = prepared(tmp_path, rows, shard_rows=200, holdout=0.3)
    obs, action, reward = np.array([[r[n] for n in wild] for r in ROWS if r["obs"] not in held]).T
    scalers = OfflinePreLearner(data.spec).scalers
    assert scalers.obs.shift + scalers.obs.scale == pytest.approx((obs.mean(), obs.std()))
    assert data.spec.actions.low + data.spec.actions.high == (action.min(), action.max())
    assert data.spec.statistics.reward.mean == pytest.approx((reward.mean(),))


def test_a_split_is_counted_once(tmp_path, monkeypatch):
    first = prepared(tmp_path, ROWS, holdout=0.2)
    monkeypatch.delattr(split, "read_shard")
    assert OfflineData(first.manifests[0].sources, holdout=0.2).spec == first.spec


def test_a_split_that_leaves_one_side_empty_says_so(tmp_path):
    with pytest.raises(InputError, match="leaves none to train on"):
        prepared(tmp_path, ROWS[:6], holdout=0.9999)
    data = prepared(tmp_path, ROWS[:6], holdout=0.0001)
    assert "sets none aside" in data.warnings[-1]
    with pytest.raises(InputError, match="0 held-out transitions"):
        data.sample(4, held_out=True)


@pytest.mark.parametrize("setting", [{"holdout": 1}, {"split_seed": -2}, {"data_seed": -1}])
def test_bad_settings_are_refused(tmp_path, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        prepared(tmp_path, ROWS, **setting)
