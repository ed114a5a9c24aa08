"""Each algorithm's first update against the same arithmetic in NumPy."""

import numpy as np
import pytest
import torch

from offbeat import TorchLearner
from offbeat.algos.layers import Features
from offbeat.algos.losses import advantage_weights, expectile_loss
from offbeat.spaces import Field, ObservationSpace
from tests.learning.toys import SPECS, random_batches, small


class Plain:
    """A learner's networks as they are now, evaluated in float64."""

    def __init__(self, learner, space):
        self.weights, self.is_discrete = learner.get_state().tensors, space == "discrete"

    def mlp(self, network, x, copy=...):
        for layer in range(3):
            prefix = f"networks/{network}/body.{layer}"
            x = x @ self.weights[f"{prefix}.weight"][copy].T + self.weights[f"{prefix}.bias"][copy]
            x = np.maximum(x, 0) if layer < 2 else x
        return x

    def value(self, obs):
        return self.mlp("value", obs)[:, 0]

    def q(self, network, obs, action):
        if self.is_discrete:
            return np.array(
                [self.mlp(network, obs, c)[np.arange(len(obs)), action] for c in (0, 1)]
            )
        return np.array([self.mlp(network, np.hstack([obs, action]), c)[:, 0] for c in (0, 1)])

    def log_prob(self, obs, action):
        output = self.mlp("actor", obs)
        if self.is_discrete:
            return np.log(np.exp(output)[np.arange(len(obs)), action] / np.exp(output).sum(1))
        std = np.exp(self.weights["networks/actor/log_std"])
        density = np.exp(-((action - np.tanh(output)) ** 2) / (2 * std**2)) / (
            std * np.sqrt(2 * np.pi)
        )
        return np.log(density.prod(1))


def after_some_training(algorithm, space):
    """So that targets differ from their sources, and the actor's spread from 1."""
    learner = TorchLearner(algorithm, SPECS[space])
    earlier = learner.update_from_iterator(random_batches(space, 3), 30)
    [batch] = random_batches(space, 1, rows=32, seed=1)
    return Plain(learner, space), batch, earlier, learner.update_from_iterator([batch], 1)


@pytest.mark.parametrize("space", SPECS)
def test_bc(space):
    nets, batch, _, report = after_some_training(small("bc"), space)
    expected = -nets.log_prob(batch["obs"], batch["action"]).mean()
    assert report["actor_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("space", SPECS)
def test_iql(space):
    algorithm = small(
        "iql", expectile=0.8, beta=20, weight_cap=2, critic_lr=0.01, value_lr=0.01, tau=0.1
    )
    nets, batch, _, report = after_some_training(algorithm, space)
    obs, action = batch["obs"], batch["action"]
    target = batch["reward"] + batch["discount"] * nets.value(batch["next_obs"])
    advantage = nets.q("target_critics", obs, action).min(0) - nets.value(obs)
    weight = np.minimum(np.exp(20 * advantage), 2)
    assert weight.min() < 1 < weight.max() == 2
    expected = {
        "critic_loss": ((nets.q("critics", obs, action) - target) ** 2).mean(),
        "value_loss": (np.abs(0.8 - (advantage < 0)) * advantage**2).mean(),
        "actor_loss": -(weight * nets.log_prob(obs, action)).mean(),
    }
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("space", SPECS)
def test_marwil(space):
    algorithm = small("marwil", beta=2, weight_cap=5, norm_rate=0.1)
    nets, batch, earlier, report = after_some_training(algorithm, space)
    whole_return = batch["return_to_go"] + batch["tail_discount"] * nets.value(batch["final_obs"])
    advantage = whole_return - nets.value(batch["obs"])
    norm = 0.9 * earlier["squared_advantage"] + 0.1 * (advantage**2).mean()
    weight = np.minimum(np.exp(2 * advantage / np.sqrt(norm)), 5)
    expected = {
        "value_loss": (advantage**2).mean(),
        "squared_advantage": norm,
        "actor_loss": -(weight * nets.log_prob(batch["obs"], batch["action"])).mean(),
    }
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_a_running_mean_starts_from_the_data():
    learner = TorchLearner(small("marwil"), SPECS["discrete"])
    report = learner.update_from_iterator(random_batches("discrete", 5), 5)
    assert report["squared_advantage"] == pytest.approx(report["value_loss"], rel=1e-5)


def test_expectile_loss():
    assert expectile_loss(torch.tensor([2.0, -2.0, 0.0]), 0.75).tolist() == [3, 1, 0]


def test_advantage_weights_do_not_overflow():
    weights = advantage_weights(torch.tensor([0.0, 1.0, 1e30, -1e30]), 100)
    assert weights.tolist() == pytest.approx([1, 2.7182818, 100, 0])


def test_categories_become_one_hot_columns_and_unknown_codes_none():
    space = ObservationSpace((Field("x"), Field("colour", categories=("a", "b", "c")), Field("y")))
    features = Features(space)(torch.tensor([[-1.0, 2, 7], [1, -1, 0]]))
    assert features.tolist() == [[-1, 0, 0, 1, 7], [1, 0, 0, 0, 0]]
