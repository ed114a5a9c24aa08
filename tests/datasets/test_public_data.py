"""Other people's logs give the figures that are known for them."""

import re

import pytest

from tests.datasets.logs import inspected, prepared, refusal

LIMIT = "--time-limit 200"
BANDIT = "--one-step --column obs=user_feature_* --column action=item_id --column reward=click"
ACROBOT = "--episode-end terminated --time-limit 500"
DOOR = "minari-door-human/D4RL/door/human-v2"


@pytest.mark.parametrize(
    ("path", "flags", "rows", "episodes", "mean_return", "terminated"),
    [
        ("rllib/cartpole/cartpole-v1_large", LIMIT, 4137, 21, 197.0, 1),
        ("rllib/cartpole/large.json", LIMIT, 4137, 21, 197.0, 1),
        ("rllib/cartpole/small.json", "", 102, 3, 34.0, 3),
        ("rllib/cartpole/cartpole-v1.jsonl", "", 102, 3, 34.0, 3),
        ("rllib/pendulum/pendulum-v1_enormous", LIMIT, 16231, 82, -143.0, 0),
        ("rllib/pendulum/pendulum-v1_large", LIMIT, 6000, 30, -209.7, 0),
        ("rllib/pendulum/large.json", LIMIT, 6000, 30, -209.7, 0),
        ("rllib/pendulum/pendulum_medium_sac_50eps.zip", LIMIT, 10000, 50, -524.3, 0),
        ("d3rlpy-v1/cartpole_v1.1.0.h5", "", 99866, 1582, 63.1, 1448),
        ("d3rlpy-v1/pendulum_v1.1.0.h5", LIMIT, 99500, 500, -180.5, 0),
        (DOOR, "", 6729, 25, 802.8, 0),
        ("coach-acrobot/acrobot_dataset.csv", ACROBOT, 9834, 30, -326.2, 17),
        ("reagent/cartpole_discrete_pre_timeline.json.gz", LIMIT, 16043, 101, 157.9, 48),
        ("reagent/cartpole_training.json.bz2", LIMIT, 3470, 29, 119.7, 20),
        ("open-bandit/bts.csv", BANDIT, 10000, 10000, 0.0069, 10000),
        ("open-bandit/random.csv", BANDIT, 10000, 10000, 0.0046, 10000),
        ("vw-dsjson/decisionservice.json", "", 3, 3, 2 / 3, 3),
        ("vw-dsjson/dsjson_cb.json", "", 23, 23, 12 / 23, 23),
        ("bonsai-logs/cartpole_at_st.csv", "", 5000, 100, None, 0),
    ],
)
def test_figures(public_data, path, flags, rows, episodes, mean_return, terminated):
    facts = inspected(public_data / path, *flags.split())
    counts = [facts[key] for key in ("rows", "episodes", "terminated_episodes", "dropped")]
    assert counts == [rows, episodes, terminated, {}]
    assert facts["transitions"] + facts["final_observations"] == rows
    assert facts["return_mean"] == (mean_return and pytest.approx(mean_return, rel=5e-4))


@pytest.mark.parametrize("name", ["pendulum-v1_large", "large.json"])
def test_unclipped_actions_are_reported(public_data, name):
    warnings = " ".join(
        inspected(public_data / "rllib/pendulum" / name, "--env", "Pendulum-v1")["warnings"]
    )
    assert "8,995.27 is absurdly large" in warnings
    assert "--env Pendulum-v1 allows -2 to 2" in warnings


def test_a_declared_time_limit_yields_to_explicit_flags(public_data):
    facts = inspected(public_data / DOOR)
    assert (facts["lengths"]["max"], facts["time_limit"], facts["warnings"]) == (300, None, [])


def test_acrobot_keeps_its_state_only_rows_and_propensities(public_data):
    manifest = prepared(public_data / "coach-acrobot/acrobot_dataset.csv").manifest
    assert (manifest.accounting.transitions, manifest.accounting.final_observations) == (9804, 30)
    assert manifest.columns["propensity"] == ("all_action_probabilities",)
    assert not any("propensity" in warning for warning in manifest.warnings)


def test_every_faulty_row_is_named(public_data):
    columns = {"obs": "theta*,alpha*", "action": "Vm"}
    message = refusal(public_data / "bonsai-logs/faulty_data.csv", columns=columns)
    assert set(re.findall(r"faulty_data.csv, row (\d+), column", message)) == {
        "6", "7", "13", "15", "21",
    }  # fmt: skip
