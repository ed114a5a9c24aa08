"""Verdicts on logs of several steps: cut-offs, horizons, stretches and earlier steps."""

import numpy as np
import pyarrow as pa
import pytest

from offbeat import OfflineData
from offbeat.evaluation.evidence import Evidence
from offbeat.evaluation.judging import study
from tests.evaluation.logs import check, customers, exported, failed, holds, judged


def true_return(pay, leave, steps=6):
    return pay * sum((1 - leave) ** step for step in range(steps))


def test_a_window_that_cuts_both_ends_keeps_the_horizon_and_the_answer():
    outcome = judged("always:0", exported(customers(4000), days=9), time_limit=6)
    logged = true_return(1.1, 0.16)
    assert (outcome["horizon"], outcome["verdict"], failed(outcome)) == (6, "better", [])
    assert holds(outcome["logged"], logged) and holds(
        outcome["gain"], true_return(1, 0.02) - logged
    )
    assert "lacks their first steps" in outcome["warnings"][0]


@pytest.mark.slow
def test_every_estimator_allows_for_episodes_that_are_cut_off():
    """Whole episodes alone would be the short ones, and understate the return."""
    outcome = judged("uniform", exported(customers(12_000), days=9), time_limit=6)
    values = [each["value"] for each in (outcome["logged"], *outcome["estimates"].values())]
    assert values == pytest.approx([true_return(1.1, 0.16)] * 8, abs=0.15)


@pytest.mark.slow
def test_a_window_shorter_than_the_time_limit_does_not_change_the_question_unasked():
    log = exported(customers(2000), days=2)
    outcome = judged("always:1", log, time_limit=6)
    assert (outcome["verdict"], failed(outcome)) == ("cannot_tell", ["horizon"])
    assert "--horizon 2" in outcome["would_settle"][0]
    assert judged("always:1", log, time_limit=6, horizon=1)["verdict"] == "better"


def test_cut_offs_that_depend_on_the_action_may_be_real_ends():
    outcome = judged(
        "always:1", customers().drop_columns("terminated"), time_limit=6, fqe_updates=50
    )
    assert (failed(outcome), outcome["estimates"]) == (["cut_offs"], {})
    assert "depend on the action" in outcome["reasons"][0]
    assert "--episode-end terminated" in outcome["would_settle"][0]


@pytest.mark.slow
def test_a_lasting_hidden_cause_is_found_through_earlier_steps():
    log = customers(
        3000,
        steps=3,
        leave=(0, 0),
        chance=lambda hidden: np.where(hidden > 0, 0.8, 0.3),
        pay=lambda action, last, hidden: (hidden > 0) - 0.2 * action,
    )
    outcome = judged("always:1", log.drop_columns("propensity"))
    assert ("history" in failed(outcome), outcome["estimates"]) == (True, {})
    assert "prelearner.history" in check(outcome, "history")["advice"]
    logged = judged("always:1", log)
    assert (logged["decided_by"], holds(logged["gain"], -0.2 * 3 * 0.45)) == ("wdr", True)


@pytest.mark.slow
def test_a_delayed_harm_discredits_fqe_and_not_the_weights():
    log = customers(3000, steps=3, leave=(0, 0), pay=lambda action, last, _: 0.3 * action - last)
    outcome = judged("always:1", log)
    assert (outcome["verdict"], outcome["decided_by"]) == ("worse", "wdr")
    assert "earlier actions affect" in outcome["withheld"]["fqe"]
    assert holds(outcome["gain"], (0.9 - 2) / 2)


def process(lengths, **columns):
    random, rows = np.random.default_rng(0), sum(lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    log = {"episode_id": np.repeat(np.arange(len(lengths)), lengths), "step": step}
    log |= {"obs": random.normal(size=rows), "action": random.integers(2, size=rows)}
    return pa.table(log | {"reward": random.normal(size=rows)} | columns)


@pytest.mark.parametrize(
    ("lengths", "scored"), [([240, 480, 120], 35), ([240] * 3, 30), ([240] * 20, 20)]
)
def test_long_pieces_of_a_process_are_judged_by_stretches_and_trials_are_not(lengths, scored):
    assert Evidence.of(OfflineData(process(lengths)), 1, 24).survey.episodes == scored


def test_too_few_episodes_are_said_before_anything_is_fitted(monkeypatch):
    monkeypatch.setattr(study, "behaviour_model", None)
    outcome = judged("always:1", process([500] * 3))
    assert outcome["reasons"] == ["There are only 3 episodes to judge by."]
    assert "--horizon H" in outcome["would_settle"][0]
