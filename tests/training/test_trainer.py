import json
import logging
import shutil
import socket

import numpy as np
import pytest

from offbeat import Callback, InputError, Job, Trainer, TrainingError, load_policy
from offbeat.learners.fast.kernels import library
from offbeat.tracking.run_files import ProgressFile
from tests.support import random_log, write_log


def column(job, name):
    return [float(row[name]) for row in ProgressFile(job.out / "progress.txt").rows()]


class Scripted(Callback):
    """Adds a metric, `score`, with the given values."""

    def __init__(self, *scores):
        self.scores, self.closed = scores, []

    def after_result(self, trainer, result):
        result["score"] = np.float32(self.scores[result["iteration"] - 1])

    def on_close(self, trainer):
        self.closed.append(trainer.status)


def test_a_job_leaves_a_whole_run_folder_that_repeats_it(make_job, tmp_path):
    job = make_job(updates=25, seed=3)
    result = Trainer(job).fit()
    visible = {each.name for each in job.out.iterdir() if not each.name.startswith(".")}
    assert visible == {
        "job.yaml",
        "progress.txt",
        "checkpoints",
        "policy",
        "result.json",
        "facts.json",
        "distributions.json",
        "report.html",
    }
    assert json.loads((job.out / "result.json").read_text()) == result
    assert (result["status"], result["updates"]) == ("finished", 25)
    assert column(job, "dataset_num_iters_trained") == [10, 10, 5]
    assert column(job, "dataset_num_iters_trained_lifetime") == [10, 20, 25]
    assert column(job, "dataset_num_passes_lifetime") == [1, 2, 2]
    assert load_policy(job.out).act(np.zeros(3)).shape == (2,)
    again = Job.from_yaml(job.out / "job.yaml", {"out": tmp_path / "again"})
    assert again.data_seed == 3
    assert Trainer(again).fit()["weights_sha256"] == result["weights_sha256"]


def test_weights_follow_the_seeds_and_not_the_iteration_length(make_job):
    variants = [
        {},
        {"dataset_num_iters_per_learner": 7},
        {"seed": 1, "data_seed": 0},
        {"data_seed": 1},
    ]
    jobs = [make_job(str(index), **variant) for index, variant in enumerate(variants)]
    plain, *others = (Trainer(job).fit()["weights_sha256"] for job in jobs)
    assert [other == plain for other in others] == [True, False, False]


def test_train_is_one_iteration_and_closing_publishes(make_job):
    job, callback = make_job(), Scripted(0, 0)
    with Trainer(job, [callback]) as trainer:
        assert [trainer.train()["updates"] for _ in "ab"] == [10, 20]
        expected = trainer.policy().act(np.ones(3))
    trainer.close()
    assert callback.closed == ["finished"]
    np.testing.assert_array_equal(load_policy(job.out).act(np.ones(3)), expected)
    with pytest.raises(InputError, match="its job has finished"):
        trainer.train()


def test_an_existing_folder_is_never_overwritten(make_job):
    job = make_job()
    job.out.mkdir()
    (job.out / "notes.txt").write_text("mine")
    for attempt in (job, make_job(resume=True)):
        with pytest.raises(InputError, match="never overwritten"):
            Trainer(attempt).fit()
    assert [each.name for each in job.out.iterdir()] == ["notes.txt"]


def test_two_jobs_cannot_write_one_folder(make_job):
    with Trainer(make_job()) as first:
        with pytest.raises(InputError, match="another job is already running"):
            Trainer(make_job(resume=True)).fit()
        assert first.fit()["updates"] == 40


def test_a_log_without_rewards_is_for_cloning_only_and_leaves_no_folder(make_job, tmp_path):
    columns = random_log([20])
    del columns["reward"]
    data = str(write_log(tmp_path / "bare.parquet", **columns))
    with pytest.raises(InputError, match=r"bare\.parquet: no reward column.*--column reward=NAME"):
        Trainer(make_job(data=data)).fit()
    assert not (tmp_path / "run").exists()
    assert Trainer(make_job(data=data, algo="bc")).fit()["logged_return_mean"] is None


@pytest.mark.parametrize(
    ("stop", "updates", "reason"),
    [
        ({"rows": 200}, 13, "rows"),
        ({"passes": 2}, 26, "passes"),
        ({"metric": "score", "at_least": 3}, 30, "threshold"),
        ({"metric": "score", "at_most": 0}, 40, "threshold"),
        ({"metric": "score", "patience": 2}, 50, "plateau"),
        ({"metric": "score", "patience": 2, "min_delta": 2.5}, 30, "plateau"),
        ({"metric": "score", "patience": 1, "mode": "min"}, 20, "plateau"),
    ],
)
def test_stop_rules(make_job, stop, updates, reason):
    result = Trainer(make_job(updates=None, stop=stop), [Scripted(1, 2, 3, 0, 3, 9)]).fit()
    assert (result["updates"], result["stopped_by"], result["status"]) == (
        updates,
        reason,
        "finished",
    )


