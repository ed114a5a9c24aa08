"""The estimators' arithmetic, against plain loops over episodes."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offbeat import InputError
from offbeat.evaluation.evidence import ReturnDefinition, settle_horizon
from offbeat.evaluation.importance import ImportanceSums, interval, leaving_out


def by_loops(episodes, gamma, horizon):
    """An episode is rows of (ratio, reward, q, v)."""
    padded = np.array([[*rows, *[(1, 0, 0, 0)] * (horizon - len(rows))] for rows in episodes])
    ratio, reward, q, v = padded.transpose(2, 0, 1)
    weight, discount = ratio.cumprod(1), gamma ** np.arange(horizon)
    before = np.column_stack([np.ones(len(weight)), weight[:, :-1]])
    share, share_before, returns = weight / weight.sum(0), before / before.sum(0), reward @ discount
    return {
        "is": np.mean(weight[:, -1] * returns),
        "wis": share[:, -1] @ returns,
        "pdis": np.mean((weight * reward) @ discount),
        "wpdis": np.sum((share * reward) @ discount),
        "dr": np.mean((weight * (reward - q) + before * v) @ discount),
        "wdr": np.sum((share * (reward - q) + share_before * v) @ discount),
    }, weight[:, -1]


def summed(episodes, gamma, horizon):
    sums = ImportanceSums(200, ReturnDefinition(gamma, horizon))
    for part in np.array_split(np.arange(len(episodes)), 2):
        group = np.concatenate([np.full(len(episodes[n]), n) for n in part])
        step = np.concatenate([np.arange(len(episodes[n])) for n in part])
        ratio, *rest = np.concatenate([episodes[n] for n in part]).T
        with np.errstate(divide="ignore"):
            sums.add(group, step, np.log(ratio), *rest)
    return sums


@given(seed=st.integers(0, 10**6), gamma=st.sampled_from([1.0, 0.9]), horizon=st.integers(1, 6))
def test_every_estimator_and_its_jackknife_match_plain_loops(seed, gamma, horizon):
    random, episodes = np.random.default_rng(seed), []
    for number in range(7):
        rows = random.normal(size=(random.integers(1, horizon + 1), 4))
        rows[:, 0] = random.choice([0.5, 2, 0] if number > 1 else [0.5, 2], len(rows))
        episodes.append(rows)
    sums, (expected, weights) = summed(episodes, gamma, horizon), by_loops(episodes, gamma, horizon)
    found = sums.estimates(np.ones(7))
    assert {name: values[0] for name, values in found.items()} == pytest.approx(expected)
    without_third = by_loops(episodes[:2] + episodes[3:], gamma, horizon)[0]
    assert {name: values[3] for name, values in found.items()} == pytest.approx(without_third)
    assert sums.effective_size == pytest.approx(weights.sum() ** 2 / np.square(weights).sum())


@pytest.mark.parametrize("ratio", [1e-3, 1e3])
def test_weights_beyond_a_floats_range_still_give_the_weighted_forms(ratio):
    episodes = [np.tile([ratio, reward, 0, 0], (400, 1)) for reward in (1.0, 3.0)]
    found = summed(episodes, 1.0, 400).estimates(np.ones(2))
    assert [found[name][0] for name in ("wis", "wpdis", "wdr")] == pytest.approx([800] * 3)


def test_the_interval_of_a_mean_is_students():
    found = interval(leaving_out(np.divide, np.array([1.0, 2, 3, 6]), np.ones(4)), 4)
    assert (found.value, found.half_width) == pytest.approx((3, 3.182446 * (14 / 3 / 4) ** 0.5))


def test_the_horizon_is_what_nearly_all_episodes_show():
    assert settle_horizon(None, None, Counter({30: 5}), Counter({200: 14, 37: 1})) == 200
    assert settle_horizon(None, 500, Counter({300: 1}), Counter({50: 20})) == 50
    assert settle_horizon(1000, None, Counter({30: 5}), Counter()) == 1000
    with pytest.raises(InputError, match=r"20 of the 20 episodes were cut off sooner.* 50 or less"):
        settle_horizon(51, None, Counter(), Counter({50: 20}))
