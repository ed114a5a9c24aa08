"""Masks and multi-discrete actions, from the file to the policy."""

import numpy as np
import pyarrow as pa
import pytest

from offbeat import InputError, Log, OfflineData
from offbeat.algos import BC, CQL, IQL, MARWIL
from offbeat.datasets.inspection import inspection_lines
from tests.end_to_end.spaces.logs import policy_from, streamed

MASKS = [[1, 1, 0, 0], [0, 1, 1, 0], [1, 0, 1, 0]]
LOG = {"obs": [0.0, 1, 2], "action": [0, 1, 2], "reward": [1.0] * 3, "terminated": [0, 0, 1]}


def csv_of(tmp_path, columns):
    rows = zip(*columns.values(), strict=True)
    lines = [",".join(columns), *(",".join(f'"{cell}"' for cell in row) for row in rows)]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    return tmp_path / "log.csv"


@pytest.mark.parametrize("form", ["list", "columns", "text", "inside"])
def test_a_mask_sets_the_actions_and_gives_the_next_mask(tmp_path, form):
    inside = [{"x": x, "action_mask": mask} for x, mask in zip(LOG["obs"], MASKS, strict=True)]
    source = {
        "list": pa.table(LOG | {"action_mask": MASKS}),
        "columns": pa.table(LOG | {f"action_mask_{n}": np.array(MASKS)[:, n] for n in range(4)}),
        "text": csv_of(tmp_path, LOG | {"Action Mask": np.array(MASKS, bool).tolist()}),
        "inside": pa.table(LOG | {"obs": inside}),
    }[form]
    data = OfflineData(source)
    rows = streamed(data)
    assert (data.spec.actions.labels, data.spec.observations.size) == ((0, 1, 2, 3), 1)
    assert rows["mask"].tolist() == MASKS
    assert rows["next_mask"][:2].tolist() == MASKS[1:]
    assert streamed(data, n_step=2)["next_mask"][0].tolist() == MASKS[2]


def test_a_next_observation_without_its_mask_is_never_bootstrapped_from():
    log = LOG | {"terminated": [0] * 3, "next_obs": [1.0, 2, 3], "action_mask": MASKS}
    assert OfflineData(pa.table(log)).accounting.final_observations == 1
    data = OfflineData(pa.table(log | {"next_action_mask": [*MASKS[1:], [0, 0, 0, 1]]}))
    assert streamed(data)["next_mask"].tolist() == [*MASKS[1:], [0, 0, 0, 1]]
    assert streamed(data, "marwil")["final_mask"].tolist() == [[0, 0, 0, 1]] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": [0, 0, 2]}, "row 1, column action_mask: it forbids the action 0"),
        ({"action": [0, 1, 7]}, "row 2, column action_mask: it forbids the action 7"),
        ({"action_mask": [[1, 2, 0, 0], *MASKS[1:]]}, "row 0, .* only 0 and 1"),
        ({"action_mask": [[1, 1], *MASKS[1:]]}, "row 0, .* holds 2 numbers, not 4"),
        ({"action": list("abc")}, "needs the actions to be 0, 1, 2.*--column mask="),
    ],
)
def test_a_mask_that_does_not_fit_is_refused_and_can_be_switched_off(changes, message):
    table = pa.table(LOG | {"action_mask": MASKS} | changes)
    with pytest.raises(InputError, match=message):
        OfflineData(table)
    assert not OfflineData(table, columns={"mask": ()}).spec.has_masks


def test_a_bare_mask_column_is_ignored():
    assert OfflineData(pa.table(LOG | {"mask": [1, 1, 0]})).manifests[0].ignored_columns == (
        "mask",
    )


def test_a_policy_obeys_a_mask_inside_its_observation():
    obs = [{"x": 0.0, "action_mask": [1, 1]}] * 64
    log = pa.table({"obs": obs, "action": [0, 1] * 32, "reward": [0.0, 1.0] * 32})
    policy = policy_from(log, CQL(hidden=(8,), critic_lr=0.01), 100, {"one_step": True})
    restricted = {"x": 0.0, "action_mask": [1, 0]}
    assert policy.act([obs[0], restricted]).tolist() == [1, 0]
    assert policy.episode().act(restricted) == 0


@pytest.mark.parametrize(
    "algorithm",
    [
        BC(hidden=(32,), lr=0.01, top_fraction=0.1),
        MARWIL(hidden=(32,), actor_lr=0.01, value_lr=0.01),
        IQL(hidden=(32,), tau=0.2, actor_lr=0.01, critic_lr=0.01, value_lr=0.01),
    ],
    ids=lambda algorithm: algorithm.name,
)
def test_several_choices_are_learned_and_come_back_as_labels(algorithm):
    random = np.random.default_rng(0)
    side, gear = random.integers(2, size=600), random.choice([1, 4, 9], 600)
    lamp = random.choice(["off", "on"], 600)
    reward = 1.0 * (gear == np.where(side, 9, 1)) + (lamp == np.where(side, "off", "on"))
    log = {"obs": 1.0 * side, "action_gear": gear, "action_lamp": lamp, "reward": reward}
    data = OfflineData(log, one_step=True)
    assert str(data.spec.actions) == "multi-discrete, 3 x 2 choices"
    assert "the rarest value of action_lamp" in "\n".join(inspection_lines(data))
    policy = policy_from(data, algorithm, 200)
    assert policy.act([[0], [1]]).tolist() == [[1, "on"], [9, "off"]]
    every = [[g, state] for g in (1, 4, 9) for state in ("off", "on")]
    assert np.exp(policy.log_prob([[0]] * 6, every)).sum() == pytest.approx(1)
    assert policy.log_prob([0], [2, "on"]) == -np.inf


def test_mixed_logs_join_each_choices_labels():
    first, second = (
        {"obs": np.array([number]), "action": np.array([action]), "reward": np.ones(1)}
        for number, action in ((0.0, [7, 1]), (1.0, [3, 1]))
    )
    data = OfflineData([Log(first), Log(second)], one_step=True)
    assert [part.labels for part in data.spec.actions.parts] == [(3, 7), (1,)]
    assert streamed(data)["action"].tolist() == [[1, 0], [0, 0]]


def test_many_whole_numbers_beside_a_choice_are_pointed_out():
    log = pa.table({"obs": np.arange(80.0), "drug": ["a", "b"] * 40, "mg": np.arange(100, 180)})
    options = {"one_step": True, "columns": {"action": "drug,mg"}}
    assert "--categorical drug" in " ".join(OfflineData(log, **options).warnings)
    assert OfflineData(log, categorical="drug", **options).spec.actions.amounts == [1]
