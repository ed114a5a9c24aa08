"""The verdict's statistics, against literal values and independent calculations."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.stats import t

from offbeat.core.spaces import Discrete
from offbeat.evaluation.design.clustered import mean_and_variance, shared_within
from offbeat.evaluation.design.returns import ReturnDefinition, settle_horizon, share_lasting
from offbeat.evaluation.importance import ImportanceSums, interval_of_mean
from offbeat.evaluation.judging.hidden_odds import HiddenCause, tipping_point
from offbeat.evaluation.trees.boosting import Boosted, Table

SEEDS = st.integers(0, 10**6)


@given(
    seed=SEEDS,
    odds=st.floats(1.01, 20),
    chance=st.floats(0.05, 0.95),
    side=st.sampled_from([-1, 1]),
)
def test_the_bound_on_a_hidden_cause_is_the_optimum_of_its_linear_programme(
    seed, odds, chance, side
):
    """Each inverse propensity may lie between Tan's limits, so long as they still add up."""
    rewards, ones = np.random.default_rng(seed).exponential(size=30), np.ones(30)
    rows = {"error": rewards, "q": ones, "ratio": ones, "follows_log": ones < 0}
    spec = SimpleNamespace(actions=Discrete((0, 1)))
    arm = SimpleNamespace(
        rows=rows | {"log_propensity": np.log(chance) * ones},
        totals=lambda values: values,
        evidence=SimpleNamespace(data=SimpleNamespace(spec=spec)),
    )
    margin = HiddenCause(SimpleNamespace(arm=arm, visits=ones)).margins(odds, side).mean()
    limits = [chance * (1 + (1 / chance - 1) * each) for each in (1 / odds, odds)]
    best = linprog(-side * rewards / 30, A_eq=[ones], b_eq=[30], bounds=limits)
    assert side * rewards.mean() + margin == pytest.approx(-best.fun, abs=1e-6)


def test_the_tipping_point_is_where_the_room_runs_out():
    assert tipping_point(lambda odds: 1 - np.log(odds)) == pytest.approx(np.e, rel=1e-3)
    assert tipping_point(lambda odds: 1 / odds) is None


@given(seed=SEEDS)
def test_copies_of_a_row_within_a_unit_add_no_certainty(seed):
    values, units = np.random.default_rng(seed).uniform(size=12), np.arange(12)
    copied = np.repeat(values, 5), np.repeat(units, 5)
    assert mean_and_variance(*copied) == pytest.approx((values.mean(), values.var(ddof=1) / 12))
    once, often = interval_of_mean(values, units), interval_of_mean(*copied)
    assert (often.low, often.high) == pytest.approx((once.low, once.high))


def test_a_mean_that_rests_on_one_row_has_few_degrees_of_freedom():
    values = np.append(np.zeros(999), 1000.0)
    assert interval_of_mean(values, np.arange(1000)).half_width == pytest.approx(
        t.ppf(0.975, 2), rel=0.01
    )


def test_what_a_units_rows_share_is_found_and_chance_is_not():
    random, unit = np.random.default_rng(0), np.arange(20_000) % 2000
    noise = random.normal(size=20_000)
    assert shared_within(noise + 0.5 * random.normal(size=2000)[unit], unit) == pytest.approx(
        0.25, rel=0.1
    )
    assert shared_within(noise, unit) == 0


def test_the_share_that_lasts_is_kaplan_and_meiers():
    terminated, cut = Counter({1: 2, 3: 2}), Counter({2: 3, 5: 3})
    assert [share_lasting(n, terminated, cut) for n in (1, 2, 3)] == pytest.approx([0.8, 0.8, 0.48])


def test_cut_offs_at_every_length_leave_the_horizon_at_the_time_limit():
    assert settle_horizon(None, 20, Counter(), Counter([*range(1, 20), *[20] * 11])) == 20
    assert settle_horizon(None, 20, Counter(), Counter(range(1, 9))) == 7


def test_episodes_that_go_on_stand_in_for_one_that_is_cut_off():
    """Of three with a first reward of 1, one is cut off, and the others then get 2 and 4."""
    sums = ImportanceSums(3, ReturnDefinition(1, 2), np.log([1, 1.5]))
    group, step, reward = np.array([[0, 1, 1, 2, 2], [0, 0, 1, 0, 1], [1, 1, 2, 1, 4]])
    sums.add(group, step, np.zeros(5), reward, np.ones(5), np.ones(5), group == 0)
    assert [each[0] for each in sums.estimates(np.ones(3)).values()] == pytest.approx([4] * 6)


def test_a_row_is_scored_by_trees_that_never_saw_it():
    random = np.random.default_rng(0)
    table, fold = Table.of("x", random.normal(size=(3000, 3))), np.arange(3000) % 5
    signal = np.sign(table.values[:, 0]) + table.values[:, 1]
    noise = random.normal(size=3000)
    scores = Boosted(table, signal + noise, fold)(table, fold)
    assert np.square(scores - signal).mean() < 0.08
    assert abs(np.corrcoef(scores - signal, noise)[0, 1]) < 0.06
