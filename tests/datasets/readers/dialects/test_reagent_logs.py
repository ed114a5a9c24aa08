"""Whole ReAgent logs, in each form that its pipeline leaves them in."""

import random

import pyarrow as pa
import pyarrow.feather as feather
import pytest

from offbeat.datasets.storage.store import read_shard
from tests.datasets.logs import prepared, refusal, transitions, write_jsonl, write_parquet

FEATURES = pa.map_(pa.int64(), pa.float64())
LENGTHS = (3, 5, 2, 4)


def steps(names=("down", "stay", "up"), seed=0, restricted=False, marks_ends=True):
    """Episodes that pay 1 at their end. Without names, the actions are continuous."""
    draw, rows = random.Random(seed), []
    for episode, length in enumerate(LENGTHS):
        for step in range(length):
            is_last = step == length - 1
            possible = draw.sample(names, 2) if restricted else list(names)
            rows.append(
                {
                    "mdp_id": f"m{episode}",
                    "sequence_number": step,
                    "state_features": {1: float(episode), 2: float(step)},
                    "action": draw.choice(possible) if names else {7: draw.random()},
                    "reward": float(is_last),
                    "possible_actions": [] if is_last and marks_ends else possible,
                }
            )
    return rows


def timeline(rows):
    nothing = {"state_features": {}, "action": type(rows[0]["action"])(), "possible_actions": []}
    joined = []
    for row, later in zip(rows, [*rows[1:], {}], strict=True):
        later = later if later.get("mdp_id") == row["mdp_id"] else nothing
        joined.append(
            row
            | {"next_state_features": later["state_features"], "next_action": later["action"]}
            | {"possible_next_actions": later["possible_actions"]}
        )
    random.Random(0).shuffle(joined)
    return joined


def written(path, rows, kind="json"):
    if kind == "json":
        return write_jsonl(path, rows)
    columns = {
        name: pa.array([row[name] for row in rows], FEATURES if isinstance(cell, dict) else None)
        for name, cell in rows[0].items()
    }
    if kind == "parquet":
        return write_parquet(path, columns)
    feather.write_feather(pa.table(columns), path)
    return path


@pytest.mark.parametrize("kind", ["json", "parquet", "arrow"])
@pytest.mark.parametrize(
    "how", [{}, {"marks_ends": False}, {"names": ()}, {"restricted": True}], ids=str
)
def test_the_timeline_step_changes_no_transition(tmp_path, kind, how):
    rows = steps(**how)
    before = prepared(written(tmp_path / "before", rows, kind))
    after = prepared(written(tmp_path / "after", timeline(rows), kind))
    found = transitions(before)
    assert found == transitions(after)
    assert [(reward, ends) for _, _, reward, _, ends in found] == [
        (row["reward"], row["reward"] == 1) for row in rows
    ]
    assert before.manifest.warnings == after.manifest.warnings == ()


@pytest.mark.parametrize(
    ("options", "marks_ends", "terminated"),
    [
        ({"episode_end": "truncated"}, False, 0),
        ({"episode_end": "truncated"}, True, 4),
        ({"time_limit": 5}, False, 3),
        ({"rules": 1}, True, 0),
    ],
)
def test_options_decide_the_ends(tmp_path, options, marks_ends, terminated):
    store = prepared(written(tmp_path / "log", steps(marks_ends=marks_ends)), **options)
    assert store.manifest.accounting.terminated_episodes == terminated


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (("a", "b", "c"), ("a", "b", "c")),
        (("0", "1", "2"), (0, 1, 2)),
        (("1", "2", "10"), (1, 2, 10)),
    ],
)
def test_names_of_possible_actions_become_masks(tmp_path, names, labels):
    rows = steps(names, restricted=True)
    # The second file never mentions the last name.
    more = [
        row | {"mdp_id": "x" + row["mdp_id"], "state_features": {1: -1.0, 2: float(number)}}
        for number, row in enumerate(steps(names[:2]))
    ]
    store = prepared([written(tmp_path / "a", rows), written(tmp_path / "b", more)])
    assert store.manifest.actions.labels == labels
    shard = pa.concat_tables(map(read_shard, store.shards))
    by_obs = {tuple(row["state_features"].values()): row for row in rows + more}
    for row in shard.to_pylist():
        logged = by_obs[tuple(row["obs"])]
        assert names[row["action"]] == logged["action"]
        if logged["possible_actions"]:
            assert row["mask"] == [name in logged["possible_actions"] for name in names]


def test_an_action_that_its_row_does_not_list_is_named(tmp_path):
    rows = steps(restricted=True)
    rows[1] |= {"action": "up", "possible_actions": ["down"]}
    message = refusal(written(tmp_path / "log", rows))
    assert "row 1, column allowed_actions" in message
    assert "it forbids the action up" in message


def test_lists_that_rule_nothing_out_give_no_mask_until_asked(tmp_path):
    assert "mask" not in prepared(written(tmp_path / "free", steps())).manifest.columns
    later = [row | {"mdp_id": "x" + row["mdp_id"]} for row in steps(restricted=True)]
    paths = [tmp_path / "free", written(tmp_path / "later", later)]
    [warning] = prepared(paths).manifest.warnings
    assert warning.endswith("--column mask=allowed_actions.")
    assert prepared(paths, columns={"mask": "allowed_actions"}).manifest.warnings == ()


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_sparse_features_are_filled(tmp_path, kind):
    rows = steps()
    for row in rows[::3]:
        row["state_features"][9] = 0.5 + row["sequence_number"]
    before, after = (
        transitions(prepared(written(tmp_path / name, log, kind)))
        for name, log in (("before", rows), ("after", timeline(rows)))
    )
    assert before == after
    assert [len(obs) for obs, *_ in before] == [4] * len(rows)  # one marks the gaps


def test_an_empty_propensity_column_is_no_fault(tmp_path):
    rows = [row | {"action_probability": None} for row in steps()]
    manifest = prepared(written(tmp_path / "log", rows)).manifest
    assert (manifest.warnings, "propensity" in manifest.columns) == ((), False)


def test_parametric_actions_are_named(tmp_path):
    rows = [row | {"possible_actions": [{7: 0.5}, row["action"]]} for row in steps(names=())]
    [warning] = prepared(written(tmp_path / "dense", rows)).manifest.warnings
    assert "parametric actions" in warning
    rows[1]["action"] = {8: 1.0}
    assert "parametric actions" in refusal(written(tmp_path / "sparse", rows))
