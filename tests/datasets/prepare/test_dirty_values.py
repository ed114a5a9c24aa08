"""Missing values, spikes and sentinels."""

import numpy as np
import pytest

from offbeat import OfflineData
from tests.datasets.logs import prepared, refusal, transitions, write_csv, write_jsonl

HEADER = "obs_lab,obs_ward,action,reward"


def observations(store):
    return sorted(each[0] for each in transitions(store))


@pytest.mark.parametrize("gap", ["", "NaN", "NA", "n/a", "null", "#N/A"])
def test_a_gap_gets_the_median_and_a_mark_and_an_empty_category_is_one(tmp_path, gap):
    rows = ["1,a,0,1", *[f"{gap},,1,1"] * 4, "2,b,0,1", "90,b,0,1"]
    path = write_csv(tmp_path / "log.csv", rows, HEADER)
    store = prepared(path, one_step=True, on_missing="fill")
    assert store.manifest.observations.fields[1].categories == ("", "a", "b")
    assert observations(store) == [[1, 1, 0], *[[2, 0, 1]] * 4, [2, 2, 0], [90, 2, 0]]
    constant = prepared(path, one_step=True, on_missing={"obs_lab": -1})
    assert observations(constant)[0] == [-1, 0, 1]


def test_the_refusal_of_a_gap_names_the_option_and_a_wrong_cell_is_never_filled(tmp_path):
    path = write_csv(tmp_path / "log.csv", ["1,a,0,1", ",a,1,1", "2,a,1,1"], HEADER)
    assert "--on-missing fill" in refusal(path, one_step=True)
    write_csv(path, ["1,a,0,1", "12 kg,a,1,1", "2,a,1,1"], HEADER)
    assert "'12 kg' is not a number" in refusal(path, one_step=True, on_missing="fill")


def test_gaps_inside_lists_and_maps_are_filled_and_a_short_list_is_not(tmp_path):
    rows = [{"obs": {"v": [1, None], "k": 5}}, {"obs": {"v": [3, 4]}}, {"obs": {"v": None, "k": 5}}]
    path = write_jsonl(tmp_path / "log.jsonl", [row | {"action": 0} for row in rows])
    store = prepared(path, one_step=True, on_missing="fill")
    assert observations(store) == [[1, 4, 5, 0, 1, 0], [1, 4, 5, 1, 1, 0], [3, 4, 5, 0, 0, 1]]
    write_jsonl(path, [row | {"action": 0} for row in [*rows, {"obs": {"v": [1]}}]])
    assert "holds 1 numbers, not 2" in refusal(path, one_step=True, on_missing="fill")


def test_the_row_with_a_stray_key_is_blamed(tmp_path):
    rows = [
        {"obs": {"temp": at} | ({"debug": 1} if at == 17 else {}), "action": 0} for at in range(25)
    ]
    message = refusal(write_jsonl(tmp_path / "log.jsonl", rows))
    assert "row 17, column obs: the key debug" in message


@pytest.mark.parametrize(("value", "rows"), [(1e6, [246]), (-9999, [246]), (-999, range(246, 546))])
@pytest.mark.parametrize("holdout", [0, 0.2])
def test_spikes_and_sentinels_leave_the_scaling_near_that_of_the_rest(value, rows, holdout):
    temp = np.random.default_rng(0).uniform(18, 22, 1000)
    log = {"obs_temp": temp, "action": (temp > 20) * 1}
    temp[list(rows)] = value
    data = OfflineData(log, one_step=True, holdout=holdout)
    assert "row 246" in data.warnings[0]
    assert data.spec.statistics.obs.std[0] < (1.25 if len(rows) == 1 else 3.5)
    [(_, low, high)] = data.spec.statistics.fences
    assert (low, high) == pytest.approx((14, 26), abs=0.1)
    assert OfflineData(log, one_step=True, rules=1).spec.statistics.obs.std[0] > 300


