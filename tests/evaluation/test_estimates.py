"""Small decision processes whose values are known exactly."""

import numpy as np
import pytest

from benchmarks.support.processes import Process, Table
from offbeat import InputError, OfflineData, select
from offbeat.datasets.prepare import preparation
from offbeat.evaluation.estimates import estimate, judge
from offbeat.evaluation.evidence import Evidence
from offbeat.evaluation.importance import ESTIMATORS

# The best action differs by state. Action 1 leads to state 1, which pays more.
TWO_STATES = Process(
    starts=np.array([0.7, 0.3]),
    moves=np.array([[[0.9, 0.1], [0.2, 0.8]]] * 2),
    rewards=np.array([[10.0, -20.0], [0.0, 40.0]]),
    ends=np.array([[0.0, 0.1], [0.1, 0.0]]),
    features=np.array([[0.0], [1.0]], np.float32),
    noise=5.0,
)
LOGGED, GOOD, BAD = np.array([[0.6, 0.4], [0.5, 0.5]]), np.eye(2), np.eye(2)[::-1]


def found_for(
    policy, episodes, horizon=4, gamma=0.9, logged=LOGGED, drop=(), change=dict, steps=None
):
    log = TWO_STATES.log(logged, episodes, steps or horizon, np.random.default_rng(0))
    data = OfflineData(change({name: values for name, values in log.items() if name not in drop}))
    return estimate(Evidence.of(data, gamma, horizon), Table(data.spec, TWO_STATES, policy)), log


@pytest.mark.parametrize(
    "drop", [(), *(pytest.param((n,), marks=pytest.mark.slow) for n in ("propensity", "next_obs"))]
)
def test_every_estimator_converges_to_the_truth(drop):
    (few, _), (many, _) = (found_for(GOOD, count, drop=drop) for count in (800, 10_000))
    truth = TWO_STATES.value(GOOD, 0.9, 4)
    assert many.values.keys() == {*ESTIMATORS, "fqe"}
    for name, each in many.values.items():
        assert each.value == pytest.approx(truth, abs=1.5 * each.half_width)
        floor = 1.96 * 0.05 * many.gains[name].value * (name == "fqe")  # no rows remove that part
        by_chance, with_few = (
            np.sqrt(one.half_width**2 - floor**2) for one in (each, few.values[name])
        )
        assert by_chance < 0.5 * with_few and each.half_width < 0.1 * truth
    assert judge(many)[0] == "better"
    assert any("fitted model" in each for each in many.warnings) == ("propensity" in drop)


@pytest.mark.slow
def test_a_worse_policy_is_called_worse_and_steps_past_the_horizon_do_not_count():
    found, _ = found_for(BAD, 3000, horizon=3, gamma=1.0, steps=8)
    assert found.logged.value == pytest.approx(TWO_STATES.value(LOGGED, 1, 3), abs=2)
    assert found.values["fqe"].value == pytest.approx(TWO_STATES.value(BAD, 1, 3), abs=2)
    assert judge(found)[0] == "worse"


def test_with_the_logged_policy_every_weight_is_1_and_the_estimate_is_the_mean_return():
    def as_logarithms(log):
        return log | {"log_propensity": np.log(log.pop("propensity"))}

    found, log = found_for(LOGGED, 30, change=as_logarithms)
    mean = (0.9 ** log["step"] * log["reward"]).sum() / 30
    assert [found.values[name].value for name in ("is", "wis", "pdis", "wpdis")] == pytest.approx(
        [mean] * 4
    )
    assert (found.logged.value, found.diagnostics["effective_sample_size"]) == pytest.approx(
        (mean, 30)
    )
    assert judge(found)[0] == "cannot_tell"


@pytest.mark.parametrize("drop", [(), ("propensity",)])
def test_a_policy_that_takes_actions_the_log_never_took_cannot_be_told(drop):
    found, _ = found_for(GOOD, 2000, logged=np.array([[0.5, 0.5], [1.0, 0.0]]), drop=drop)
    verdict, [reason] = judge(found)
    assert (verdict, found.values) == ("cannot_tell", {})
    assert "hardly ever takes" in reason


def test_wrong_propensities_leave_no_estimator_to_fall_back_on():
    found, _ = found_for(
        GOOD, 3000, change=lambda log: log | {"propensity": log["propensity"] / 1.3}
    )
    assert (found.values, judge(found)[0]) == ({}, "cannot_tell")
    assert all("the logged propensities are wrong" in why for why in found.withheld.values())


def test_fqe_knows_the_time_step():
    """Only the last step pays, and nothing in the observation tells which step it is."""
    step, action = np.tile(np.arange(5), 400), np.random.default_rng(0).integers(2, size=2000)
    log = {
        "obs": np.zeros((2000, 1)),
        "action": action,
        "reward": 8.0 * action * (step == 4),
        "done": step == 4,
    }
    data = OfflineData(log)
    found = estimate(Evidence.of(data, 0.5, None), Table(data.spec, TWO_STATES, np.eye(2)[[1, 1]]))
    assert found.values["fqe"].value == pytest.approx(0.5, abs=0.02)


@pytest.mark.slow
def test_episodes_across_shards_and_on_ray_give_the_same_estimates(
    monkeypatch, tmp_path, ray_running
):
    def by_weights(engine):
        process = Process(**vars(TWO_STATES) | {"ends": np.zeros((2, 2))})
        data = OfflineData(process.log(LOGGED, 6, 300, np.random.default_rng(0)), engine=engine)
        found = estimate(
            Evidence.of(data, 0.99, None), Table(data.spec, process, LOGGED * 0.98 + 0.01), 10
        )
        return len(data.manifests[0].shards), [found.values[name].value for name in ("is", "wpdis")]

    one, expected = by_weights("local")
    monkeypatch.setenv("OFFBEAT_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(preparation, "SHARD_BYTES", 12_000)
    many, found = by_weights("ray")
    assert (one, many > 6, found) == (1, True, pytest.approx(expected))


def test_one_continuing_log_needs_a_horizon():
    random = np.random.default_rng(0)
    log = {
        "obs": random.normal(size=1000),
        "action": random.integers(2, size=1000),
        "reward": np.ones(1000),
    }
    with pytest.raises(InputError, match="it is one episode"):
        select("uniform", log)
    outcome = select("uniform", log, horizon=10, fqe_updates=50)
    assert (outcome["episodes"], outcome["logged"]["value"]) == (100, 10)


@pytest.mark.slow
def test_the_uniform_policy_on_the_open_bandit_log(public_data):
    columns = {"obs": "user_feature_*", "action": "item_id", "reward": "click"}
    bts, random = (
        select("uniform", public_data / "open-bandit" / name, one_step=True, columns=columns)
        for name in ("bts.csv", "random.csv")
    )
    found = bts["estimates"]
    assert found["is"]["value"] == pytest.approx(0.0030086, abs=5e-8)
    # These count the few actions that the log all but never takes as the logged ones.
    assert found["wis"]["value"] == pytest.approx(0.0031894, rel=0.01)
    assert bts["diagnostics"]["effective_sample_size"] == pytest.approx(655.7, rel=0.01)
    assert random["logged"]["value"] == pytest.approx(0.0046)
    assert (
        found["is"]["low"] < random["logged"]["high"]
        and random["logged"]["low"] < found["is"]["high"]
    )
