"""Constants, rules and functions as candidates on a log."""

import sys
import threading

import numpy as np
import pytest

from offbeat import InputError, OfflineData, select
from offbeat.datasets.streaming.blocks import blocks_of
from offbeat.evaluation.candidates import Uniform, candidate_for
from offbeat.policy.written import is_written, policy_name
from offbeat.policy.written.columns import shortest_decimals
from tests.support import write_log

WARD = {
    "episode_id": [0, 0, 0, 0],
    "step": [0, 1, 2, 3],
    "x": [0.1, 0.3, None, 16.7],
    "cost": [1.1, 2.0, 3.0, 4.0],
    "sex": ["F", "M", None, "M"],
    "frail": [True, False, None, False],
    "at": [[1.0, 0.7], [2.0, 0.2], [3.0, 0.2], [4.0, 0.7]],
    "lab": [{"na": 140}, {"na": 120}, {"na": 120}, {"na": 120}],
    "other": [1, 2, 3, 4],
    "reward": [0.0, 1.0, 0.0, 1.0],
    "terminated": [False, False, False, True],
}
WORDS = ["high", "low", "low", "none"]


@pytest.fixture
def chosen(tmp_path):
    """A policy's actions on the ward's log with these actions in it."""

    def choose(policy, action=(0, 1, 1, 0), prefix="", **options):
        log = write_log(tmp_path / "ward.parquet", action=list(action), **WARD)
        columns = {"obs": "x,-cost,sex,frail,at,lab.na,twice"}
        data = OfflineData(
            log, columns=columns, derive={"twice": "other * 2"}, on_missing="fill", **options
        )
        [block] = [each.load() for each in blocks_of(data.members, data.spec, False)]
        candidate = candidate_for(policy_name(policy), data.spec, True, [block])
        assert not candidate.is_random
        return candidate.choose(block, prefix, np.random.default_rng(0)).tolist()

    return choose


def test_a_name_is_written_unless_a_path_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(map(is_written, ["uniform", "always:1", "python:a:b", "rule:" + "x + " * 9000]))
    assert not any(map(is_written, ["runs/a", "uniformly", "models:/a/1"]))
    (tmp_path / "always:1").mkdir()
    assert not is_written("always:1")


def test_shortest_decimals_agree_with_printing():
    random = np.random.default_rng(0)
    any_bits = random.integers(2**32, size=20_000, dtype=np.uint32).view(np.float32)
    typed = [round(each, n % 6) for n, each in enumerate(random.normal(0, 3, 5000).tolist())]
    values = np.concatenate([any_bits[np.isfinite(any_bits)], np.float32([0, 2**24, np.nan])])
    np.testing.assert_array_equal(shortest_decimals(values), values.astype(str).astype(float))
    assert shortest_decimals(np.float32(typed)).tolist() == typed


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("coalesce(x = 0.1 OR x = 16.7, false)", [1, 0, 0, 1]),
        ("coalesce(x > 0.1, false)", [0, 1, 0, 1]),
        ("x IS NULL AND sex IS NULL AND frail IS NULL", [0, 0, 1, 0]),
        ("cost = 1.1", [1, 0, 0, 0]),
        ("CASE WHEN SEX = 'M' THEN 1.0 ELSE 0 END", [0, 1, 0, 1]),
        ("frail IS TRUE", [1, 0, 0, 0]),
        ('"at"[2] = 0.7', [1, 0, 0, 1]),
        ('lab.na > 130 AND "lab.na" > 130', [1, 0, 0, 0]),
        ("twice - 4", [-1, 0, -1, -1]),
    ],
)
def test_a_rule_sees_the_columns_as_the_file_has_them(chosen, rule, expected):
    assert chosen(f"rule:{rule}") == expected


def test_a_rule_is_asked_at_the_next_observation_but_not_after_the_end(chosen):
    assert chosen("rule:ln(twice) > ln(5)", prefix="next_") == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("policy", "action", "expected"),
    [
        ("always:1.0", [0, 1, 1, 0], 1),
        ("always:true", [0, 1, 1, 0], 1),
        ("always:0", [True, False, True, True], 0),
        ("always: 'low' ", WORDS, 1),
        ("always:a,b", ["a,b", "c", "c", "c"], 0),
        ("always:007", ["007", "w", "x", "y"], 0),
        ("always:5, 0", [[2, 0], [5, 1], [2, 1], [5, 0]], [1, 0]),
        ("rule:[5, 0]", [[2, 0], [5, 1], [2, 1], [5, 0]], [1, 0]),
    ],
)
def test_a_label_is_taken_as_a_user_would_type_it(chosen, policy, action, expected):
    assert chosen(policy, action, action_space="discrete") == [expected] * 4


