"""Constants, rules and functions in an environment and over a table."""

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest

from offbeat import InputError
from offbeat.deployment.predicting import predict
from offbeat.evaluation.rollouts import evaluate_in_env
from tests.support import assert_refused, offbeat, write_log

TABLE = """id,x,sex,frail,at,lab,seen
123456789,0.1,F,true,"[1, 2]","{""na"": 140}",2024-01-01
123456790,0.3,M,false,"[3, 4]","{""na"": 120}",2024-06-01
123456791,NA,,,"[5, 6]","{""na"": 120}",2025-01-01
"""


class Signal(gym.Env):
    observation_space = gym.spaces.Dict(
        {"x": gym.spaces.Box(0, 1, ()), "n": gym.spaces.Discrete(3)}
    )
    action_space = gym.spaces.MultiDiscrete([2, 3])

    def reset(self, seed=None, options=None):
        return {"x": np.float32(0.1), "n": 2}, {}

    def step(self, action):
        return self.reset()[0], float(10 * action[0] + action[1]), True, False, {}


gym.register("WrittenSignal-v0", Signal)


@pytest.mark.parametrize(
    "policy",
    [
        "always:1,2",
        "rule:[CAST(x = 0.1 AS INTEGER), n]",
        "rule:(obs.x = 0.1, obs.n)",
        lambda batch: np.stack([batch["x"] == 0.1, batch["n"]], axis=1),
    ],
)
def test_a_dicts_keys_are_the_columns(policy):
    assert evaluate_in_env(policy, "WrittenSignal-v0", episodes=2)["returns"] == [12, 12]


def test_a_rule_balances_the_pole_and_uniform_does_not():
    rule, uniform = (
        evaluate_in_env(policy, "CartPole-v1", episodes=2, horizon=100)["return_mean"]
        for policy in ("rule:obs[3] + obs[4] / 2 > 0", "uniform")
    )
    assert rule == 100 > 2 * uniform


def test_an_environment_refuses_other_labels_and_warns_of_clipping(caplog):
    with pytest.raises(InputError, match="it gives 2, but --env CartPole-v1 takes 0, 1"):
        evaluate_in_env("rule:2", "CartPole-v1")
    five, two = (evaluate_in_env(f"always:{n}", "Pendulum-v1", horizon=5) for n in (5, 2))
    assert five == two
    assert caplog.text.count("clipped") == 1


@pytest.fixture
def predicted(tmp_path):
    def run(policy, text=TABLE, **options):
        (tmp_path / "in.csv").write_text(text)
        predict(policy, [str(tmp_path / "in.csv")], str(tmp_path / "out.parquet"), **options)
        return pq.read_table(tmp_path / "out.parquet")["predicted_action"].to_pylist()

    return run


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("always:high", ["high"] * 3),
        ("always:0.5,-1", [[0.5, -1]] * 3),
        ("rule:id % 2", [1, 0, 1]),
        ("rule:CASE WHEN x > 0.1 THEN 'a' WHEN x IS NULL THEN 'b' ELSE sex END", ["F", "a", "b"]),
        ("rule:frail IS TRUE OR seen > '2024-12'", [True, False, True]),
        ('rule:["at"[2], lab.na]', [[2, 140], [4, 120], [6, 120]]),
        (
            lambda batch: batch["at"][:, 0] * (batch["sex"] == "M") + batch["lab.na"],
            [140, 123, 120],
        ),
    ],
)
def test_predict_takes_the_columns_straight_from_the_table(predicted, policy, expected):
    assert predicted(policy) == expected


def test_predict_derives_filters_and_narrows(predicted):
    options = {"derive": {"y": "x * 10"}, "where": "x IS NOT NULL", "columns": {"obs": "y,id"}}
    assert predicted(lambda batch: batch["y"] + len(batch), **options) == [3, 5]


def test_predict_reads_float32_as_it_prints(tmp_path):
    table = write_log(tmp_path / "in.parquet", x=np.float32([0.1, 0.2]))
    predict("rule:x > 0.1", [str(table)], str(tmp_path / "out"))
    assert pq.read_table(tmp_path / "out")["predicted_action"].to_pylist() == [False, True]


@pytest.mark.parametrize(
    ("policy", "words"),
    [("uniform", "knows of neither"), ("rule:y", "no column"), ("rule:x", "row 30, column x")],
)
def test_predict_refuses_and_leaves_nothing(predicted, tmp_path, policy, words):
    with pytest.raises(InputError, match=words):
        predicted(policy, "x,z\n" + "1,2\n" * 30 + "oops,2\n")
    assert [each.name for each in tmp_path.iterdir()] == ["in.csv"]


@pytest.mark.slow
def test_the_commands_take_a_written_policy_or_ask_for_weights(tmp_path):
    (tmp_path / "pole.py").write_text("def lean(batch):\n    return batch['obs'][:, 2] > 0\n")
    rule = "rule:obs[3] > 0 -- " + "long " * 1000
    for command in (
        ("record", "--policy", "python:pole:lean", "--env", "CartPole-v1", "--episodes", 2),
        ("predict", rule, "record"),
    ):
        assert offbeat(*command, "--out", command[0], cwd=tmp_path).returncode == 0
    rows = pq.read_table(tmp_path / "predict")
    assert rows["action"].to_pylist() == rows["predicted_action"].to_pylist()
    flags = "--env", "CartPole-v1", "--horizon", 5
    assert "Mean return 5.0" in offbeat("evaluate", rule, *flags, cwd=tmp_path).stdout
    for command in (
        ("export", rule, "--out", "a.onnx"),
        ("serve", "always:1"),
        ("train", "record", "--algo", "bc", "--init-from", "always:1", "--out", "run"),
    ):
        assert_refused(offbeat(*command, cwd=tmp_path), "a policy with weights")
