"""Decisions and their later outcomes become a log."""

import json

import pandas as pd
import pytest

from offbeat import InputError
from offbeat.deployment.requests import Responder
from tests.datasets.logs import inspected, run
from tests.policy.policies import policy_of

pytestmark = pytest.mark.filterwarnings("ignore:road was never")


@pytest.fixture
def ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    responder = Responder(policy_of("bc", "words"), True, tmp_path / "decisions.jsonl", seed=0)
    bodies = [
        {"obs": {"speed": at, "road": road, "at": [0, 1]}, "episode_id": at // 2, "step": at % 2}
        for at, road in enumerate(["dry", "wet", "icy", "dry"])
    ]
    answers = responder.answer([responder.parse(json.dumps(body).encode()) for body in bodies])
    return [each["decision_id"] for each in answers]


def joined(lines, *flags):
    with open("outcomes.csv", "w") as file:  # noqa: PTH123
        file.write("\n".join(lines) + "\n")
    run("join", "decisions.jsonl", "outcomes.csv", "--out", "log.parquet", *flags)
    return pd.read_parquet("log.parquet")


def test_the_result_is_a_log_with_the_words_that_were_sent(ids):
    rows = [f"{each};{at},5;{at % 2 == 1}" for at, each in enumerate(ids)]
    log = joined(["Decision ID;reward;terminated", *rows[::-1], "another;1;True"])
    assert log.road.tolist() == ["dry", "wet", "icy", "dry"]
    assert log.model_version.nunique() == 1
    facts = inspected("log.parquet", "--column", "obs=speed,road,at")
    assert (facts["episodes"], facts["transitions"], facts["return_mean"]) == (2, 4, 4.0)
    assert facts["columns"]["log_propensity"] == ["log_propensity"]


@pytest.mark.parametrize(
    ("flags", "rewards"),
    [
        (("--sum", "reward", "--missing", "reward=0"), [4, 0, 2, 0]),
        (("--last", "--missing", "reward=-0.5"), [3, -0.5, 2, -0.5]),
        (("--last", "--missing", "empty"), [3, None, 2, None]),
    ],
)
def test_events_may_be_several_or_none(ids, flags, rewards):
    log = joined(["decision_id,reward", f"{ids[0]},1", f"{ids[2]},2", f"{ids[0]},3"], *flags)
    assert pd.to_numeric(log.reward).astype(float).equals(pd.Series(rewards, dtype=float))


def test_another_key(ids):
    log = joined(
        ["episode_id,step,reward", "1,1,4", "0,0,1", "1,0,3", "0,1,2"], "--on", "episode_id,step"
    )
    assert pd.to_numeric(log.reward).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["decision_id,reward", "{0},1", "{1},1"], "decisions.jsonl, row 2: .* 2 of 4 have none"),
        (["decision_id,reward", "x,1"], "the same day's"),
        (["decision_id,reward", "{0},1", "{0},2"], "outcomes.csv, row 0: a later outcome"),
        (["id,reward", "{0},1"], "outcomes.csv: there is no column decision_id"),
        (["decision_id,reward", "{0},1", ",2"], "outcomes.csv, row 1, column decision_id"),
    ],
)
def test_what_is_unclear_is_refused_and_leaves_nothing(ids, tmp_path, lines, cause):
    with pytest.raises(InputError, match=cause):
        joined([line.format(*ids) for line in lines])
    assert {each.name for each in tmp_path.iterdir()} == {"decisions.jsonl", "outcomes.csv"}
