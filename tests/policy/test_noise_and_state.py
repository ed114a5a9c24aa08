"""A flow-like policy and a recurrent one act alike in every form, or are clearly refused."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from offbeat import InputError, Policy, TrainingError, export_policy, select
from offbeat.algos.base import Algorithm, Noise
from offbeat.algos.nets.distributions import Categorical, Gaussian
from offbeat.core.environments import EnvFacts
from offbeat.core.scalers import Scalers
from offbeat.core.spaces import Continuous, Discrete, Field, ObservationSpace
from offbeat.core.spec import DataSpec
from offbeat.deployment.predicting import predict
from offbeat.deployment.requests import Responder
from offbeat.evaluation.recording import record
from offbeat.evaluation.rollouts import policy_controller
from tests.policy.policies import assert_same_actions
from tests.support import offbeat, write_log

OBS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
AMONG, WITHIN = Discrete((0, 1)), Continuous((2,), (-9.0, -9.0), (9.0, 9.0))


@dataclass(frozen=True, kw_only=True)
class Toy(Algorithm):
    discrete: bool = False

    def columns(self):
        return ()

    def phases(self, spec):
        return ()

    def around(self, values):
        return Categorical(values) if self.discrete else Gaussian(values, torch.zeros_like(values))


@dataclass(frozen=True, kw_only=True)
class Flow(Toy):
    name = "flow"

    def networks(self, spec):
        return {"actor": nn.Linear(6, 2)}

    def acting_noise(self, spec):
        return {"start": Noise((2,)), "pace": Noise((), "uniform")}

    def act(self, nets, obs, noise):
        point = noise["start"]
        for _ in range(3):
            velocity = nets["actor"](torch.cat([obs.numbers, point], -1))
            point = point + noise["pace"].unsqueeze(-1) * velocity
        return self.around(point)


@dataclass(frozen=True, kw_only=True)
class Recurrent(Toy):
    name = "recurrent"

    def networks(self, spec):
        return {"actor": nn.Linear(6, 2)}

    def initial_state(self, spec):
        return {"memory": torch.ones(2), "goal": torch.zeros(2), "steps": torch.tensor(0)}

    def act(self, nets, obs, state):
        memory = state["memory"] + nets["actor"](torch.cat([obs.numbers, state["memory"]], -1))
        later = {**state, "memory": 3 * memory.sin(), "steps": state["steps"] + 1}
        return self.around(later["memory"] + state["goal"]), later


def policy_of(kind, actions=WITHIN):
    spec = DataSpec(ObservationSpace((Field("obs", (4,)),)), actions)
    algorithm = kind(discrete=isinstance(actions, Discrete))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Policy(algorithm, spec, algorithm.networks(spec), Scalers(None, None))


def by_hand(policy, observations, goal=(0.0, 0.0)):
    """The recurrent policy's outputs over one episode."""
    memory, outputs = torch.ones(2), []
    for obs in torch.tensor(observations):
        memory = 3 * (memory + policy.networks["actor"](torch.cat([obs, memory]))).sin()
        outputs.append(memory + torch.tensor(goal))
    return torch.stack(outputs)


def test_greedy_noise_is_at_its_centre_and_sampled_noise_follows_the_seed():
    policy = policy_of(Flow)
    assert_same_actions(policy.act(OBS), policy.act(OBS, noise={"start": [0, 0], "pace": 0.5}))
    assert_same_actions(policy.act(OBS, noise={"start": OBS[:, :2], "pace": 0}), OBS[:, :2])
    many = np.zeros((4000, 4))
    first, again = (policy.act(many, None, False, 1, noise={"pace": 0}) for _ in range(2))
    assert first.tolist() == again.tolist()
    assert first.var(axis=0) == pytest.approx([2, 2], abs=0.2)  # the start's and the Gaussian's
    for method in (policy.log_prob, policy.log_propensity):
        with pytest.raises(InputError, match="acts on noise"):
            method(OBS, policy.act(OBS))


