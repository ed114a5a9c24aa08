"""What a run remembers of how its log was read."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from offbeat import OfflineData, OfflinePreLearner, Trainer
from offbeat.training.config.job import Job
from tests.datasets.logs import run, write_parquet

QUICK = "--updates", 5, "--set", "algo.hidden=[8]", "--set", "mlflow.enabled=false"


def offers(path, seed):
    random = np.random.default_rng(seed)
    log = {"age": random.normal(size=200), "offer": random.integers(2, size=200)}
    return write_parquet(path, log | {"cost": np.full(200, 2.0), "fee": np.full(200, 3.0)})


@pytest.fixture
def trained(tmp_path):
    flags = "--column", "obs=older", "--column", "action=offer", "--column", "reward=-cost"
    flags += "--derive", "older=age + 1", "--where", "age > -1", "--one-step"
    run(
        "train",
        offers(tmp_path / "a.parquet", 0),
        "--algo",
        "bc",
        *QUICK,
        *flags,
        "--out",
        tmp_path / "run",
    )
    return tmp_path / "run"


def judged(*arguments):
    return json.loads(run("evaluate", *arguments, "--fqe-updates", 5, "--json"))


def test_another_log_is_read_with_the_runs_options_and_a_flag_changes_only_its_own(trained):
    other = offers(trained.with_name("b.parquet"), 1)
    kept = int((pq.read_table(other)["age"].to_numpy() > -1).sum())
    outcome = judged(trained, "--data", other)
    assert (outcome["logged"]["value"], outcome["episodes"]) == (-2, kept)
    assert judged(trained, "--data", other, "--column", "reward=fee")["logged"]["value"] == 3


def test_a_log_with_the_usual_names_needs_none_of_them(trained):
    log = {"obs": np.arange(50.0), "action": np.arange(50) % 2, "reward": np.full(50, 4.0)}
    outcome = judged(
        trained, "--data", write_parquet(trained.with_name("c.parquet"), log), "--one-step"
    )
    assert outcome["logged"]["value"] == 4
    assert any("without the run's data options" in each for each in outcome["reasons"])


def test_predict_takes_the_raw_columns_and_scores_every_row(trained):
    table = write_parquet(trained.with_name("d.parquet"), {"age": [-5.0, 1.0]})
    run("predict", trained, table, "--out", trained.with_name("out.parquet"))
    assert len(pq.read_table(trained.with_name("out.parquet"))["predicted_action"]) == 2


def test_another_algorithm_than_the_files_names_the_clash(tmp_path, log):
    (tmp_path / "job.yaml").write_text(f"data: {log}\nalgo: {{name: iql, expectile: 0.9}}")
    with pytest.raises(ValueError, match=r"--algo bc clashes with .* iql and sets algo.expectile"):
        run("train", "--config", tmp_path / "job.yaml", "--algo", "bc")


def test_a_run_of_the_first_release_resumes_on_its_own_reading_and_scalers(make_job, tmp_path):
    obs = np.append(np.linspace(1, 2, 99), 1e6)
    log = {"obs": obs, "action": np.arange(100) % 2, "reward": obs * 0 + 1, "not_done": obs > 1.02}
    settings = {"data": str(write_parquet(tmp_path / "old.parquet", log)), "resume": True}
    first = Trainer(make_job(**settings, updates=10, data__rules=1))
    first.fit()
    stored = yaml.safe_load((tmp_path / "run/job.yaml").read_text())
    del stored["data"]["rules"]
    (tmp_path / "run/job.yaml").write_text(yaml.safe_dump(stored))
    for job in (
        make_job(**settings, updates=20),
        Job.from_yaml(tmp_path / "run/job.yaml", settings),
    ):
        later = Trainer(job.model_copy(update={"updates": 30}))
        assert later.fit()["data_digest"] == first.result["data_digest"]
        assert later.policy().scalers == first.policy().scalers
    assert Trainer(make_job("new", **settings)).fit()["data_digest"] != first.result["data_digest"]


def test_a_run_on_a_converted_store_remembers_the_stores_options(tmp_path):
    flags = "--column", "obs=age", "--column", "action=offer", "--derive", "reward=fee - cost"
    log = offers(tmp_path / "a.parquet", 0)
    run("convert", log, tmp_path / "store", *flags, "--one-step")
    run("train", tmp_path / "store", "--algo", "bc", *QUICK, "--out", tmp_path / "run")
    for data in (log, tmp_path / "store"):
        assert judged(tmp_path / "run", "--data", data)["logged"]["value"] == 1


def test_pieces_that_a_filter_leaves_are_held_out_together_and_set_no_horizon(tmp_path):
    random = np.random.default_rng(0)
    log = {"episode": np.arange(800) // 20, "obs": np.arange(800.0), "action": np.arange(800) % 2}
    log |= {"reward": np.ones(800), "ok": random.random(800) > 0.12}
    path = write_parquet(tmp_path / "log.parquet", log)

    def held_out(**options):
        data = OfflineData(path, holdout=0.3, **options)
        prelearner = OfflinePreLearner(data.spec, [])
        [[batch]] = data.sample(data.held_out_transitions, prelearner=prelearner, held_out=True)
        return set(batch["obs"][:, 0] // 20)

    assert held_out(where="ok") == held_out()
    with pytest.raises(ValueError, match="Say how many steps count with --horizon"):
        judged("uniform", "--data", path, "--where", "ok")
    outcome = judged("uniform", "--data", path, "--where", "ok", "--horizon", 3)
    assert any("are pieces that begin" in each for each in outcome["warnings"])


def test_a_run_of_the_first_release_keeps_its_reading_only_for_its_own_log(tmp_path):
    log = {"obs": np.arange(90.0), "action": np.arange(90) % 2, "reward": np.ones(90)}
    log |= {"not_done": np.arange(90) % 3 < 2, "truncated": np.arange(90) % 9 == 8}
    own, other = (write_parquet(tmp_path / name, log) for name in ("a.parquet", "b.parquet"))
    run("train", own, "--algo", "bc", *QUICK, "--set", "data.rules=1", "--out", tmp_path / "run")
    assert judged(tmp_path / "run", "--data", other)["episodes"] == 30
    outcome = judged(tmp_path / "run", "--data", own)
    assert outcome["episodes"] == 10
    assert any("as release 0.1.0 read it" in each for each in outcome["reasons"])
