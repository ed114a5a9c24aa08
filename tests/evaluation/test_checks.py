"""Each check on a one-step log that has its fault, and on a lookalike that does not."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.stats import norm

from offbeat import select
from offbeat.evaluation.arms import Arm
from tests.evaluation.logs import BY_SIGN, DAY, NEW_YEAR, check, decisions, failed, holds, judged


def keen_get_it(x, hidden):
    return np.where(hidden > 0, 0.8, 0.2)


def keen_buy(x, hidden, action):
    return 2.0 * (hidden > 0) - 0.4 * action


@pytest.mark.parametrize("logs_chance", [True, False])
def test_a_log_that_shows_nothing_amiss_keeps_its_better(logs_chance):
    log, hidden = decisions(chance=lambda x, _: 1 / (1 + np.exp(x / 2)), logs_chance=logs_chance)
    clutter = {"row_id": np.arange(2000), "timestamp": NEW_YEAR + np.arange(2000), "noise": hidden}
    outcome = judged(BY_SIGN, log | clutter)
    assert (outcome["verdict"], outcome["accepted"], outcome["decided_by"]) == (
        "better",
        True,
        "wdr",
    )
    assert {each["status"] for each in outcome["checks"]} == {"passed"}
    assert holds(outcome["value"], 0.5)
    json.dumps(outcome, allow_nan=False)


@pytest.mark.parametrize("logs_chance", [True, False])
def test_steps_that_leave_a_logging_rule_are_bounded(logs_chance):
    """Rewards rise with x, so a model credits action 1 with that."""
    log, _ = decisions(
        chance=lambda x, _: x > 0,
        reward=lambda x, _, a: a + 0 * x,
        noise=0,
        logs_chance=logs_chance,
    )
    outcome = judged("rule:obs_x > -0.1", log)
    leaving = np.mean((log["obs_x"] > -0.1) & (log["obs_x"] <= 0))
    assert (outcome["verdict"], failed(outcome)) == ("cannot_tell", ["support"])
    assert outcome["gain"]["low"] <= 0 and outcome["gain"]["high"] == pytest.approx(
        leaving, abs=0.01
    )
    assert "fixed rule" in outcome["reasons"][0] and "random share" in outcome["would_settle"][0]


def test_a_gain_that_outweighs_the_worst_case_of_unsupported_steps_is_better():
    log, _ = decisions(chance=lambda x, _: 0.5 * (x < 1), reward=lambda x, _, a: a, noise=0)
    outcome = judged("always:1", log)
    untried = np.mean(log["obs_x"] >= 1)
    assert (outcome["verdict"], check(outcome, "support")["status"]) == ("better", "warning")
    assert outcome["value"]["value"] == pytest.approx(1 - untried, abs=0.01)
    assert holds(outcome["value"], 1)


def test_an_action_that_was_not_on_offer_is_unsupported():
    random = np.random.default_rng(0)
    log, _ = decisions(reward=lambda x, _, a: 0 * x)
    offered = log["obs_other"] > 0
    log["action"] = random.integers(2 + offered)
    log["propensity"] = 1 / (2 + offered)
    log["reward"] += 2 * offered
    mask = [[True, True, bool(each)] for each in offered]
    del log["obs_other"]
    assert failed(judged("always:2", log | {"action_mask": mask})) == ["support"]
    undeclared = judged("always:2", log)
    assert (failed(undeclared), undeclared["estimates"]) == (["propensities"], {})
    assert undeclared["gain"]["value"] is None and "mask" in undeclared["would_settle"][0]


def test_rows_that_were_lost_by_action_leave_no_fallback():
    log, _ = decisions(4000, reward=lambda x, _, a: -0.1 * a)
    kept = (log["action"] == 0) | (log["reward"] > -0.5)
    outcome = judged("always:1", pa.table(log).filter(kept))
    assert (outcome["verdict"], failed(outcome)) == ("cannot_tell", ["propensities"])


def test_the_chance_of_treatment_is_recognised_in_the_propensity_column():
    log, _ = decisions(chance=lambda x, _: 0.3 + 0.4 * (x > 0))
    scores = judged(BY_SIGN, log | {"propensity": 0.3 + 0.4 * (log["obs_x"] > 0)})
    assert scores["gain"] == pytest.approx(judged(BY_SIGN, log)["gain"])
    assert "the chance of the action 1" in check(scores, "propensities")["message"]


def test_sound_logged_propensities_overrule_the_model():
    log, _ = decisions(8000, chance=keen_get_it, reward=keen_buy)
    outcome = judged("always:1", log)
    assert outcome["estimates"]["fqe"]["gain"]["value"] > 0.2
    assert (outcome["verdict"], holds(outcome["gain"], -0.2)) == ("worse", True)


@pytest.mark.parametrize("claims_a_coin", [False, True])
def test_a_left_out_column_that_predicts_both_is_named(claims_a_coin):
    log, hidden = decisions(4000, chance=keen_get_it, reward=keen_buy, logs_chance=False)
    log |= {"lottery": log["obs_x"][::-1], "mood": np.where(hidden > 0, "keen", "cool")}
    log |= {"propensity": np.full(4000, 0.5)} if claims_a_coin else {}
    outcome = judged("always:1", log)
    assert (outcome["verdict"], failed(outcome)) == ("cannot_tell", ["left_out"])
    assert "The column mood" in outcome["reasons"][0] and holds(outcome["gain"], -0.2)
    assumed = judged("always:1", log, assume="left-out")
    assert (assumed["verdict"], "--assume" in assumed["assumptions"][-1]) == ("better", True)


def test_a_result_of_a_random_action_is_no_confounder():
    log, hidden = decisions()
    log["minutes"] = log["action"] + hidden
    log["reward"] = log["minutes"] + log["obs_other"][::-1]
    assert judged("always:1", log)["verdict"] == "better"
    del log["propensity"]
    assert failed(judged("always:1", log)) == ["left_out"]
    assert judged("always:1", log, outcome="minutes")["verdict"] == "better"


def test_a_units_own_habit_can_confound():
    """Doctors who see healthier patients also treat more of them."""
    random, doctor = np.random.default_rng(0), np.arange(4000) % 200
    skill = random.normal(size=200)[doctor]
    log, _ = decisions(
        4000,
        chance=keen_get_it(0, skill),
        reward=lambda x, _, a: keen_buy(x, skill, a),
        logs_chance=False,
    )
    outcome = judged("always:1", log | {"doctor_id": doctor})
    assert (failed(outcome), "doctor_id" in outcome["reasons"][0]) == (["left_out"], True)


def sticky_users(users=60):
    random, user = np.random.default_rng(3), np.arange(3000) % users
    log, _ = decisions(3000, chance=(np.arange(users) % 2)[user], reward=lambda x, _, a: 0 * x)
    log["reward"] += 2 * random.normal(size=users)[user]
    return log | {"propensity": np.full(3000, 0.5)}, user


def test_a_repeating_id_is_the_unit_whether_or_not_it_is_declared():
    log, user = sticky_users()
    means = np.bincount(user, log["reward"]) / 50
    expected = 2 * means.std(ddof=1) / 60**0.5  # half the difference of two arms of 30
    noticed = judged("always:1", log | {"user_id": user})
    declared = judged("always:1", log | {"who": user}, columns={"group": "who"})
    for outcome, column in ((noticed, "user_id"), (declared, "who")):
        assert outcome["groups"] == {"column": column, "count": 60}
        assert outcome["gain"]["high"] - outcome["gain"]["value"] == pytest.approx(
            expected, rel=0.2
        )
    unaware = judged("always:1", log)["gain"]
    assert unaware["high"] - unaware["value"] < expected / 4


def test_too_few_groups_get_no_verdict():
    log, user = sticky_users(6)
    outcome = judged("always:1", log | {"shop": user}, columns={"group": "shop"})
    assert outcome["reasons"] == ["There are only 3,000 episodes in 6 groups by shop to judge by."]


@pytest.mark.parametrize(("later", "verdict"), [(-1, "cannot_tell"), (3, "better")])
def test_a_gain_that_drifts_has_to_hold_for_the_latest_decisions(later, verdict):
    day = np.random.default_rng(1).integers(100, size=3000)
    log, _ = decisions(3000, reward=lambda x, _, a: a * np.where(day < 80, 1, later))
    log["date"] = NEW_YEAR + day * DAY
    outcome = judged("always:1", log)
    assert (outcome["verdict"], holds(outcome["gain"], later / 2)) == (verdict, True)
    assert "The gain changes over date" in " ".join(outcome["reasons"])
    future = judged("always:1", log, holdout_after="2025-03-22")
    assert (future["episodes"], holds(future["gain"], later / 2)) == (np.sum(day >= 80), True)
    assert future["verdict"] == ("worse" if later < 0 else "better")


def test_a_huge_loss_counts_although_it_is_not_among_the_scored_rows():
    log, _ = decisions(4000, reward=lambda x, _, a: 0.5 * a)
    log["time"] = np.arange(4000)
    assert judged("always:1", log, holdout_after=2000)["verdict"] == "better"
    log["reward"][np.flatnonzero(log["action"])[:2]] = -1000
    outcome = judged("always:1", log, holdout_after=2000)
    assert (outcome["verdict"], failed(outcome)) == ("cannot_tell", ["rare_rewards"])


def test_a_feature_that_gives_the_reward_away_is_named():
    log, hidden = decisions(logs_chance=False)
    bought = 1.0 * (hidden > np.where(log["action"], 0.5, -0.25))
    log |= {"obs_sold": bought, "reward": np.where(log["action"], 1.3 * bought, bought - 0.1)}
    outcome = judged("always:1", log)
    assert (failed(outcome), "obs_sold" in outcome["reasons"][0]) == (["leak"], True)
    assert judged("always:1", log, assume=["leak"])["verdict"] == "better"


def test_a_context_that_decides_the_best_action_is_no_leak():
    log, _ = decisions(chance=lambda x, _: 0.3 + 0.4 * (x > 0), logs_chance=False)
    log["obs_x"] = np.sign(log["obs_x"])
    log["reward"] = 1.0 * (log["action"] == (log["obs_x"] > 0))
    assert judged(BY_SIGN, log)["verdict"] == "better"


def test_a_few_tries_with_no_click_are_not_worse_and_no_rate_is_negative():
    random = np.random.default_rng(0)
    action = random.integers(40, size=4000)
    click = (random.random(4000) < 0.005) & (action != 7)
    outcome = judged("always:7", {"action": action, "reward": click, "propensity": [1 / 40] * 4000})
    assert (outcome["verdict"], holds(outcome["value"], 0.005)) == ("cannot_tell", True)
    assert min(each["low"] for each in outcome["estimates"].values()) == 0


@pytest.mark.parametrize(("gaps", "verdict"), [(1, "worse"), (800, "cannot_tell")])
def test_gaps_in_the_propensities_do_not_hand_the_verdict_to_a_model(gaps, verdict):
    log, _ = decisions(8000, chance=keen_get_it, reward=keen_buy)
    log["propensity"][:gaps] = np.nan
    assert judged("always:1", log)["verdict"] == verdict


def test_a_file_can_be_the_confounder(tmp_path):
    log, hidden = decisions(4000, chance=keen_get_it, reward=keen_buy, logs_chance=False)
    for name, rows in (("north", hidden > 0), ("south", hidden <= 0)):
        pq.write_table(pa.table(log).filter(rows), tmp_path / f"{name}.parquet")
    outcome = select("always:1", tmp_path / "*.parquet", one_step=True)
    assert (failed(outcome), "each file alone" in outcome["would_settle"][0]) == (
        ["left_out"],
        True,
    )


def test_a_column_that_fixes_the_action_fails_unless_it_is_only_its_name():
    log, hidden = decisions(reward=lambda x, _, a: a, logs_chance=False)
    assert (
        judged("always:1", log | {"label": np.where(log["action"], "b", "a")})["verdict"]
        == "better"
    )
    tier = np.where(log["action"], "pro", np.where(hidden > 0, "basic", "free"))
    outcome = judged("always:1", log | {"tier": tier})
    assert (failed(outcome), outcome["gain"]["value"]) == (["left_out"], None)


def test_what_follows_from_a_random_action_is_no_unit():
    log, _ = decisions(reward=lambda x, _, a: a)
    outcome = judged("always:1", log | {"cost": log["action"] * (1 + np.arange(2000) % 50)})
    assert (outcome["verdict"], outcome["groups"]) == ("better", None)


def test_a_lopsided_split_is_no_rule():
    log, _ = decisions(10_000, chance=0.04, reward=lambda x, _, a: a, logs_chance=False)
    assert judged("always:1", log)["verdict"] == "better"


def test_a_decision_that_costs_the_same_user_later_is_no_single_step():
    log, _ = decisions(3000, reward=lambda x, _, a: 0.5 * a - np.roll(a, 300))
    outcome = judged("always:1", log | {"user_id": np.arange(3000) % 300, "time": np.arange(3000)})
    assert (failed(outcome), "episode=user_id" in outcome["would_settle"][0]) == (["history"], True)


def test_the_verdict_has_to_hold_by_the_logs_weights():
    log, _ = decisions(reward=lambda x, _, a: a * np.where(x > 0.7, -1, 1))
    log["weight"] = np.where(log["obs_x"] > 0.7, 10, 1)
    assert failed(judged("always:1", log)) == ["weights"]


@pytest.mark.slow
def test_logged_densities_that_show_a_hidden_cause_discredit_fqe():
    random = np.random.default_rng(0)
    x, severity, spread = random.normal(size=(3, 4000))
    log = {"obs_x": x, "action": severity + spread, "propensity": norm.pdf(spread)}
    log["reward"] = 2 * severity - 0.2 * log["action"] + random.normal(size=4000)
    assert failed(judged("always:1.0", log)) == ["propensities"]


def test_large_weights_that_happen_not_to_occur_still_widen_the_interval(monkeypatch):
    """Where x > 2 the log takes action 1 once in 50 times, and in this one it never has."""
    log, _ = decisions(4000, reward=lambda x, _, a: 0 * x)
    random, rare = np.random.default_rng(1), log["obs_x"] > 2
    log["action"] = np.where(rare, 0, random.choice(8, 4000, p=[0.02, 0.86, *[0.02] * 6]))
    log["propensity"] = np.where(rare | (log["action"] == 1), 0.86, 0.02)
    gain = judged("always:1", log)["gain"]
    monkeypatch.setattr(Arm, "with_unseen_weights", lambda arm, matters: arm.estimates)
    seen = judged("always:1", log)["gain"]
    assert gain["value"] == seen["value"] and gain["high"] - seen["high"] > 0.005