def test_an_episode_carries_the_state_and_act_holds_none():
    policy, goal = policy_of(Recurrent), (0.5, 0.2)
    episode = policy.episode(state={"goal": goal})
    assert_same_actions([episode.act(obs) for obs in OBS], by_hand(policy, OBS, goal))
    assert episode.state["steps"] == 5
    firsts = [by_hand(policy, obs[None], goal)[0] for obs in OBS]
    assert_same_actions(policy.act(OBS, state={"goal": goal}), firsts)
    action = policy.act(OBS[0], state=episode.state)
    assert policy.log_prob(OBS[0], action, state=episode.state) == pytest.approx(-np.log(2 * np.pi))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"state": {"gaol": [0, 0]}}, "any of memory, goal, steps"),
        ({"state": [0, 0]}, "takes a mapping"),
        ({"state": {"goal": [0, 0, 0]}}, r"goal should have shape \(5, 2\), not \(3,\)"),
        ({"state": {"goal": [0, np.nan]}}, "no finite float32"),
        ({"state": {"goal": "far"}}, "cannot be read as numbers"),
        ({"state": {"steps": 1.5}}, "no finite int64"),
        ({"noise": {"start": [0, 0]}}, "takes none"),
    ],
)
def test_entries_are_checked_by_name_shape_and_value(given, cause):
    with pytest.raises(InputError, match=cause):
        policy_of(Recurrent).act(OBS, **given)


def runner(file):
    if file.suffix == ".pt2":
        module = torch.export.load(file).module()
        return lambda inputs: module(*map(torch.tensor, inputs.values()))
    import onnxruntime

    return lambda inputs: onnxruntime.InferenceSession(file).run(None, inputs)


@pytest.mark.parametrize("kind", [pytest.param("onnx", marks=pytest.mark.slow), "pt2"])
def test_an_export_gives_the_next_state(tmp_path, kind):
    policy, file = policy_of(Recurrent), tmp_path / f"policy.{kind}"
    metadata = export_policy(policy, kind, file)
    assert metadata["format_version"] == 2
    state = {
        f"state.{name}": np.array([values], metadata["inputs"][f"state.{name}"]["dtype"])
        for name, values in metadata["initial_state"].items()
    }
    state["state.goal"] += 1
    run = runner(file)
    for obs, expected in zip(OBS, by_hand(policy, OBS, (1.0, 1.0)), strict=True):
        action, *later = (np.asarray(each) for each in run({"obs": obs[None], **state}))
        names = (name.removeprefix("next_") for name in metadata["outputs"][1:])
        state = dict(zip(names, later, strict=True))
        assert_same_actions(action[0], expected)
    assert state["state.steps"].tolist() == [5]


@pytest.mark.parametrize(("kind", "actions"), [("onnx", WITHIN), ("pt2", AMONG)])
def test_an_export_takes_the_noise(tmp_path, kind, actions):
    policy, file = policy_of(Flow, actions), tmp_path / f"policy.{kind}"
    assert export_policy(policy, kind, file)["noise"]["pace"] == {"kind": "uniform", "centre": 0.5}
    noise = {"start": OBS[:, 2:].copy(), "pace": np.linspace(0, 1, 5, dtype=np.float32)}
    found = runner(file)({"obs": OBS} | {f"noise.{name}": each for name, each in noise.items()})
    assert_same_actions(found[0] if kind == "onnx" else found, policy.act(OBS, noise=noise))


def test_an_export_whose_next_state_differs_is_not_kept(tmp_path, monkeypatch):
    step = Policy.step

    def drifting(*arguments, **named):
        action, later = step(*arguments, **named)
        return action, later | {"goal": later["goal"] + 1e-3}

    monkeypatch.setattr(Policy, "step", drifting)
    with pytest.raises(TrainingError, match="does not act as the policy does"):
        export_policy(policy_of(Recurrent), "pt2", tmp_path / "policy.pt2")