def test_the_clock_stops_a_long_iteration(make_job):
    job = make_job(updates=None, dataset_num_iters_per_learner=10**9, stop__seconds=2)
    result = Trainer(job).fit()
    assert (result["stopped_by"], column(job, "updates")) == ("seconds", [result["updates"]])
    assert result["seconds"] >= 2


def test_an_iteration_lasts_its_minimum_rows_or_seconds(make_job):
    by_rows = make_job("rows", min_iteration_rows=250)
    Trainer(by_rows).fit()
    assert column(by_rows, "updates") == [16, 32, 40]
    with Trainer(make_job("seconds", updates=10**9, min_iteration_seconds=0.5)) as trainer:
        result = trainer.train()
    assert result["updates"] / result["updates_per_second"] >= 0.5


def test_a_mistyped_stop_metric_gets_a_suggestion(make_job):
    with pytest.raises(InputError, match="Did you mean 'actor_loss'"):
        Trainer(make_job(stop={"metric": "actr_loss", "patience": 1})).fit()


def test_divergence_keeps_the_last_good_checkpoint_and_publishes_no_policy(make_job):
    class Poison(Callback):
        def after_result(self, trainer, result):
            if result["iteration"] == 2:
                for adam in trainer.group.local.update.runners[0].optimisers.values():
                    adam.lr.fill_(1e30)

    job, callback = make_job(), Scripted(0, 0)
    with pytest.raises(TrainingError, match="non-finite"):
        Trainer(job, [Poison(), callback]).fit()
    result = json.loads((job.out / "result.json").read_text())
    assert (result["status"], result["updates"], callback.closed) == ("failed", 20, ["failed"])
    assert not (job.out / "policy").exists()
    assert np.isfinite(
        load_policy(job.out / "checkpoints" / "update-000000020").act(np.ones(3))
    ).all()


def test_a_q_that_the_rewards_cannot_give_is_warned_of_once(make_job, caplog):
    class Inflate(Callback):
        def after_setup(self, trainer):
            trainer.group.local.networks["critics"].body[-1].bias.data += 1e4

    Trainer(make_job("sound")).fit()
    assert "rewards allow" not in caplog.text
    Trainer(make_job("inflated"), [Inflate()]).fit()
    assert caplog.text.count("outside the range that the rewards allow") == 1


def test_mlflow_gets_params_metrics_and_the_dataset_and_a_resume_continues_the_run(make_job):
    first = Trainer(make_job(updates=20, mlflow__enabled=True)).fit()
    result = Trainer(make_job(updates=30, mlflow__enabled=True, resume=True)).fit()
    from mlflow import MlflowClient

    client = MlflowClient(result["mlflow_tracking_uri"])
    run = client.get_run(first["mlflow_run_id"])
    assert (result["mlflow_run_id"], run.info.status) == (run.info.run_id, "FINISHED")
    assert (run.data.params["algo.expectile"], run.data.params["updates"]) == ("0.7", "20")
    assert run.data.tags["resumed.updates"] == "30"
    history = client.get_metric_history(run.info.run_id, "critic_loss")
    assert [point.step for point in history] == [10, 20, 30]
    assert history[-1].value == pytest.approx(result["metrics"]["critic_loss"])
    [dataset] = (each.dataset for each in run.inputs.dataset_inputs)
    assert (dataset.name, dataset.digest) == ("log.parquet", result["data_digest"][:32])
    assert json.loads(dataset.profile)["transitions"] == 200
    assert "report.html" in [each.path for each in client.list_artifacts(run.info.run_id)]
    assert run.data.tags["version.torch"].startswith("2.")
    assert 0 < run.data.metrics["system/system_memory_usage_percentage"] < 100
    assert result["mlflow_model_uri"] != first["mlflow_model_uri"]


def test_a_dead_tracking_server_costs_a_warning_and_not_the_run(make_job, caplog):
    with socket.socket() as unanswered, caplog.at_level(logging.WARNING):
        unanswered.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        result = Trainer(make_job(mlflow={"tracking_uri": uri})).fit()
    assert (result["status"], result["mlflow_run_id"]) == ("finished", None)
    assert caplog.text.count(f"MLflow at {uri} misses") == 1


@pytest.mark.skipif(not (library.load() and shutil.which("g++")), reason="it needs compilers")
@pytest.mark.parametrize(
    ("compiler", "settings", "chosen"),
    [
        ("cc", {"updates": 200_000}, (True, False)),
        ("cc", {"updates": 200_000, "kernels": False}, (False, 50_000)),
        ("false", {"updates": 199_999}, (False, False)),
    ],
)
def test_the_job_file_records_which_fast_paths_the_rules_chose(
    make_job, monkeypatch, compiler, settings, chosen
):
    monkeypatch.setenv("CC", compiler)
    with Trainer(job := make_job(**settings)):
        stored = Job.from_yaml(job.out / "job.yaml", {"resume": True})
    assert (stored.kernels, stored.compile) == chosen
