"""Stopping a real job, and carrying on."""

import os
import signal
import subprocess
import sys
import time

import pytest

from benchmarks.support.harness import RunningJob, titled
from offbeat import Job, Trainer
from tests.support import child_environment, random_log, write_log

slow = pytest.mark.slow


@pytest.fixture
def config(tmp_path):
    def write(engine="ray", **settings):
        settings["engine"] = engine
        log = write_log(tmp_path / "log.parquet", **random_log([50] * 200))
        job = Job(data=log, algo={"name": "marwil", "hidden": [16]}, batch_size=8, **settings)
        (tmp_path / "job.yaml").write_text(job.to_yaml())
        return "--config", tmp_path / "job.yaml", "--resume"

    return write


def mlflow_runs():
    from mlflow import MlflowClient

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    return client.search_runs([client.get_experiment_by_name("offbeat").experiment_id])


@slow
@pytest.mark.parametrize(
    ("engine", "learners", "window_rows"),
    [("local", 0, 2000), ("ray", 0, None), ("ray", 0, 2000), ("ray", 2, None), ("ray", 2, 1000)],
)
def test_sigterm_then_sigkill_then_resume_ends_on_the_same_weights(
    tmp_path, config, engine, learners, window_rows
):
    updates = 1000 if learners else 2000
    settings = {"updates": updates, "dataset_num_iters_per_learner": 100}
    arguments, out = (
        config(engine, learners=learners, window_rows=window_rows, **settings),
        tmp_path / "run",
    )
    with RunningJob(*arguments, out=out) as job:
        job.wait_until(job.checkpoints, pause=0.01)
        job.process.terminate()
        assert job.wait(15) == 143, job.output
        assert job.leftovers() == []
        assert "SIGTERM received" not in job.output  # Ray's handler, which aborts after 3 s
        assert [run.info.status for run in mlflow_runs()] == ["KILLED"]
        stopped = job.result
        assert job.checkpoints()[-1].name == f"update-{stopped['updates']:09d}"
    with RunningJob(*arguments, out=out) as job:
        job.wait_until(
            lambda: int(job.rows()[-1]["updates"]) > stopped["updates"] + 200, pause=0.01
        )
        job.process.kill()
        assert job.wait() == -signal.SIGKILL
        assert job.leftovers(grace=5) == []
    with RunningJob("--resume", out=out) as job:
        assert job.wait() == 0, job.output

    whole = Job.from_yaml(arguments[1], {"out": tmp_path / "whole", "mlflow.enabled": False})
    assert job.result["weights_sha256"] == Trainer(whole).fit()["weights_sha256"]
    assert [int(row["updates"]) for row in job.rows()] == list(range(100, updates + 1, 100))
    [run] = mlflow_runs()
    assert (run.info.run_id, run.info.status) == (stopped["mlflow_run_id"], "FINISHED")


@slow
@pytest.mark.parametrize(
    ("number", "learners"), [(signal.SIGINT, 0), (signal.SIGINT, 2), (signal.SIGTERM, 2)]
)
def test_a_signal_to_the_whole_group_checkpoints_in_a_long_iteration(
    tmp_path, config, number, learners
):
    arguments = config(learners=learners, updates=10**9, dataset_num_iters_per_learner=10**9)
    with RunningJob(*arguments, out=tmp_path / "run") as job:
        job.wait_until((job.out / "mlflow.json").exists)
        time.sleep(3)
        os.killpg(job.process.pid, number)
        assert job.wait(15) == 128 + number, job.output
        assert job.leftovers() == []
    assert job.result["updates"] > 0
    assert job.result["stopped_by"] == number.name
    assert [each.name for each in job.checkpoints()] == [f"update-{job.result['updates']:09d}"]
    assert "Traceback" not in job.output


@slow
@pytest.mark.parametrize("signals", [1, 2])
def test_a_frozen_learner_does_not_hold_up_the_exit(tmp_path, config, signals):
    arguments = config(learners=1, updates=10**9)
    with RunningJob(*arguments, out=tmp_path / "run") as job:
        job.wait_until(job.checkpoints)
        titled(job.descendants(), "ray::LearnerWorker")[0].suspend()
        for _ in range(signals):
            time.sleep(1)
            job.process.terminate()
        assert job.wait(15 if signals == 1 else 2) == 143, job.output
        assert job.leftovers(grace=0 if signals == 1 else 5) == []


@pytest.mark.slow
def test_a_signal_while_learners_start_exits_cleanly(tmp_path, config):
    with RunningJob(*config(learners=1), out=tmp_path / "run") as job:
        job.wait_until(lambda: "Actions" in job.output)
        time.sleep(0.5)
        job.process.terminate()
        assert job.wait(15) == 143, job.output
        assert job.leftovers() == []
    assert "Restart" not in job.output
    assert "Traceback" not in job.output


@slow
def test_a_trainer_that_is_never_closed_is_cleaned_up_at_exit(tmp_path, config):
    script = "import offbeat; offbeat.Trainer(offbeat.Job.from_yaml('job.yaml')).train()"
    config(out=tmp_path / "run", checkpoint={"every": 100})
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=child_environment(), check=True
    )
    assert (tmp_path / "run" / "checkpoints" / "update-000000500").is_dir()
    assert [run.info.status for run in mlflow_runs()] == ["KILLED"]
