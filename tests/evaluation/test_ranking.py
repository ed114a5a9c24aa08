"""The score, on processes whose values are known exactly."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.support.processes import Process, Table
from offbeat import OfflineData
from offbeat.evaluation.evidence import Evidence
from offbeat.evaluation.ranking import score

HORIZON, UPDATES = 5, 300
ALWAYS = np.eye(3)[:, None].repeat(4, 1)  # for each action, the policy that always takes it


def scores(process, logged, policies):
    data = OfflineData(process.log(logged, 300, HORIZON, np.random.default_rng(0)))
    evidence = Evidence.of(data, 0.9, HORIZON)
    return [score(evidence, Table(data.spec, process, each), UPDATES, 0) for each in policies]


@pytest.fixture
def process():
    return replace(Process.random(np.random.default_rng(1), 4, 3), noise=0.1)


def test_scores_are_near_the_true_values_and_in_their_order(process):
    truths = [process.value(each, 0.9, HORIZON) for each in ALWAYS]
    found = scores(process, ALWAYS.mean(0), ALWAYS)
    assert [each.value for each in found] == pytest.approx(truths, abs=0.3)
    assert list(np.argsort([each.low for each in found])) == list(np.argsort(truths))


def test_only_leaving_the_log_costs_a_policy_anything(process):
    logged, other = np.eye(3)[[0, 1, 2, 0]], np.eye(3)[[1, 2, 0, 1]]
    repeating, leaving = scores(process, logged, [logged, other])
    assert repeating.half_width == 0
    assert leaving.half_width > 0.05
