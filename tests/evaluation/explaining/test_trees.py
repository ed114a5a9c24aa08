import json

import numpy as np
import pytest

from offbeat import explain
from offbeat.evaluation.explaining import sample
from offbeat.evaluation.explaining.rounding import roundest
from tests.evaluation.explaining.logs import importance_of, leaves_of, on_fresh_rows, ward_log
from tests.support import write_log

KNOWN = {
    "WHEN severity > 6 AND age < 70 THEN 'high' WHEN severity > 3 THEN 'low' ELSE 'none'": 4,
    "WHEN ward IN ('east', 'o''hare') THEN 'high' WHEN ward IS NULL THEN 'low' ELSE 'none'": 3,
    "WHEN lactate IS NULL THEN 'none' WHEN lactate >= 2 THEN 'high' ELSE 'low'": 3,
    "WHEN lactate > 2.5 OR lactate IS NULL THEN 'high' ELSE 'low'": 2,
    "WHEN lactate <= 1 OR lactate IS NULL THEN 'high' ELSE 'low'": 2,
    "WHEN age BETWEEN 40 AND 65 AND NOT smokes THEN 'high' ELSE 'low'": 4,
    "WHEN smokes = (ward IS NOT DISTINCT FROM 'west') THEN 'high' ELSE 'low'": 4,
}


@pytest.mark.parametrize("cases", KNOWN)
def test_a_known_rule_is_recovered_exactly_and_with_no_more_leaves(tmp_path, cases):
    log, options = ward_log(tmp_path)
    rule = f"rule:CASE {cases} END"
    found = explain(rule, log, depth=4, **options)
    assert found["fidelity"] == 1 > found["constant_fidelity"]
    assert on_fresh_rows(found["rule"]) == on_fresh_rows(rule)
    leaves = leaves_of(found["tree"])
    assert len(leaves) == KNOWN[cases]
    assert sum(leaf["share"] for leaf in leaves) == pytest.approx(1)
    assert {leaf["agreement"] for leaf in leaves} == {1}
    assert {name for name, share in importance_of(found).items() if share} == {
        name for name in options["columns"]["obs"] if name in cases
    }
    json.dumps(found, allow_nan=False)


def test_the_text_names_words_gaps_and_round_numbers(tmp_path):
    log, options = ward_log(tmp_path)
    cases = "WHEN ward IN ('east', 'west') THEN 'none' WHEN lactate > 2.5 THEN 'high' ELSE 'low'"
    found = explain(f"rule:CASE {cases} END", log, **options)
    assert found["rule"] == f"rule:CASE {cases} END"
    assert [line.partition("  (")[0] for line in found["text"].splitlines()] == [
        "if ward is east or west: none",
        "if ward is north, o'hare or south (or missing):",
        "    if lactate > 2.5: high",
        "    if lactate <= 2.5 (or missing): low",
    ]


def test_a_constant_is_one_leaf(tmp_path):
    log, options = ward_log(tmp_path, rows=60)
    found = explain("always:low", log, **options)
    assert (found["rule"], found["fidelity"], found["constant_fidelity"]) == ("rule:'low'", 1, 1)
    assert "rough figure" in found["notes"][0]


def test_fidelity_is_from_unseen_rows_and_said_to_be_low(tmp_path):
    log, options = ward_log(tmp_path, rows=900)

    def erratic(rows):
        return np.where((rows["severity"] * 100 * rows["age"]).round() % 7 < 3, "high", "low")

    found = explain(erratic, log, depth=8, **options)
    assert found["fidelity"] < 0.62
    assert found["summary"].startswith("Fidelity is low")


def test_of_two_features_that_part_the_rows_alike_it_names_the_policys_own(tmp_path):
    age = np.random.default_rng(0).integers(18, 90, 600)
    columns = {"age": age, "band": np.where(age >= 70, "old", "young"), "action": age % 2}
    log = write_log(tmp_path / "log.parquet", **columns)
    for rule in ("band = 'old'", "age >= 70"):
        policy = f"rule:CASE WHEN {rule} THEN 1 ELSE 0 END"
        assert explain(policy, log, one_step=True, columns={"obs": "age,band"})["rule"] == policy


def test_it_finds_where_the_policy_departs_and_how(tmp_path):
    log, options = ward_log(tmp_path, action=["low"] * 2999 + ["high"])
    found = explain("rule:if(age > 65 AND smokes, 'high', 'low')", log, **options)["departures"]
    assert found["share"] == pytest.approx(0.1, abs=0.02)
    first = found["changes"][0]
    assert (first["logged"], first["policy"]) == ("low", "high")
    [place] = found["where"]
    assert (sorted(place["when"]), place["share"]) == (["age > 65", "smokes is true"], 1)


def test_an_action_that_the_log_lacks_is_pointed_out(tmp_path):
    log, options = ward_log(tmp_path, rows=600)
    found = explain("rule:if(age > 65, 'surgery', 'low')", log, **options)
    assert "an action that the log lacks" in found["notes"][0]
    assert "an action that the log lacks" in found["text"]


def test_a_rule_that_fails_on_shuffled_rows_is_still_explained(tmp_path):
    low = np.random.default_rng(0).uniform(0, 9, 300).round(2)
    log = write_log(tmp_path / "log.parquet", low=low, high=low + 1, action=np.arange(300) % 2)
    found = explain("rule:sqrt(high - low) < low", log, one_step=True, columns={"obs": "low,high"})
    assert importance_of(found) == {"low": None, "high": None}


def test_a_long_log_is_sampled_and_the_same_each_time(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MOST_ROWS", 600)
    log, options = ward_log(tmp_path)
    first, again = (
        explain("rule:if(age > 9 * severity, 'low', 'high')", log, **options) for _ in "12"
    )
    assert first == again
    assert first["rows"] == {"sampled": 600, "fitted": 400, "tested": 200}


@pytest.mark.parametrize(
    ("low", "high", "wanted"),
    [(0.31, 0.72, 0.5), (-0.2, 0.3, 0), (1234, 1299, 1250), (-3.1e-9, -2.9e-9, -3e-9), (7, 7, 7)],
)
def test_the_roundest_number_in_a_range(low, high, wanted):
    assert roundest((low + high) / 2, low, high) == wanted
