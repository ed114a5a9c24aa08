"""Each algorithm's first update against the same arithmetic in NumPy."""

import numpy as np
import pytest
import torch

from offbeat import TorchLearner
from offbeat.algos.losses import advantage_weights, expectile_loss
from offbeat.algos.nets.encoders import Features
from offbeat.algos.nets.observation import Observation
from offbeat.core.spaces import Field, ObservationSpace
from tests.algos.toys import SPECS, random_batches, small

CHOICES = ("discrete", "masked")


def softmax(scores, mask=True):
    exponentials = np.exp(scores) * mask
    return exponentials / exponentials.sum(-1, keepdims=True)


def own(values, action):
    return values[..., np.arange(len(action)), action]


def normal_density(x, mean, std):
    return np.exp(-((x - mean) ** 2) / (2 * std**2)) / (std * np.sqrt(2 * np.pi))


class Plain:
    """A learner's networks as they are now, evaluated in float64."""

    def __init__(self, learner, space):
        self.weights, self.space = learner.get_state().tensors, space
        self.has_norm = learner.algorithm.name == "rebrac"

    def mlp(self, network, x, copy=...):
        for layer in range(3):
            prefix = f"networks/{network}/body.{layer}"
            x = x @ self.weights[f"{prefix}.weight"][copy] + self.weights[f"{prefix}.bias"][copy]
            x = np.maximum(x, 0) if layer < 2 else x
            if layer < 2 and self.has_norm and "critics" in network:
                x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x

    def value(self, obs):
        return self.mlp("value", obs)[:, 0]

    def every_q(self, network, x):
        copies = range(len(self.weights[f"networks/{network}/body.0.bias"]))
        return np.array([self.mlp(network, x, copy) for copy in copies])

    def q(self, network, obs, action):
        if self.space in CHOICES:
            return own(self.every_q(network, obs), action)
        if self.space == "multi-discrete":
            action = np.hstack([np.eye(2)[action[:, 0]], np.eye(3)[action[:, 1]]])
        return self.every_q(network, np.hstack([obs, action]))[..., 0]

    def std(self):
        return np.exp(self.weights["networks/actor/log_std"])

    def log_prob(self, batch):
        output, action = self.mlp("actor", batch["obs"]), batch["action"]
        if self.space in CHOICES:
            return np.log(own(softmax(output, batch.get("mask", True)), action))
        if self.space == "multi-discrete":
            first, second = softmax(output[:, :2]), softmax(output[:, 2:])
            return np.log(own(first, action[:, 0]) * own(second, action[:, 1]))
        return np.log(normal_density(action, np.tanh(output), self.std()).prod(1))

    def squashed(self, obs, noise=None, action=None):
        """SAC's action for this noise, or the one given, and its log-density."""
        mean, log_std = np.split(self.mlp("actor", obs), 2, axis=1)
        std = np.exp(log_std.clip(-5, 2))
        if action is None:
            action = np.tanh(mean + std * noise)
        density = normal_density(np.arctanh(action), mean, std) / (1 - action**2)
        return action, np.log(density.prod(1))


def after_some_training(algorithm, space, noise=None):
    """So that targets differ from their sources, and the actor's spread from 1."""
    learner = TorchLearner(algorithm, SPECS[space])
    earlier = learner.update_from_iterator(random_batches(space, 3), 30)
    [batch] = random_batches(space, 1, rows=32, seed=1)
    if noise is not None:
        drawn = learner.update.noise(range(len(learner.update.runners)), 32, learner.updates)
        noise |= {name: values.double().numpy() for name, values in drawn.items()}
    before, report = Plain(learner, space), learner.update_from_iterator([batch], 1)
    # Every phase after the critic's sees the critics as that left them.
    before.weights |= {
        name.replace("/critics/", "/stepped_critics/"): values
        for name, values in learner.get_state().tensors.items()
        if name.startswith("networks/critics/")
    }
    return before, batch, earlier, report


def td(nets, batch, next_value):
    q = nets.q("critics", batch["obs"], batch["action"])
    return ((q - batch["reward"] - batch["discount"] * next_value) ** 2).mean()


def assert_reports(report, **expected):
    assert {name for name in report if name.endswith("_loss")} <= expected.keys()
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=2e-4)


@pytest.mark.parametrize("space", [*CHOICES, "multi-discrete", "continuous"])
def test_bc(space):
    nets, batch, _, report = after_some_training(small("bc"), space)
    expected = -nets.log_prob(batch).mean()
    assert report["actor_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("space", [*CHOICES, "multi-discrete", "continuous"])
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
        "actor_loss": -(weight * nets.log_prob(batch)).mean(),
    }
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("space", [*CHOICES, "multi-discrete", "continuous"])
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
        "actor_loss": -(weight * nets.log_prob(batch)).mean(),
    }
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def td3_next_action(nets, batch, noise):
    jitter = np.clip(0.4 * noise["critic/target"], -0.5, 0.5)
    return np.clip(np.tanh(nets.mlp("target_actor", batch["next_obs"])) + jitter, -1, 1)


def test_td3bc():
    algorithm, noise = small("td3bc", target_noise=0.4, actor_lr=0.01, critic_lr=0.01), {}
    nets, batch, _, report = after_some_training(algorithm, "continuous", noise)
    next_q = nets.q("target_critics", batch["next_obs"], td3_next_action(nets, batch, noise))
    action = np.tanh(nets.mlp("actor", batch["obs"]))
    q = nets.q("stepped_critics", batch["obs"], action)[0]
    assert_reports(
        report,
        critic_loss=td(nets, batch, next_q.min(0)),
        actor_loss=-2.5 * q.mean() / np.abs(q).mean() + ((action - batch["action"]) ** 2).mean(),
    )


