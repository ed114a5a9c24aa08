"""A policy that cannot tell the chance of its actions is sampled without it, or refused."""

from dataclasses import dataclass

import numpy as np
import pytest
import ray
import torch
from torch import nn

from offbeat import InputError, export_policy
from offbeat.core.environments import EnvFacts
from offbeat.deployment.serving import serving
from offbeat.evaluation.candidates import Trained
from offbeat.evaluation.rollouts import policy_controller, roll_out
from offbeat.prelearners.episodes import Episodes
from tests.policy import policies
from tests.policy.test_noise_and_state import AMONG, OBS, Flow, Toy, policy_of


@dataclass(frozen=True)
class Draws:
    logits: torch.Tensor

    def mode(self):
        return self.logits.argmax(-1)

    def sample(self, generator):
        return torch.multinomial(self.logits.softmax(-1), 1, generator=generator).squeeze(-1)


class Declines(Draws):
    def log_prob(self, action):
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Lacking(Toy):
    name = "lacking"
    gives = Draws

    def networks(self, spec):
        return {"actor": nn.Linear(4, 2)}

    def act(self, nets, obs):
        return self.gives(nets["actor"](obs.numbers))


@dataclass(frozen=True, kw_only=True)
class Declining(Lacking):
    gives = Declines


@pytest.fixture(params=[Flow, Lacking, Declining])
def policy(request):
    return policy_of(request.param, AMONG)


@pytest.mark.parametrize("name", ["td3bc", "rebrac", "cql", "iql"])
def test_the_built_in_actors_have_a_density(name):
    assert policies.policy_of(name, "continuous").has_density


def test_it_is_a_candidate_that_samples(policy):
    candidate, obs = Trained(policy, policy.spec, True, "own"), np.zeros((200, 4), np.float32)
    episodes = Episodes.of([200], obs=obs, next_obs=obs, action=np.zeros(200, int))
    assert (candidate.is_random, candidate.has_density) == (True, False)
    assert set(candidate.choose(episodes, "", np.random.default_rng(0))) == {0, 1}
    with pytest.raises(InputError, match="no log-probability"):
        policy.log_prob(OBS, policy.act(OBS))


def test_it_is_rolled_out_without_propensities(policy):
    env = EnvFacts.read("CartPole-v1")
    [rollout] = roll_out(env, policy_controller(policy, env, sample=True, seed=0), 1, 0)
    assert rollout.actions
    assert not rollout.log_probs


def test_serving_samples_is_refused_before_ray_starts(policy):
    was_running = ray.is_initialized()
    with pytest.raises(InputError, match="without --sample"), serving(policy, port=0, sample=True):
        pass
    assert ray.is_initialized() == was_running


@pytest.mark.slow
def test_its_greedy_form_is_exported(tmp_path):
    export_policy(policy_of(Lacking, AMONG), "pt2", tmp_path / "policy.pt2")
    found = torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(OBS))
    assert found.tolist() == policy_of(Lacking, AMONG).act(OBS).tolist()
