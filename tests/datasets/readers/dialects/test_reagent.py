import json

import pytest

from tests.datasets.readers.text_files import declared, rows

BASE = {"mdp_id": "7", "state_features": {"10": 3.0, "2": 2.0, "1": 1.0}, "reward": 1.0}


def log(*steps):
    return "".join(
        json.dumps(BASE | {"sequence_number": index} | step) + "\n"
        for index, step in enumerate(steps)
    )


def test_features_come_in_natural_order(tmp_path):
    [row] = rows(tmp_path, log({"action": "up"}))
    assert list(row["state_features"].items()) == [("1", 1.0), ("2", 2.0), ("10", 3.0)]


@pytest.mark.parametrize(
    ("action", "last"),
    [
        ("up", {"action": ""}),
        ("up", {"action": None}),
        ("up", {}),
        (0, {"action": None}),
        ({"4": 0.5}, {"action": {}}),
        ({"4": 0.5}, {"action": ""}),
    ],
)
def test_a_row_without_an_action_ends_the_episode(tmp_path, action, last):
    steps = rows(tmp_path, log({"action": action}, last))
    assert [(step["action"], step["done"]) for step in steps] == [(action, False), (None, True)]


@pytest.mark.parametrize(
    ("action", "going_on", "ending"),
    [
        (0, {"possible_next_actions": [0, 1]}, {"possible_next_actions": [0, 0], "next_action": 1}),
        ("up", {"possible_next_actions": ["0"]}, {"possible_next_actions": []}),
        ("up", {}, {"next_action": ""}),
        ({"4": 0.5}, {"possible_next_actions": []}, {"next_action": {}}),
    ],
)
def test_no_possible_next_action_ends_the_episode(tmp_path, action, going_on, ending):
    step = {"action": action, "next_action": action}
    steps = rows(tmp_path, log(step | going_on, step | ending))
    assert [step["done"] for step in steps] == [False, True]


def test_roles_before_the_timeline(tmp_path):
    step = {"action": "up", "action_probability": None, "possible_actions": ["up"]}
    assert declared(tmp_path, log(step)).columns == {
        "obs": ("state_features",),
        "action": ("action",),
        "reward": ("reward",),
        "done": ("done",),
        "episode": ("mdp_id",),
        "step": ("sequence_number",),
    }


def test_roles_after_the_timeline(tmp_path):
    masks = {"possible_actions": [0, 1], "possible_next_actions": [1, 1]}
    step = {"action": 1, "propensity": 0.5, "next_state_features": {"1": 0.0}} | masks
    roles = declared(tmp_path, log(step)).columns
    assert roles["next_obs"] == ("next_state_features",)
    assert roles["propensity"] == ("propensity",)
    assert roles["mask"] == ("possible_actions",)


def test_action_maps_are_continuous(tmp_path):
    assert declared(tmp_path, log({"action": {"4": 1}})).action_space == "continuous"