def test_a_sentinel_among_actions_does_not_become_their_bound():
    action = np.random.default_rng(0).uniform(20, 90, 500)
    action[7] = -9999
    data = OfflineData({"obs": np.arange(500), "action": action}, one_step=True)
    assert data.spec.actions.low[0] == pytest.approx(20, abs=1)
    assert "row 7, column action" in data.warnings[0]


@pytest.mark.parametrize("seed", range(5))
def test_heavy_tails_rare_flags_and_large_counts_are_no_spikes(seed):
    random, count = np.random.default_rng(seed), 3000
    columns = [
        random.lognormal(10, 1.5, count),
        1000 * (random.random(count) < 0.002),
        random.integers(0, 1000, count),
        random.exponential(200, count) * (random.random(count) < 0.02),
    ]
    log = {"obs": np.stack(columns, axis=1), "action": random.integers(2, size=count)}
    assert OfflineData(log, one_step=True).spec.statistics.fences == ()


def test_a_reward_is_not_derived_from_a_filled_value(tmp_path):
    rows = ["1,1,0", "2,,1", "3,1,0", ",1,1", "5,1,0", "6,1,1"]
    path = write_csv(tmp_path / "log.csv", rows, "obs_temp,obs_level,action")
    store = prepared(path, derive={"reward": "-obs_temp"}, on_missing="fill")
    assert [(each[0][0], each[2]) for each in transitions(store)] == [(1, -1), (2, -2), (5, -5)]
    assert store.manifest.accounting.dropped == {"left out by --where": 1}
    assert "is never filled" in store.manifest.notes[0]


def test_a_sentinel_among_rewards_is_named_and_kept():
    reward = np.random.default_rng(0).uniform(20, 90, 500)
    reward[7] = -9999
    data = OfflineData({"action": np.arange(500) % 2, "reward": reward}, one_step=True)
    assert "row 7, column reward: -9999" in data.warnings[0]
    assert data.spec.statistics.reward.low == (-9999,)


def test_a_wholly_missing_next_observation_is_filled_too(tmp_path):
    rows = ["1,0,", ",1,3", "3,0,4"]
    store = prepared(
        write_csv(tmp_path / "a.csv", rows, "obs,action,next_obs"), on_missing={"obs": 0}
    )
    assert [(each[0], each[3]) for each in transitions(store)] == [
        ([0, 1], [3, 0]),
        ([1, 0], [0, 1]),
        ([3, 0], [4, 0]),
    ]


def test_a_category_that_is_empty_in_all_the_first_rows(tmp_path):
    write_csv(tmp_path / "log/1.csv", ["1,,0,1"] * 300, HEADER)
    write_csv(tmp_path / "log/2.csv", ["2,east,1,1"], HEADER)
    store = prepared(tmp_path / "log", one_step=True)
    assert store.manifest.observations.fields[1].categories == ("", "east")


@pytest.mark.parametrize("odd", [[-9999] * 700, [-9999] * 100 + [1e6], [1e6] * 20])
def test_many_sentinels_and_spikes_beside_them(odd):
    temp = np.append(np.random.default_rng(0).uniform(18, 22, 1000 - len(odd)), odd)
    log = {"obs": temp, "action": np.arange(1000) % 2}
    [(_, low, high)] = OfflineData(log, one_step=True).spec.statistics.fences
    assert (low, high) == pytest.approx((14, 26), abs=0.1)
    assert OfflineData(log, one_step=True, spikes="keep").spec.statistics.fences == ()


def test_a_price_of_999_and_rare_large_doses_are_real():
    random = np.random.default_rng(0)
    price, dose = random.choice([99.0, 149, 199, 249, 999], 1000), random.uniform(0, 1, 1000)
    dose[:8] = 100
    data = OfflineData({"obs": price, "action": np.stack([price, dose], 1)}, one_step=True)
    assert (data.spec.statistics.fences, data.spec.actions.high) == ((), (999, 100))