def test_rebrac():
    algorithm, noise = small("rebrac", target_noise=0.4, actor_penalty=0.3, critic_penalty=2), {}
    nets, batch, _, report = after_some_training(algorithm, "continuous", noise)
    next_action = td3_next_action(nets, batch, noise)
    penalty = ((next_action - batch["next_action"]) ** 2).sum(1) * batch["has_next_action"]
    next_q = nets.q("target_critics", batch["next_obs"], next_action).min(0)
    action = np.tanh(nets.mlp("actor", batch["obs"]))
    q = nets.q("stepped_critics", batch["obs"], action).min(0)
    distance = ((action - batch["action"]) ** 2).sum(1).mean()
    assert_reports(
        report,
        critic_loss=td(nets, batch, next_q - 2 * penalty),
        actor_loss=0.3 * distance - q.mean() / np.abs(q).mean(),
    )


@pytest.mark.parametrize("space", [*CHOICES, "continuous"])
def test_awac(space):
    algorithm, noise = small("awac", temperature=0.1, weight_cap=3, critic_lr=0.01), {}
    nets, batch, _, report = after_some_training(algorithm, space, noise)

    def value(critics, at, phase):
        obs = batch[f"{at}obs"]
        output = nets.mlp("actor", obs)
        if space in CHOICES:
            chances = softmax(output, batch.get(f"{at}mask", True))
            return (chances * nets.every_q(critics, obs).min(0)).sum(1)
        action = np.tanh(output) + nets.std() * noise[f"{phase}/action"]
        return nets.q(critics, obs, action.clip(-1, 1)).min(0)

    q = nets.q("stepped_critics", batch["obs"], batch["action"]).min(0)
    weight = np.minimum(np.exp(10 * (q - value("stepped_critics", "", "actor"))), 3)
    assert weight.min() < 1 < weight.max() == 3
    assert_reports(
        report,
        critic_loss=td(nets, batch, value("target_critics", "next_", "critic")),
        actor_loss=-(weight * nets.log_prob(batch)).mean(),
    )


def double_q(nets, batch, allowed):
    best = np.where(allowed, nets.every_q("critics", batch["next_obs"])[0], -np.inf).argmax(1)
    return nets.q("target_critics", batch["next_obs"], best)[0]


@pytest.mark.parametrize("space", CHOICES)
def test_bcq(space):
    nets, batch, _, report = after_some_training(small("bcq", threshold=0.7, lr=0.01), space)
    chances = softmax(nets.mlp("actor", batch["next_obs"]), batch.get("next_mask", True))
    supported = chances >= 0.7 * chances.max(1, keepdims=True)
    assert 32 < supported.sum() < (chances > 0).sum()
    size = ((nets.mlp("actor", batch["obs"]) * batch.get("mask", 1)) ** 2).mean()
    assert_reports(
        report,
        critic_loss=td(nets, batch, double_q(nets, batch, supported)),
        actor_loss=0.01 * size - nets.log_prob(batch).mean(),
    )


@pytest.mark.parametrize("space", CHOICES)
def test_discrete_cql(space):
    nets, batch, _, report = after_some_training(small("cql", penalty=2, critic_lr=0.01), space)
    values = nets.every_q("critics", batch["obs"])[0]
    gap = np.log((np.exp(values) * batch.get("mask", 1)).sum(1)) - own(values, batch["action"])
    next_value = double_q(nets, batch, batch.get("next_mask", True))
    assert_reports(report, critic_loss=td(nets, batch, next_value) + 2 * gap.mean())


@pytest.mark.parametrize(("warm_up", "target_gap"), [(31, None), (30, 1.5)])
def test_continuous_cql(warm_up, target_gap):
    settings = {"warm_up": warm_up, "target_gap": target_gap, "actor_lr": 3e-3, "critic_lr": 0.01}
    algorithm, noise = small("cql", penalty=2, samples=3, **settings), {}
    nets, batch, _, report = after_some_training(algorithm, "continuous", noise)
    obs, next_obs, total = batch["obs"], batch["next_obs"], 0
    for sample in range(3):
        for action, log_density in (
            nets.squashed(obs, noise["critic/now"][:, sample]),
            nets.squashed(next_obs, noise["critic/next"][:, sample]),
            (2 * noise["critic/uniform"][:, sample] - 1, np.log(1 / 4)),
        ):
            total += np.exp(nets.q("critics", obs, action) - log_density)
    gap = (np.log(total) - nets.q("critics", obs, batch["action"])).mean()
    next_q = nets.q("target_critics", next_obs, nets.squashed(next_obs, noise["critic/backup"])[0])
    multiplier = np.exp(nets.weights.get("networks/multiplier/value", 0))
    log_temperature = nets.weights["networks/temperature/value"]
    action, log_prob = nets.squashed(obs, noise["actor/action"])
    gain = nets.q("stepped_critics", obs, action).min(0)
    if warm_up > 30:
        gain = nets.squashed(obs, action=batch["action"].clip(-0.9999, 0.9999))[1]
    assert_reports(
        report,
        critic_loss=td(nets, batch, next_q.min(0)) + multiplier * 2 * gap,
        actor_loss=(np.exp(log_temperature) * log_prob - gain).mean(),
        temperature_loss=-log_temperature * (log_prob.mean() - 2),
        **({"multiplier_loss": -multiplier * 2 * (gap - 1.5)} if target_gap else {}),
    )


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
    features = Features(space)(Observation(torch.tensor([[-1.0, 2, 7], [1, -1, 0]])))
    assert features.tolist() == [[-1, 0, 0, 1, 7], [1, 0, 0, 0, 0]]