def test_recorded_episodes_each_have_their_own_state(tmp_path):
    policy, env = policy_of(Recurrent, AMONG), EnvFacts.read("CartPole-v1")
    record(env, policy_controller(policy, env, sample=True, seed=0), tmp_path / "log", episodes=4)
    for _, rows in pq.read_table(tmp_path / "log").to_pandas().groupby("episode_id"):
        logits = by_hand(policy, np.stack(rows["obs"])[:6])  # after that, rounding grows
        expected = Categorical(logits).log_prob(torch.tensor(rows["action"].tolist()[:6]))
        np.testing.assert_allclose(rows["log_propensity"][:6], expected, atol=1e-3)


@pytest.mark.slow
def test_recording_with_noise_leaves_propensities_out_and_says_why(tmp_path):
    policy_of(Flow, AMONG).save(tmp_path / "policy")
    flags = "--env", "CartPole-v1", "--episodes", 2, "--policy", "policy", "--sample"
    assert "acts on noise" in offbeat("record", *flags, "--out", "log", cwd=tmp_path).stderr
    assert "log_propensity" not in pq.read_table(tmp_path / "log").column_names


def test_a_request_brings_the_state_and_its_answer_gives_the_next(tmp_path):
    policy = policy_of(Recurrent)
    responder = Responder(policy, False, tmp_path / "log.jsonl")
    single, batch = {"state": {"goal": [1, 1]}}, {"state": {}}
    for obs, plain in zip(OBS.tolist(), by_hand(policy, OBS), strict=True):
        bodies = {"obs": obs, "state": single["state"]}, {"obs": [obs] * 2, "state": batch["state"]}
        single, batch = responder.answer([responder.parse(json.dumps(each)) for each in bodies])
        assert_same_actions([single["action"], *batch["action"]], [plain + 1, plain, plain])
    with pytest.raises(InputError, match='it needs "state"'):
        responder.parse(json.dumps({"obs": obs}))


def test_what_takes_rows_alone_refuses_a_state(tmp_path):
    import mlflow

    from offbeat.tracking.sinks.mlflow_model import log_policy

    policy = policy_of(Recurrent)
    with pytest.raises(InputError, match="carries a state"):
        predict(policy, [str(write_log(tmp_path / "in.parquet", obs=OBS))], str(tmp_path / "out"))
    policy.save(tmp_path / "policy")
    client = mlflow.MlflowClient()
    run = client.create_run(client.create_experiment("models", str(tmp_path / "artifacts")))
    model = mlflow.pyfunc.load_model(log_policy(client, run, tmp_path / "policy", 0))
    with pytest.raises(ValueError, match="carries a state"):
        model.predict(OBS)


@pytest.mark.slow
def test_policies_with_noise_or_a_state_are_judged_on_a_log(tmp_path):
    random, policy = np.random.default_rng(0), policy_of(Flow, AMONG)
    obs, action = random.normal(size=(3000, 4)), random.integers(2, size=3000)
    reward = (action == policy.act(obs)).astype(float)
    columns = {"obs": obs, "action": action, "reward": reward, "propensity": np.full(3000, 0.5)}
    log = write_log(tmp_path / "log.parquet", **columns)
    policy.save(tmp_path / "flow")
    policy_of(Recurrent, AMONG).save(tmp_path / "recurrent")
    agrees = np.mean(policy_of(Recurrent, AMONG).act(obs) == policy.act(obs))
    carrying = select(tmp_path / "recurrent", log, one_step=True, fqe_updates=100)
    assert carrying["value"]["value"] == pytest.approx(agrees, abs=0.05)
    outcome = select(tmp_path / "flow", log, one_step=True, fqe_updates=100)
    assert (outcome["verdict"], outcome["estimates"]["wis"]["value"]) == (
        "better",
        pytest.approx(1),
    )
    sampled = select(tmp_path / "flow", log, one_step=True, sample=True, fqe_updates=100)
    assert (list(sampled["estimates"]), sampled["decided_by"]) == (["fqe"], "fqe")
