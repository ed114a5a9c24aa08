"""Against another policy, by subgroup, of other outcomes, under guards and hidden causes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from offbeat import InputError, Job, Trainer, select
from offbeat.evaluation.judging.guards import Guard
from tests.evaluation.logs import BY_SIGN, check, customers, decisions, failed, holds, judged


def test_against_is_paired_so_rows_where_both_agree_add_no_noise():
    log, _ = decisions(4000)
    outcome = judged(BY_SIGN, log, against=lambda obs: 1 * (obs["obs_x"] > 0.25))
    differing = np.mean((log["obs_x"] > 0) & (log["obs_x"] <= 0.25))
    assert (outcome["verdict"], holds(outcome["gain"], differing)) == ("better", True)
    own, other = outcome["value"], outcome["against"]["value"]
    assert own["low"] < other["high"]
    assert outcome["gain"]["value"] == pytest.approx(own["value"] - other["value"])
    turned = judged("rule:obs_x > 0.25", log, against=BY_SIGN)
    assert (turned["verdict"], turned["gain"]["high"]) == (
        "worse",
        pytest.approx(-outcome["gain"]["low"]),
    )


def test_a_policy_against_itself_has_no_gain_even_where_it_is_unsupported():
    log, _ = decisions(chance=lambda x, _: 0.5 * (x < 1))
    outcome = judged("always:1", log, against="rule:1")
    assert (outcome["verdict"], *outcome["gain"].values()) == ("cannot_tell", 0, 0, 0)


def test_subgroups_have_their_own_verdicts_and_allow_for_their_number():
    log, hidden = decisions(4000, reward=lambda x, _, a: a * np.where(x > 1, -1, 1))
    log |= {
        "age": np.where(log["obs_x"] > 1, "old", "young"),
        "score": np.where(hidden > 2, np.nan, hidden),
    }
    alone = judged("always:1", log, by="AGE")
    assert [(g["label"], g["verdict"]) for g in alone["subgroups"]] == [
        ("old", "worse"),
        ("young", "better"),
    ]
    assert (alone["verdict"], alone["reasons"][-1]) == ("better", "But it is worse for age old.")
    among = judged("always:1", log, by=["age", "score"])["subgroups"]
    assert (len(among), among[-1]["label"]) == (7, "(empty)")
    assert sum(each["episodes"] for each in among[2:]) == 4000
    few, many = (
        each[1]["gain"]["high"] - each[1]["gain"]["value"] for each in (alone["subgroups"], among)
    )
    assert many / few == pytest.approx(2.690 / 2.241, rel=0.01)


def test_a_column_that_follows_from_the_action_gives_no_subgroup_verdicts():
    log, hidden = decisions(reward=lambda x, hidden, a: hidden + a)
    outcome = judged("always:1", log | {"opened": hidden + 2 * log["action"] > 1}, by="opened")
    assert {(each["verdict"], each["gain"]["value"]) for each in outcome["subgroups"]} == {
        ("cannot_tell", None)
    }


def test_biases_that_cancel_in_the_whole_log_do_not_in_its_subgroups():
    side = np.where(np.arange(6000) % 2, 1, -1)
    log, hidden = decisions(
        6000,
        chance=lambda x, hidden: np.where(hidden > 0, 0.8, 0.2),
        reward=lambda x, hidden, a: side * np.sign(hidden),
        logs_chance=False,
    )
    confounded = judged("always:1", log | {"obs_side": side, "severity": hidden}, by="obs_side")
    late = np.where(np.arange(6000) > 4800, -1, 1)
    log, _ = decisions(6000, reward=lambda x, _, a: a * side * late)
    drifting = judged("always:1", log | {"side": side, "time": np.arange(6000)}, by="side")
    for outcome in (confounded, drifting):
        assert [each["verdict"] for each in outcome["subgroups"]] == ["cannot_tell"] * 2


@pytest.mark.slow
def test_a_subgroups_own_level_is_no_gain():
    log = customers(2500, 8, leave=(0, 0), pay=lambda action, last, hidden: 0 * action)
    vip = log["episode_id"].to_numpy() % 4 == 0
    log = log.set_column(4, "reward", pa.array(log["reward"].to_numpy() + 2 * vip))
    outcome = judged("always:1", log.append_column("vip", pa.array(vip)), by="vip")
    assert all(holds(each["gain"], 0) for each in outcome["subgroups"])


def test_no_event_in_a_few_rows_does_not_prove_a_guard():
    log = decisions(200)[0] | {"death": np.zeros(200)}
    outcome = judged("always:1", log, guard=["death<=0.005", "death<=0.05"])
    assert [each["status"] for each in outcome["guards"]] == ["cannot_tell", "holds"]
    assert outcome["outcomes"][0]["value"]["high"] == pytest.approx(3 / 100, rel=0.02)


def with_nausea(rows=3000):
    log, hidden = decisions(rows, reward=lambda x, _, a: a)
    return log | {"nausea": hidden > np.where(log["action"], 0.524, 1.282)}  # 30% and 10%


def test_other_outcomes_have_a_direction_and_guards_need_the_whole_interval():
    rules = ["nausea<=+0.2", "nausea <= +0.1", "nausea<=+10%", "nausea<=0.4", "nausea>=50%"]
    outcome = judged("always:1", with_nausea(), outcome="nausea", guard=rules)
    [nausea] = outcome["outcomes"]
    assert (nausea["direction"], holds(nausea["change"], 0.1)) == ("higher", True)
    statuses = [each["status"] for each in outcome["guards"]]
    assert statuses == ["holds", "cannot_tell", "broken", "holds", "broken"]
    assert (outcome["verdict"], outcome["accepted"], outcome["measured"]) == (
        "better",
        False,
        "reward",
    )
    assert holds(outcome["gain"], 0.5)


@pytest.mark.parametrize("rule", ["cost", "cost=1", "cost<=0,05", "<=1", "cost<=+"])
def test_a_guard_that_cannot_be_read_says_how_to_write_one(rule):
    with pytest.raises(InputError, match="write a column, <= or >="):
        Guard.parse(rule)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"by": "nausia"}, "Did you mean 'nausea'"),
        ({"outcome": "ward"}, "holds no numbers"),
        ({"outcome": "gappy"}, "is empty or no number in some rows"),
        ({"hidden_odds": 0.5}, "hidden_odds"),
        ({"assume": "support"}, "no check that can be set aside"),
        ({"report": "missing/page.html"}, "in a folder that exists"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(asked, message):
    log = with_nausea(200) | {"ward": ["a", "b"] * 100, "gappy": [1.0, None] * 100}
    with pytest.raises(InputError, match=message):
        judged("always:1", log, **asked)


def test_the_verdict_stands_up_to_its_tipping_point_and_a_fourfold_cause_undoes_a_false_one():
    log, _ = decisions(
        4000,
        chance=lambda x, hidden: np.where(hidden > 0, 0.8, 0.2),
        reward=lambda x, hidden, a: 2.0 * (hidden > 0) - 0.3 * a,
        logs_chance=False,
    )
    plain = judged("always:1", log)
    tipping = plain["hidden_odds"]["tipping_point"]
    assert (plain["verdict"], f"{tipping:.2f}-fold" in plain["assumptions"][0]) == ("better", True)
    below, above, true = (
        judged("always:1", log, hidden_odds=n) for n in (0.99 * tipping, 1.01 * tipping, 4)
    )
    assert (below["verdict"], above["verdict"]) == ("better", "cannot_tell")
    assert holds(true["gain"], -0.15)


def test_cannot_tell_says_about_how_many_more_would_settle_it():
    outcome = judged("always:1", decisions(1000, seed=2, reward=lambda x, _, a: 0.06 * a)[0])
    gain = outcome["gain"]
    needed = 1000 * (2.8 * (gain["high"] - gain["value"]) / 1.96 / gain["value"]) ** 2 - 1000
    assert outcome["episodes_needed"] == pytest.approx(needed, rel=0.1)
    assert f"About {outcome['episodes_needed']:,} more" in outcome["would_settle"][0]


def trained(folder, log, **settings):
    pq.write_table(pa.table(log), file := folder / "log.parquet")
    algo = {"name": "bcq", "hidden": [64, 64], "lr": 0.01}
    data = {"source": file, "one_step": True, "columns": settings.pop("columns", {})}
    quick = {"updates": 400, "holdout": 0.4, "mlflow": {"enabled": False}} | settings
    Trainer(Job(data=data, algo=algo, out=folder / "run", **quick)).fit()
    return folder / "run", file


def test_another_reward_is_labelled_and_leaves_the_runs_verdict_alone(tmp_path):
    run, log = trained(tmp_path, with_nausea())
    assert select(run, log)["verdict"] == "better"
    stored = [(run / name).read_bytes() for name in ("evaluation.json", "report.html")]
    more = select(run, log, columns={"reward": "nausea"})
    assert (more["verdict"], more["direction"], more["measured"]) == (
        "cannot_tell",
        "higher",
        "nausea",
    )
    assert select(run, log, columns={"reward": "-nausea"})["verdict"] == "worse"
    assert [(run / name).read_bytes() for name in ("evaluation.json", "report.html")] == stored
    renamed = {name.replace("reward", "cured"): each for name, each in with_nausea().items()}
    assert select(run, renamed, columns={"reward": "cured"})["is_main"]


@pytest.mark.slow
@pytest.mark.parametrize("columns", [{}, {"group": "user_id"}])
def test_a_policy_that_knows_its_users_by_heart_is_not_better(tmp_path, columns):
    random, user = np.random.default_rng(0), np.arange(4000) % 80
    traits, likes = random.normal(size=(2, 80)), random.choice([-1, 1], 80)
    log, _ = decisions(4000, reward=lambda x, _, a: a * likes[user])
    log |= {"obs_x": traits[0, user], "obs_other": traits[1, user], "user_id": user}
    outcome = select(*trained(tmp_path, log, columns=columns))
    assert (outcome["verdict"], failed(outcome)) == (
        "cannot_tell",
        [] if columns else ["independence"],
    )
    assert ("--column group=user_id" in check(outcome, "independence")["advice"]) == (not columns)


@pytest.mark.slow
def test_luck_on_the_training_rows_is_no_gain(tmp_path):
    log, _ = decisions(400, reward=lambda x, _, a: 0 * x)
    log["obs_more"] = list(np.random.default_rng(1).normal(size=(400, 20)))
    run, file = trained(tmp_path, log, holdout=0)
    assert "by heart" in select(run, file)["reasons"][0]
    outcome = select(run, file, assume="propensities")
    assert outcome["verdict"] == "cannot_tell"