def test_continuous_actions_are_in_the_logs_units_and_are_not_clipped(chosen, caplog):
    doses = [[10.0, 0.5], [20.0, 1.5], [12.5, 1.0], [15.0, 1.0]]
    assert chosen("always:15,1.5", doses) == [[0, 1]] * 4
    assert "outside" not in caplog.text
    assert chosen("rule:[twice * 5, 1]", doses) == [[-1, 0], [1, 0], [3, 0], [5, 0]]
    assert "outside the log's" in caplog.text
    for policy, words in [("always:15", "an action has 2"), ("always:a,b", "it gives 'a'")]:
        with pytest.raises(InputError, match=words):
            chosen(policy, doses)


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ("always:hihg", "Did you mean 'high'"),
        ("always:", "name the action"),
        ("rule:if(twice > 4, 'High ', 'low')", "spelled 'high'"),
        ("rule:'huge'", "never gives an action that the log has"),
        ("rule:twice > 4", "true or false, but the actions are high, low, none"),
        ("rule:other > 1", "'other' is no column.*--column obs="),
        ("rule:lab.k > 1", "'lab.k' is no column"),
        ("rule:CASE WHEN twice > 2 THEN 'low' END", "NULL.* where twice is 2.*ELSE"),
        ("rule:ln(twice - 3)", "fails where twice is 2.*logarithm"),
        ("rule:twice // 4", r"floor\(a / b\)"),
        ("rule:(SELECT 1)", "subquery"),
        ("python:ward", "python:MODULE:FUNCTION"),
        ("python:no_such_module:f", "cannot be imported"),
        (lambda batch: "low", "returned 'low'.* each of the 4 rows"),
        (lambda batch: ["low"] * 3, r"the shape \(3,\)"),
        (lambda batch: [["low", "low"]] * 4, "an action has 1"),
        (lambda batch: [None] * 4, "Every row needs an action"),
        (lambda batch: [{}] * 4, "no action"),
        (lambda batch: batch["other"], "'other' is no column.*--column obs="),
        (lambda batch: 1 / 0, r"ZeroDivisionError .* line \d+ of test_written.py"),
    ],
)
def test_a_mistake_gets_one_message(chosen, policy, words):
    with pytest.raises(InputError, match=words):
        chosen(policy, WORDS)


def test_doubtful_policies_get_warnings(chosen, caplog):
    chosen("rule:sex IN ('M', 'F') IS TRUE")
    assert "is never" not in caplog.text
    chosen("rule:(sex = 'Male') IS TRUE")
    assert "sex is never 'Male'" in caplog.text
    chosen(lambda batch: batch["twice"] >= batch["twice"].mean())
    assert "other rows" in caplog.text


def test_a_function_gets_named_arrays(chosen):
    batches = []

    def treat(batch):
        batches.append(batch)
        return np.where(batch["x"] > 0.1, "low", np.where(batch["lab.na"] > 130, "high", "new"))

    assert chosen(treat, WORDS) == [0, 1, -1, 1]
    seen = {name: values.tolist() for name, values in batches[0].items()}
    assert np.isnan(seen.pop("x")[2])
    assert seen == {name: WARD[name] for name in ("cost", "sex", "frail", "at")} | {
        "lab.na": [140, 120, 120, 120],
        "twice": [2, 4, 6, 8],
    }


def test_each_callable_has_a_name_of_its_own():
    first, second = (lambda batch: 0), (lambda batch: 1)
    assert policy_name(first) == policy_name(first) != policy_name(second)


def test_a_mask_changes_nothing_and_only_uniform_heeds_it(tmp_path):
    columns = {"obs": [0.5, 1.5], "action": [0, 1], "reward": [0, 1]}
    log = write_log(tmp_path / "log.parquet", action_mask=[[1, 0], [1, 1]], **columns)
    data = OfflineData(log, one_step=True)
    [block] = [each.load() for each in blocks_of(data.members, data.spec, False)]
    random = np.random.default_rng(0)
    assert candidate_for("always:1", data.spec, False).choose(block, "", random).tolist() == [1, 1]
    assert isinstance(candidate_for("uniform", data.spec, False), Uniform)


@pytest.fixture
def bandit(tmp_path):
    """Acting on the sign of x earns 1, and the log earns 0.5."""
    random = np.random.default_rng(0)
    x, action = random.normal(size=2000), random.integers(2, size=2000)
    reward, propensity = (action == (x > 0)) * 1.0, np.full(2000, 0.5)
    return write_log(
        tmp_path / "b.parquet", obs=x, action=action, reward=reward, propensity=propensity
    )


@pytest.mark.slow
def test_a_long_rule_and_a_function_that_cannot_be_copied_are_judged(bandit):
    lock = threading.Lock()

    def wrong(batch):
        with lock:
            return batch["obs"] <= 0

    rule = "rule:obs > 0 -- " + "long " * 1000
    outcome = select(["always:1", rule], bandit, one_step=True, fqe_updates=100)
    assert (outcome["policy"], outcome["verdict"]) == (rule, "better")
    assert select(policy_name(wrong), bandit, one_step=True, fqe_updates=100)["verdict"] == "worse"


@pytest.mark.slow
def test_a_function_travels_to_rays_tasks(bandit, tmp_path, monkeypatch):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "signs.py").write_text("def sign(batch):\n    return batch['obs'] > 0\n")
    monkeypatch.syspath_prepend(tmp_path / "own")
    __import__("signs")
    (tmp_path / "own" / "signs.py").unlink()  # so that no worker can import it
    outcome = select("python:signs:sign", bandit, one_step=True, engine="ray", fqe_updates=100)
    del sys.modules["signs"]
    assert outcome["verdict"] == "better"
