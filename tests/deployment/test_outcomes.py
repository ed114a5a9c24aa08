"""Decisions and their later outcomes become a log."""

import json

import numpy as np
import pandas as pd
import pytest

from offbeat import InputError, OfflineData, Trainer, load_policy
from offbeat.datasets.storage.store import read_shard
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
        (["decision_id,reward"], "4 of 4 have none. Wait"),
    ],
)
def test_what_is_unclear_is_refused_and_leaves_nothing(ids, tmp_path, lines, cause):
    with pytest.raises(InputError, match=cause):
        joined([line.format(*ids) for line in lines])
    assert {each.name for each in tmp_path.iterdir()} == {"decisions.jsonl", "outcomes.csv"}


@pytest.mark.parametrize(
    ("lines", "rewards"),
    [(["{1},true", ",true"], [0, 1, 0, 0]), ([], [0] * 4)],
    ids=["truths", "none"],
)
def test_conversions_as_a_shop_lists_them(ids, lines, rewards):
    joined(["decision_id,reward", *(each.format(*ids) for each in lines)], "--missing", "reward=0")
    facts = inspected("log.parquet", "--one-step", "--column", "obs=speed")
    assert facts["return_mean"] == sum(rewards) / 4


@pytest.mark.parametrize("chances", [{}, {"chance": 0.5}], ids=["none", "own"])
@pytest.mark.parametrize("actions", [{"offer": ["a", "b"]}, {"a": [0.5, 1.0], "b": [2.0, 0.1]}])
def test_a_served_day_joins_a_history_with_other_names(
    make_job, tmp_path, monkeypatch, actions, chances
):
    monkeypatch.chdir(tmp_path)
    history = {"user": [1, 1], "t": [0, 1], "x": [0.5, 1.5], "gain": 1.0, **actions, **chances}
    (tmp_path / "logs").mkdir()
    pd.DataFrame(history).to_parquet("logs/0.parquet")
    columns = {
        "episode": "user",
        "step": "t",
        "obs": "x",
        "reward": "gain",
        "action": list(actions),
    }
    data = {"source": "logs", "columns": columns | ({"propensity": "chance"} if chances else {})}
    Trainer(job := make_job(data=data, updates=1)).fit()
    responder = Responder(load_policy(job.out), True, tmp_path / "decisions.jsonl")
    bodies = (json.dumps({"obs": {"x": 1}, "episode_id": 7, "step": step}) for step in range(3))
    answers = responder.answer([responder.parse(body.encode()) for body in bodies])
    (tmp_path / "log.parquet").unlink()  # the fixture's
    joined(
        ["decision_id,gain", *(f"{each['decision_id']},2" for each in answers)], "--like", job.out
    )
    (tmp_path / "log.parquet").rename("logs/1.parquet")
    grown = OfflineData("logs", columns=data["columns"])
    shards = map(read_shard, grown.members[0].store.shards)
    logged = np.concatenate([each["log_propensity"].to_numpy() for each in shards])
    expected = [each["log_propensity"] for each in answers] + [
        np.log(chances.get("chance", np.nan))
    ] * 2
    np.testing.assert_allclose(np.sort(logged), np.sort(expected), rtol=1e-6)
    assert (grown.accounting.episodes, grown.return_mean) == (2, 4.0)


def test_half_of_a_character_never_reaches_the_log():
    with pytest.raises(InputError, match="surrogates"):
        Responder(policy_of("bc", "words"), False, None).parse(rb'{"obs": {"road": "\ud83d"}}')
