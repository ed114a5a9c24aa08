"""Chunks, flows and the Decision Transformer act alike in every form."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch

from offbeat import InputError, Policy, TorchLearner, export_policy, load_policy
from offbeat.algos.nets.observation import Observation
from offbeat.core.scalers import Scalers, unit_actions
from offbeat.core.spaces import Field
from offbeat.core.spec import Limit
from offbeat.deployment.predicting import predict
from offbeat.deployment.requests import Responder
from tests.algos.toys import small
from tests.policy.policies import SHIPPING_SPECS
from tests.support import write_log

OBS = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)
REWARDS = [None, 1.0, 0.0, None, -2.0, 0.5, 1.0]


def policy_of(name, space, chunk=3, **changes):
    spec = replace(SHIPPING_SPECS[space], chunk=chunk, **changes)
    learner = TorchLearner(small(name), spec)
    for weights in learner.update.weights.values():
        weights *= 2
    scaler = unit_actions(spec.actions) if space == "continuous" else None
    return Policy(learner.algorithm, spec, learner.policy().networks, Scalers(None, scaler))


def played(policy):
    episode = policy.episode()
    return np.array([episode.act(obs, reward=r) for obs, r in zip(OBS, REWARDS, strict=True)])


def test_a_chunk_is_chosen_at_its_first_step_and_then_played_without_looking():
    policy = policy_of("bc", "continuous")
    chunks = policy.networks["actor"](Observation(torch.tensor(OBS[::3]))).mode().numpy()
    expected = chunks.reshape(-1, 2)[:7] * (4, 0.5) + (1, 1.5)
    np.testing.assert_allclose(played(policy), expected, atol=1e-5)


def test_a_chunk_of_choices_gives_their_labels():
    policy = policy_of("iql", "discrete")
    codes = policy.networks["actor"](Observation(torch.tensor(OBS[::3]))).mode().numpy()
    assert played(policy).tolist() == np.take((-1, 4, 70), codes.ravel()[:7]).tolist()


def test_limits_hold_at_each_step_of_a_chunk():
    named = {"action_fields": (Field("a"), Field("b")), "limits": (Limit(0, change=0.1),)}
    free, held = (played(policy_of("bc", "continuous", **own))[:, 0] for own in ({}, named))
    assert np.abs(np.diff(held)).max() <= 0.1 + 1e-6 < np.abs(np.diff(free)).max()


def test_a_greedy_flow_repeats_itself_in_each_episode_but_not_from_chunk_to_chunk():
    policy = policy_of("flowbc", "continuous")
    runs = [
        [episode.act(OBS[0]) for _ in range(6)] for episode in (policy.episode(), policy.episode())
    ]
    np.testing.assert_array_equal(*runs)
    assert np.abs(np.subtract(runs[0][:3], runs[0][3:])).max() > 0.1


CASES = [
    ("ifql", "continuous", 3),
    ("dt", "discrete", 1),
    *(
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            ("flowbc", "continuous", 1),
            ("flowbc", "continuous", 3),
            ("ifql", "continuous", 1),
            ("fql", "continuous", 1),
            ("fql", "continuous", 2),
            ("td3awr", "continuous", 3),
            ("bc", "discrete", 3),
            ("iql", "multi-discrete", 2),
            ("dt", "continuous", 1),
            ("dt", "multi-discrete", 1),
        ]
    ),
]


@pytest.mark.parametrize(("name", "space", "chunk"), CASES)
def test_the_stored_policy_the_server_and_both_exports_play_the_same_episode(
    tmp_path, name, space, chunk
):
    policy = policy_of(name, space, chunk)
    expected = played(policy)
    policy.save(tmp_path / "policy")
    np.testing.assert_array_equal(played(load_policy(tmp_path)), expected)
    stored = json.loads((tmp_path / "policy" / "policy.json").read_text())
    assert stored["format_version"] == (4 if chunk > 1 else 1)

    responder, state = Responder(policy, False, None), {}
    for obs, reward, action in zip(OBS.tolist(), REWARDS, expected, strict=True):
        state |= {"received_reward": reward} if name == "dt" else {}
        [answer] = responder.answer([responder.parse(json.dumps({"obs": obs, "state": state}))])
        state = json.loads(json.dumps(answer, allow_nan=False)).get("state", {})
        np.testing.assert_allclose(answer["action"], action, atol=1e-5)

    export_policy(policy, "pt2", tmp_path / "policy.pt2")
    metadata = export_policy(policy, "onnx", tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    state = {
        f"state.{key}": np.array([first], metadata["inputs"][f"state.{key}"]["dtype"])
        for key, first in metadata.get("initial_state", {}).items()
    }
    for obs, reward, action in zip(OBS, REWARDS, expected, strict=True):
        state |= {"state.received_reward": np.float32([reward])} if name == "dt" else {}
        [found], *later = session.run(None, {"obs": obs[None], **state})
        state = dict(zip(state, later, strict=True))
        np.testing.assert_allclose(found, action, atol=1e-3)


def test_what_takes_rows_alone_says_that_it_plays_no_whole_chunk(tmp_path, caplog):
    policy = policy_of("bc", "continuous")
    with pytest.warns(UserWarning, match="plays 3 actions at a time"):
        firsts = policy.act(OBS)
    np.testing.assert_allclose(firsts[::3], played(policy)[::3], atol=1e-6)
    predict(policy, [str(write_log(tmp_path / "in.parquet", obs=OBS))], str(tmp_path / "out"))
    assert "plays 3 actions at a time" in caplog.text
    found = pq.read_table(tmp_path / "out")["predicted_action"].to_pylist()
    np.testing.assert_allclose(found, firsts, atol=1e-6)
    with pytest.raises(InputError, match='plays 3 actions at a time, so it needs "state"'):
        Responder(policy, False, None).parse(json.dumps({"obs": OBS[0].tolist()}))
    with pytest.raises(InputError, match="in chunks"):
        policy.log_prob(OBS, firsts)


def test_the_return_to_go_falls_by_each_reward_that_is_told():
    episode = policy_of("dt", "discrete", 1).episode({"return_to_go": 10})
    found = []
    for obs, reward in zip(OBS, (None, 1, 2.5), strict=False):
        episode.act(obs, reward=reward)
        found.append(float(episode.state["return_to_go"]))
    assert found == [10, 9, 6.5]
