"""Layouts that are told by their columns, nested and negated names, and saving what was found."""

import json

import numpy as np
import pytest
import yaml

from offbeat import Job, OfflineData
from offbeat.core.offers import chosen
from offbeat.training.inputs import open_data
from tests.datasets.logs import (
    inspected,
    prepared,
    refusal,
    run,
    transitions,
    warnings_of,
    write_csv,
    write_jsonl,
    write_parquet,
)
from tests.datasets.offer_logs import columns_of

TWO_STEPS = [([1], 0, -5, [2], False), ([2], 1, -7, None, True)]


def events():
    return [
        {"who": {"id": "a", "left": at == 1}, "in": {"x": at + 1}, "out": {"arm": at, "cost": cost}}
        for at, cost in enumerate([5, 7])
    ]


@pytest.mark.parametrize("form", ["json", "parquet", "csv"])
def test_nested_and_negated_columns(tmp_path, form):
    path, rows = tmp_path / "log", events()
    if form == "json":
        write_jsonl(path, rows)
    elif form == "parquet":
        write_parquet(path, {name: [row[name] for row in rows] for name in rows[0]})
    else:
        write_csv(path, ["\t".join(map(json.dumps, row.values())) for row in rows], "who\tin\tout")
    columns = {"obs": "in.*", "action": "out.arm", "reward": "-out.cost"}
    store = prepared(path, columns=columns | {"episode": "who.id", "done": "WHO.left"})
    assert transitions(store) == TWO_STEPS
    assert store.manifest.ignored_columns == ()
    assert "Did you mean 'out.cost'" in refusal(path, columns=columns | {"reward": "-out.cots"})


def test_a_negated_column_keeps_its_faults_and_its_next_value_is_negated_too(tmp_path):
    header = "x,next_x,action,Cost,alive"
    path = write_csv(tmp_path / "log.csv", ["-1,-2,0,5,yes", "-2,-3,1,7,no"], header)
    columns = {"obs": "-x", "reward": "-cost", "terminated": "-alive"}
    assert transitions(prepared(path, columns=columns)) == TWO_STEPS
    assert "pass --column reward=-Cost" in warnings_of(path, columns={"obs": "x"})
    write_csv(path, ["-1,-2,0,5,yes", "-2,-3,1,high,no"], header)
    assert "row 1, column -Cost: 'high' is not a number" in refusal(path, columns=columns)


def test_a_derived_observation_needs_a_derived_next_one():
    log = {"obs_x": [1, 2], "next_obs_x": [2, 3], "action": [0, 1]}
    assert "but not next_obs_x" in refusal(log, derive={"obs_x": "2 * obs_x"})
    assert "next_obs_x is not read" in warnings_of(log, derive={"obs_y": "2 * obs_x"})


def test_vowpal_wabbits_multi_holds_the_candidates(tmp_path):
    def article(at):
        return {"_tag": f"t{at}", "j": [{"_title": "x"}, {"length": at}, {"Tags": {f"k{at}": 1}}]}

    rows = [
        {"_label_cost": -1, "_label_probability": 0.5, "_label_Action": 2, "a": [2, 1]}
        | {"c": {"age": at, "_multi": [article(at + 1), article(at)]}}
        for at in range(2)
    ]
    data = OfflineData(write_jsonl(tmp_path / "log.json", rows), ignore_features="j.Tags.k2")
    space, columns = data.spec.actions, columns_of(data)
    assert [field.name for field in space.fields] == ["j.length", "j.Tags.k1", "j.Tags.k0"]
    assert (space.first_position, space.id_name, space.gaps) == (1, None, (1, 2))
    assert chosen(columns["candidates"], columns["action"])[:, 0].tolist() == [0, 1]


def test_a_decision_log_of_vowpal_wabbit_whose_candidates_have_no_features(tmp_path):
    rows = [
        {"_label_cost": -at, "_label_probability": 0.5, "_label_Action": at + 1, "a": [at + 1, 2]}
        | {"c": {"U": [{"age": 30 + at, "_id": at}], "_multi": [{"_tag": "x"}, {"_tag": f"y{at}"}]}}
        for at in range(2)
    ]
    store = prepared(write_jsonl(tmp_path / "log.json", rows))
    assert transitions(store) == [([30], 1, 0, None, True), ([31], 2, 1, None, True)]
    assert "candidates in c._multi differ" in store.manifest.warnings[0]


