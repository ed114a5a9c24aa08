"""What a release stored still opens, resumes and acts. tests/fixtures/README.md has its origin."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest

from offbeat import Job, OfflineData, Sweep, Trainer, export_policy, load_policy
from offbeat.errors import InputError
from offbeat.tracking.html.report import write_report
from offbeat.tracking.run_files import RunFiles
from tests.support import FIXTURES

EXPECTED = json.loads((FIXTURES / "released" / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "released", tmp_path / "stored")


def assert_acts(run, name):
    # Another processor rounds otherwise.
    np.testing.assert_allclose(load_policy(run).act(EXPECTED["obs"]), EXPECTED[name], atol=1e-5)


def test_the_store_holds_the_rows_of_its_log(stored):
    old, new = OfflineData(stored / "store"), OfflineData(stored / "log.parquet")
    assert (old.accounting, old.spec) == (new.accounting, new.spec)
    [found], [expected] = old.sample(90)[0], new.sample(90)[0]
    np.testing.assert_equal(found, expected)


def test_a_store_of_the_second_format_is_its_log_without_side_columns():
    store = FIXTURES / "formats/store-v2"
    old = OfflineData(store, keep="*", holdout=0.5)
    where = old.manifests[0].options.where
    new = OfflineData(FIXTURES / "released/log.parquet", keep="*", holdout=0.5, where=where)
    assert where and not old.manifests[0].kept
    assert (old.digest, old.spec) == (new.digest, new.spec)
    with pytest.raises(InputError, match="again with --keep reward"):
        OfflineData(store, keep="reward")


def test_a_store_of_the_third_format_is_its_log():
    old = OfflineData(FIXTURES / "formats/store-v3", holdout=0.5)
    new = OfflineData(FIXTURES / "released/log.parquet", holdout=0.5)
    assert (old.digest, old.spec) == (new.digest, new.spec)


def test_a_checkpoint_and_a_policy_act(stored):
    assert_acts(stored / "stopped/checkpoints/update-000000005", "middle")
    assert_acts(stored / "sweep/001-bc", "member")


def test_a_stopped_run_resumes_to_the_policy_that_the_release_reached(stored, caplog):
    own = {"out": stored / "stopped", "data": str(stored / "store"), "resume": True}
    assert Trainer(Job.from_yaml(stored / "stopped/job.yaml", own)).fit()["updates"] == 10
    assert "Resuming from update 5" in caplog.text
    assert_acts(stored / "stopped", "end")


def test_a_sweep_goes_on(stored):
    own = {"out": stored / "sweep", "data": str(stored / "store"), "resume": True, "updates": 8}
    own |= {"mlflow.enabled": False, "select": False}
    result = Sweep.from_yaml(stored / "sweep/sweep.yaml", own).run()
    assert [(each["status"], each["updates"]) for each in result["members"]] == [
        ("finished", 8)
    ] * 2
    assert [row["updates"] for row in RunFiles(stored / "sweep/000-bc").progress()] == [5, 8]


def test_the_records_are_read_and_reported(stored):
    for files in map(RunFiles, (stored / "sweep", stored / "sweep/000-bc")):
        assert files.link().run_id == json.loads((files.path / "mlflow.json").read_text())["run_id"]
        assert files.facts().datasets[0].accounting["transitions"] == 90
        assert files.evaluation()["verdict"] in ("better", "worse", "cannot_tell")
        write_report(files)
        assert "bc" in (files.path / "report.html").read_text()


def test_an_export_has_the_inputs_and_the_metadata_of_the_stored_one(stored):
    export_policy(load_policy(stored / "sweep/001-bc"), "onnx", stored / "new.onnx")
    metadata = []
    for name in ("policy.onnx", "new.onnx"):
        session = onnxruntime.InferenceSession(stored / name, providers=["CPUExecutionProvider"])
        [actions] = session.run(["action"], {"obs": np.float32(EXPECTED["obs"])})
        np.testing.assert_allclose(actions, EXPECTED["member"], atol=1e-5)
        metadata.append(json.loads(session.get_modelmeta().custom_metadata_map["offbeat"]))
    assert metadata[0] | {"written_by": ""} == metadata[1] | {"written_by": ""}


@pytest.mark.parametrize("version", [2, 3])
def test_a_policy_of_an_earlier_format_acts_and_is_stored_as_it_was(tmp_path, version):
    folder = FIXTURES / f"formats/policy-v{version}"
    policy, expected = load_policy(folder), json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose(policy.act(expected["obs"]), expected["actions"], atol=1e-5)
    policy.save(tmp_path / "policy")
    then, now = (
        json.loads((each / "policy/policy.json").read_text()) for each in (folder, tmp_path)
    )
    assert now["format_version"] == version
    assert now | {"written_by": ""} == then | {"written_by": ""}
