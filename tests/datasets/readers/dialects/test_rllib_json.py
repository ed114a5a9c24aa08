import json

import numpy as np
import pytest

from offbeat.errors import InputError
from tests.datasets.readers.text_files import declared, packed, rows

COLUMNS = {"obs": [[0.5], [1.5]], "actions": [0, 1], "rewards": [1.0, 2.0]}
STEPS = [{"obs": [0.5], "actions": 0, "rewards": 1.0}, {"obs": [1.5], "actions": 1, "rewards": 2.0}]


def batch(**changes):
    return json.dumps({"type": "SampleBatch"} | COLUMNS | changes) + "\n"


def multi_agent(*policies):
    batches = dict.fromkeys(policies, COLUMNS)
    return json.dumps({"type": "MultiAgentBatch", "count": 2, "policy_batches": batches}) + "\n"


def test_batches_become_steps(tmp_path):
    text = batch() + batch(obs=packed(np.float32([[0.5], [1.5]]))) + multi_agent("default_policy")
    assert rows(tmp_path, text) == STEPS * 3


def test_images_and_dict_observations(tmp_path):
    obs = {"image": packed(np.arange(4, dtype=np.uint8).reshape(2, 1, 2)), "speed": [3, 4]}
    assert rows(tmp_path, batch(obs=obs))[1]["obs"] == {"image": [[2, 3]], "speed": 4}


def test_extras_without_a_value_for_each_step_are_left_out(tmp_path):
    assert rows(tmp_path, batch(seq_lens=[2], infos=packed(np.array([{}, {}])))) == STEPS


def test_rows_that_kept_the_type_are_plain_json(tmp_path):
    row = {"type": "SampleBatch"} | STEPS[0]
    assert rows(tmp_path, json.dumps(row)) == [row]


def test_separate_end_flags_supersede_dones(tmp_path):
    flags = dict.fromkeys(["dones", "terminateds", "truncateds"], (False, True))
    assert declared(tmp_path, batch(eps_id=[7, 7], **flags)).columns == {
        "obs": ("obs",),
        "action": ("actions",),
        "reward": ("rewards",),
        "terminated": ("terminateds",),
        "truncated": ("truncateds",),
        "episode": ("eps_id",),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (multi_agent("red", "blue"), "line 1: a multi-agent log, with policies blue, red"),
        (multi_agent("red") + multi_agent("blue"), "line 2: a multi-agent log"),
        (batch(agent_index=[0, 1]), "line 1: a multi-agent log, with agents 0, 1"),
        (batch(rewards=[1.0]), "line 1: column rewards has 1 values for 2 actions"),
        (batch(obs=packed(np.array([None]))), "line 1: column obs: not a packed numeric array"),
        (batch() + batch()[:50], "line 2: the row is cut short"),
        (batch() + '{"a": 1}', "line 2: not a SampleBatch"),
    ],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(InputError, match=f"log, {message}"):
        rows(tmp_path, text)
