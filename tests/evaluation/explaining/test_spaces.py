import numpy as np
import pyarrow as pa
import pytest

from offbeat import Trainer, explain
from tests.evaluation.explaining.logs import importance_of, leaves_of, on_fresh_rows, ward_log
from tests.support import random_log, write_log

RANDOM = np.random.default_rng


def test_several_choices(tmp_path):
    others = {"drug": RANDOM(1).choice(["a", "b"], 900), "days": RANDOM(2).integers(1, 4, 900)}
    log, options = ward_log(tmp_path, 900, **others)
    options["columns"]["action"] = "drug,days"
    rule = "rule:(if(smokes, 'a', 'b'), if(age > 50, 3, 1))"
    found = explain(rule, log, **options)
    assert on_fresh_rows(found["rule"]) == on_fresh_rows(rule)
    assert "drug = a, days = 3" in found["text"]
    assert {each["part"] for each in found["departures"]["changes"]} == {"drug", "days"}


@pytest.mark.parametrize("normalized", [False, True])
def test_amounts_are_recovered_in_the_logs_units(tmp_path, normalized):
    action = RANDOM(1).uniform([-1, 0], [1, 1 if normalized else 900], (900, 2))
    log, options = ward_log(tmp_path, 900, action=action)
    rule = "rule:[if(smokes, -0.125, 0.7), if(age > 50, 0.9, 0.3)]"
    found = explain(rule, log, normalized_actions=normalized, **options)
    assert on_fresh_rows(found["rule"]) == on_fresh_rows(rule)
    assert (found["measure"], found["fidelity"]) == ("r2", 1)
    shift = found["departures"]["shifts"][1]
    assert shift["part"] == "action[2]"
    assert shift["shift"] == pytest.approx(0.62 - action[:, 1].mean(), abs=0.03)


def test_a_slope_gets_the_r2_and_error_of_its_staircase(tmp_path):
    log, options = ward_log(tmp_path, action=RANDOM(1).uniform(0, 1001, (3000, 2)))
    found = explain("rule:[100 * severity, 5]", log, depth=2, **options)
    slope, flat = found["parts"]
    assert slope["fidelity"] == pytest.approx(1 - 1 / 16, abs=0.01)
    assert slope["typical_error"] == pytest.approx(1000 / 16, rel=0.08)
    assert (flat["fidelity"], flat["typical_error"]) == (1, 0)
    assert len(leaves_of(found["tree"])) == 4


def test_a_masked_policy_is_imitated_as_it_acts(tmp_path, make_job):
    columns = random_log([5] * 120, discrete=True)
    mask = RANDOM(1).random((600, 3)) < 0.6
    mask[np.arange(600), columns["action"]] = True
    del columns["next_obs"]
    log = write_log(tmp_path / "masked.parquet", **columns, action_mask=mask)
    Trainer(job := make_job(data=str(log), algo="bc")).fit()
    found = explain(job.out, log)
    assert "cannot see which actions are allowed" in found["notes"][0]
    assert " 0.0% of" not in found["notes"][0]
    assert found["fidelity"] < 0.85


def test_history_and_images_are_said_to_be_out_of_a_rules_sight(tmp_path, make_job):
    columns = random_log([6] * 40, discrete=True)
    del columns["next_obs"]
    camera = RANDOM(1).integers(256, size=(240, 8, 8), dtype=np.uint8)
    np.savez(log := tmp_path / "seen.npz", **columns, camera=camera)
    settings = {"data": {"source": str(log), "columns": {"obs": "obs,camera"}}}
    Trainer(job := make_job(algo="bc", prelearner__history=3, **settings)).fit()
    found = explain(job.out, log)
    assert "last 3 observations" in found["notes"][0]
    assert "images (camera)" in found["notes"][1]
    assert set(importance_of(found)) == {"obs[1]", "obs[2]", "obs[3]", "camera"}


def test_a_log_without_context(tmp_path):
    log = write_log(tmp_path / "log.parquet", action=np.arange(90) % 3, reward=np.ones(90))
    found = explain("always:2", log, one_step=True)
    assert (found["rule"], found["importance"]) == ("rule:2", [])
    assert found["departures"]["share"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("nested", [False, True])
def test_a_choice_with_an_amount(tmp_path, nested):
    parts = {"drug": RANDOM(1).choice(["it's a", "b"], 900), "dose": RANDOM(2).uniform(0, 50, 900)}
    columns = {"action": pa.table(parts).to_struct_array()} if nested else parts
    log, options = ward_log(tmp_path, 900, **columns)
    options["columns"]["action"] = "action" if nested else "drug,dose"
    rule = "rule:if(smokes, ('it''s a', 12.5), if(age > 50, ('b', 40), ('b', 3)))"
    found = explain(rule, log, **options)
    assert (found["measure"], found["fidelity"]) == ("mixed", 1)
    assert on_fresh_rows(found["rule"]) == on_fresh_rows(rule)
    prefix = "action." * nested
    assert {f"{prefix}drug": "b", f"{prefix}dose": 40} in [
        leaf["values"] for leaf in leaves_of(found["tree"])
    ]
    assert found["departures"]["changes"] and found["departures"]["shifts"]


def test_the_tree_shows_a_policy_within_its_bounds_and_without_its_max_change(tmp_path, make_job):
    level = RANDOM(0).uniform(-1, 1, 600)
    columns = {"episode_id": np.arange(600) // 20, "obs": level, "valve": 10.0 * level}
    log = write_log(tmp_path / "plant.parquet", **columns)
    data = {"source": str(log), "columns": {"action": "valve"}}
    limits = {"valve": {"max": 2, "max_change": 0.5}}
    Trainer(job := make_job(data=data, algo="bc", algo__lr=0.01, actions=limits)).fit()
    found = explain(job.out, log)
    assert found["fidelity"] > 0.9
    assert max(leaf["values"]["valve"] for leaf in leaves_of(found["tree"])) <= 2
    assert "max_change applies on top" in found["notes"][0]
    assert found["departures"]["shifts"][0]["typical_change"] > 4
