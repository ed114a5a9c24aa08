"""Verdicts on policies that play chunks or carry another state, in a world whose values are known.

A fair coin is shown at each of four steps, and naming it pays 1. The logging policy mostly does.
"""

import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

from offbeat import InputError, OfflineData, Policy, explain, select
from offbeat.algos.base import Algorithm
from offbeat.algos.nets.distributions import Categorical, Gaussian, MultiCategorical
from offbeat.core.scalers import Scalers
from offbeat.datasets.streaming.blocks import blocks_of
from offbeat.evaluation.candidates import candidate_of
from tests.support import write_log

EPISODES, STEPS = 4000, 4


@dataclass(frozen=True, kw_only=True)
class Repeating(Algorithm):
    """It names the coin that it sees for a whole chunk of two."""

    name = "repeating"
    handles = ("discrete", "multi-discrete", "continuous")
    is_continuous: bool = False

    def columns(self):
        return ()

    def phases(self, spec):
        return ()

    def networks(self, spec):
        return {"actor": nn.Identity()}

    def act(self, nets, obs):
        if self.is_continuous:
            return Gaussian(obs.numbers.repeat(1, 2) - 0.5, torch.zeros(2))
        return MultiCategorical((naming(obs.numbers),) * 2)


@dataclass(frozen=True, kw_only=True)
class Lagging(Repeating):
    """It names the coin before, and at first heads."""

    def initial_state(self, spec):
        return {"coin": torch.ones(1)}

    def act(self, nets, obs, state):
        if self.is_continuous:
            return Gaussian(state["coin"] - 0.5, torch.zeros(1)), {"coin": obs.numbers}
        return naming(state["coin"]), {"coin": obs.numbers}


def naming(coin):
    return Categorical(torch.cat([1 - coin, coin], -1))


def world(tmp_path, is_continuous, right=0.7):
    random, rows = np.random.default_rng(0), EPISODES * STEPS
    coin, is_right = random.integers(2, size=rows), random.random(rows) < right
    action = np.where(is_right, coin, 1 - coin)
    more = {"propensity": np.where(is_right, right, 1 - right)}
    if is_continuous:
        action, more = action - 0.5 + random.normal(0, 0.1, rows), {}
    ends = np.arange(rows) % STEPS == STEPS - 1
    columns = {"obs": 1.0 * coin, "action": action, "reward": 1.0 * is_right, "terminated": ends}
    return write_log(tmp_path / "log.parquet", **columns, **more)


def saved(kind, log, is_continuous):
    spec = replace(OfflineData(log).spec, chunk=2 if kind is Repeating else 1)
    policy = Policy(kind(is_continuous=is_continuous), spec, {"actor": nn.Identity()}, Scalers())
    policy.save(log.with_name("policy"))
    return policy


def test_the_plan_at_a_logged_step_is_the_one_made_at_its_chunks_first(tmp_path):
    log = world(tmp_path, False)
    data = OfflineData(log)
    episodes = blocks_of(data.members, data.spec, False)[0].load()
    candidate = candidate_of(saved(Repeating, log, False), data.spec, False, "it")
    found, coin = candidate.decisions(episodes, np.random.default_rng(0)), episodes["obs"][:, 0]
    planned, is_first = coin[np.arange(len(coin)) // 2 * 2], episodes.step % 2 == 0
    assert found["own_action"].tolist() == planned.tolist()
    goes_on = ~episodes["terminated"]
    assert found["next_action"][goes_on].tolist() == np.roll(planned, -1)[goes_on].tolist()
    expected = np.column_stack([is_first * (1 - planned), is_first * planned, is_first - 1])
    np.testing.assert_array_equal(found["plan"], expected)


@pytest.mark.parametrize("is_continuous", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_blind_play_is_not_credited_with_the_logs_reactions(tmp_path, is_continuous):
    """Step by step it would get 4, and by the logged chunks like its own 3.7. It gets 3."""
    log = world(tmp_path, is_continuous, right=0.85)
    saved(Repeating, log, is_continuous)
    outcome = select(tmp_path / "policy", log)
    assert outcome["estimates"]["fqe"]["value"] == pytest.approx(3, abs=0.12)
    assert outcome["verdict"] == "worse"


@pytest.mark.slow
@pytest.mark.parametrize("is_continuous", [False, True])
def test_another_state_is_judged_by_weights_alone(tmp_path, is_continuous):
    log = world(tmp_path, is_continuous)
    saved(Lagging, log, is_continuous)
    outcome = select(tmp_path / "policy", log)
    assert "carries a state" in outcome["withheld"]["fqe"]
    assert outcome["verdict"] == ("cannot_tell" if is_continuous else "worse")
    assert is_continuous or outcome["value"]["low"] < 2 < outcome["value"]["high"]


def test_an_explanation_is_of_a_chunks_first_action_and_refuses_another_state(tmp_path):
    log = world(tmp_path, False)
    saved(Repeating, log, False)
    assert any("first action" in note for note in explain(tmp_path / "policy", log)["notes"])
    shutil.rmtree(tmp_path / "policy")
    saved(Lagging, log, False)
    with pytest.raises(InputError, match="carries a state"):
        explain(tmp_path / "policy", log)