def test_lerobots_frames_with_padding_flags_pictures_and_a_repeated_end(tmp_path):
    log = {
        "observation.state": [[1.0], [2.0]],
        "observation.state_is_pad": [False] * 2,
        "observation.images.top": [{"bytes": b"", "path": "a.png"}] * 2,
        "action": [0, 1],
        "action_is_pad": [False] * 2,
        "episode_index": [0, 0],
        "frame_index": [0, 1],
        "next.reward": [-5, -7],
        "next.done": [True, True],
    }
    store = prepared(write_parquet(tmp_path / "log.parquet", log))
    assert transitions(store) == TWO_STEPS
    assert "lacks observation.images.top" in store.manifest.warnings[0]


def test_a_users_option_overrides_a_layouts():
    later = {"observation": [2, 3], "reward": [-5, -7], "done": [False, True]}
    log = {"observation": [1, 2], "action": [0, 1], "reward": [0, -5], "next": later}
    log["terminated"] = [False, False]
    assert transitions(prepared(log)) == TWO_STEPS
    assert [each[2] for each in transitions(prepared(log, columns={"reward": "reward"}))] == [0, -5]


def test_a_saved_job_reads_the_log_as_inspect_did_with_nothing_left_to_settle(tmp_path):
    rows = ["1,0,5,2,1", "2,1,7,3,0", "9,1,1,8,1", "4,0,1,5,1", "5,1,2,6,1", "6,0,1,7,1"]
    path, saved = write_csv(tmp_path / "log.csv", rows, "s,a,cost,sp,not_done"), tmp_path / "j.yaml"
    flags = "--derive", "reward=-cost", "--where", "cost > 0"
    shown = run("inspect", path, *flags, "--save", saved)
    assert "Recognised   --column obs=s --column next_obs=sp --column terminated=-not_done" in shown
    assert "so the log is read with --chain split" in shown
    assert yaml.safe_load(saved.read_text())["data"]["chain"] == "split"
    data = open_data(Job.from_yaml(saved, {"algo": "bc"}))
    assert (data.digest, data.manifests[0].notes) == (inspected(path, *flags)["digest"], ())
    with pytest.raises(ValueError, match="File exists"):
        run("inspect", path, "--save", saved)


@pytest.mark.parametrize(
    ("flags", "is_warned"),
    [((), True), (("--raw-actions",), False), (("--normalized-actions",), False)],
)
def test_the_units_of_rllibs_continuous_actions_have_to_be_chosen(tmp_path, flags, is_warned):
    log = {"eps_id": [0, 0], "obs": [1, 2], "actions": [0.5, -0.2], "rewards": [1, 2]}
    found = inspected(write_parquet(tmp_path / "log.parquet", log), *flags)["warnings"]
    assert any("--normalized-actions" in each for each in found) == is_warned


def test_a_negated_truth_is_minus_one_as_a_reward():
    log = {"action": [0, 1], "failed": [True, False]}
    store = prepared(log, one_step=True, columns={"reward": "-failed"})
    assert sorted(each[2] for each in transitions(store)) == [-1, 0]


@pytest.mark.parametrize("agrees", [True, False])
def test_masks_that_disagree_with_terminals_name_ogbenchs_reading(tmp_path, agrees):
    obs, is_last = np.arange(41.0)[:, None], np.arange(40) % 20 == 19
    masks = 1.0 * (~is_last if agrees else np.arange(40) != 7)
    arrays = {"observations": obs[:-1], "next_observations": obs[1:], "actions": np.sin(obs[1:])}
    np.savez(log := tmp_path / "log.npz", **arrays, rewards=-masks, masks=masks, terminals=is_last)
    assert any("OGBench" in each for each in OfflineData(log).warnings) != agrees
    told = OfflineData(log, columns={"terminated": "-masks", "truncated": "terminals"})
    assert not any("OGBench" in each for each in told.warnings)
    assert told.accounting.terminated_episodes == (2 if agrees else 1)
