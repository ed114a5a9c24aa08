import json
import os
import resource
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from offbeat import Callback, InputError, Job, Trainer, TrainingError, load_policy
from offbeat.algos import ALGORITHMS
from offbeat.cli.main import cli
from offbeat.datasets.storage.places import Place
from offbeat.learners.fast.kernels import library
from offbeat.training.saving import checkpoints
from offbeat.training.saving.checkpoints import CheckpointFolder, read_checkpoint
from tests.support import random_log, write_log
from tests.training.test_trainer import Scripted, column


def saved_updates(job):
    return CheckpointFolder(Place.parse(job.out / "checkpoints")).updates()


def interrupt(job, iterations, callbacks=()):
    trainer = Trainer(job, callbacks)
    for _ in range(iterations):
        trainer.train()
    trainer.close(KeyboardInterrupt())


@pytest.mark.parametrize(
    ("name", "window_rows"),
    [*((name, None) for name in ALGORITHMS if name not in ("bcq", "spibb")), ("marwil", 96)],
)
def test_a_resumed_job_ends_on_the_same_weights(make_job, name, window_rows):
    settings = {"algo": name, "window_rows": window_rows, "updates": 30}
    whole, broken = make_job("whole", **settings), make_job(resume=True, **settings)
    expected = Trainer(whole).fit()
    interrupt(broken, 2)
    assert json.loads((broken.out / "result.json").read_text())["status"] == "stopped"
    assert not (broken.out / "policy").exists()
    assert Trainer(broken).fit()["weights_sha256"] == expected["weights_sha256"]
    for metric in ("updates", "actor_loss", "num_rows_trained_lifetime", "dataset_num_passes"):
        assert column(broken, metric) == pytest.approx(column(whole, metric))


def test_resuming_a_finished_job_changes_nothing(make_job):
    job = make_job(resume=True)
    first, second = Trainer(job).fit(), Trainer(job).fit()
    assert second["weights_sha256"] == first["weights_sha256"]
    assert (second["status"], column(job, "updates")) == ("finished", [10, 20, 30, 40])


def test_checkpoints_are_written_behind_the_learner_and_keep_to_their_share(make_job, monkeypatch):
    writers, write = [], checkpoints._write

    def slowly(*arguments):
        writers.append(threading.current_thread() is threading.main_thread())
        time.sleep(0.2)
        write(*arguments)

    monkeypatch.setattr(checkpoints, "_write", slowly)
    Trainer(job := make_job(checkpoint__keep=9)).fit()
    assert (writers, saved_updates(job)) == ([False, False, False, True], [40, 30, 20, 10])
    monkeypatch.setattr(checkpoints, "_FREE_SECONDS", 0.15)
    Trainer(job := make_job("thrifty", checkpoint={"keep": 9, "most_share": 0.001})).fit()
    assert saved_updates(job) == [40, 10]


def test_a_setting_that_an_algorithm_fixes_cannot_change(make_job):
    interrupt(make_job(algo__name="td3bc"), 1)
    with pytest.raises(InputError, match=r"other networks or data: algo\.critic_norm was False"):
        Trainer(make_job(algo__name="td3bc", algo__critic_norm=True, resume=True)).fit()


def test_the_last_few_and_the_best_are_kept(make_job):
    job = make_job(updates=70, checkpoint={"every": 2, "keep": 2, "best": "score"})
    result = Trainer(job, [Scripted(1, 2, 9, 3, 4, 5, 6)]).fit()
    assert saved_updates(job) == [70, 60, 30]
    assert Path(result["best_checkpoint"]).name == "update-000000030"


def test_callback_and_plateau_state_survive_a_resume(make_job):
    class Counting(Callback):
        seen = 0

        def after_result(self, trainer, result):
            self.seen += 1

        def get_state(self):
            return {"seen": self.seen}

        def set_state(self, state):
            self.seen = state["seen"]

    job = make_job(updates=100, resume=True, stop={"metric": "score", "patience": 3})
    interrupt(job, 3, [Counting(), Scripted(5, 1, 1)])
    counting = Counting()
    assert Trainer(job, [counting, Scripted(5, 1, 1, 1, 1, 1, 1)]).fit()["updates"] == 40
    assert counting.seen == 4


@pytest.mark.parametrize("file", ["tensors.safetensors", "state.json", "policy.json", "SHA256SUMS"])
def test_a_damaged_checkpoint_is_skipped_with_a_warning(make_job, caplog, file):
    job = make_job(resume=True)
    expected = Trainer(job).fit()["weights_sha256"]
    damaged = job.out / "checkpoints" / "update-000000040" / file
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert Trainer(job).fit()["weights_sha256"] == expected
    assert caplog.text.count("Skipping a damaged checkpoint") == 1
    assert "update-000000040" in caplog.text
    assert column(job, "updates") == [10, 20, 30, 40]
    assert read_checkpoint(Place.parse(damaged.parent)).learner.weights_sha256() == expected


def test_changed_data_or_networks_are_refused_and_nothing_is_lost(make_job, log):
    interrupt(make_job(), 1)
    before = (make_job().out / "job.yaml").read_text()
    for overrides, message in [
        ({"algo__hidden": [8]}, r"algo.hidden was \[16\] and is now \[8\]"),
        ({"algo": "marwil"}, "algo.name was iql and is now marwil"),
        ({"holdout": 0.3}, "holdout was 0.0 and is now 0.3"),
    ]:
        with pytest.raises(InputError, match=message):
            Trainer(make_job(resume=True, **overrides)).fit()
    write_log(log, **random_log([20] * 10, seed=1))
    with pytest.raises(InputError, match="the data has changed"):
        Trainer(make_job(resume=True)).fit()
    assert (saved_updates(make_job()), (make_job().out / "job.yaml").read_text()) == ([10], before)


def test_a_moved_log_and_a_new_learning_rate_are_accepted(make_job, log, caplog):
    interrupt(make_job(), 1)
    moved = str(log.rename(log.with_name("moved.parquet")))
    assert Trainer(make_job(resume=True, data=moved, algo__critic_lr=0.01)).fit()["updates"] == 40
    assert "algo.critic_lr was 0.0003 and is now 0.01" in caplog.text


def test_a_failed_write_never_damages_the_previous_checkpoint(make_job):
    job, limits = (
        make_job(resume=True, algo__hidden=[256, 256]),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    trainer = Trainer(job)
    trainer.train()
    expected = trainer.group.weights_sha256()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))  # writes fail as on a full disk
    try:
        with pytest.raises(TrainingError, match="Cannot write a checkpoint"):
            trainer.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    [kept] = (job.out / "checkpoints").iterdir()
    assert read_checkpoint(Place.parse(kept)).learner.weights_sha256() == expected
    assert Trainer(job).fit()["updates"] == 40


def test_a_checkpoint_is_written_where_a_folder_cannot_be_opened(make_job, monkeypatch):
    def as_on_windows(path, flags):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(checkpoints, "os", SimpleNamespace(**vars(os) | {"open": as_on_windows}))
    with pytest.raises(TrainingError, match="Cannot write a checkpoint"):
        Trainer(make_job("posix")).fit()
    monkeypatch.setattr(checkpoints, "sys", SimpleNamespace(platform="win32"))
    Trainer(job := make_job()).fit()
    assert saved_updates(job) == [40, 30, 20]


def test_a_resumed_run_keeps_its_windows_until_they_or_the_budget_are_changed(make_job):
    def window_rows(**settings):
        with Trainer(make_job(resume=True, engine="local", **settings)) as trainer:
            trainer.train()
            return trainer.job.window_rows

    assert window_rows(memory_budget=4800, window_rows=30) == 30
    assert window_rows(memory_budget=4800) == 30
    assert window_rows(memory_budget=4800, window_rows=40) == 40
    assert window_rows(memory_budget=9600) == 100  # two windows of rows of 48 bytes
    stored = ["train", "--out", str(make_job().out), "--resume", "--set", "memory_budget=19200"]
    assert CliRunner().invoke(cli, stored).exit_code == 0
    assert Job.from_yaml(make_job().out / "job.yaml").window_rows == 200


def test_checkpoints_kept_elsewhere_outlive_the_run_folder(make_job, tmp_path):
    job = make_job(resume=True, checkpoint__folder=tmp_path / "shared")
    interrupt(job, 2)
    shutil.rmtree(job.out)
    assert (
        Trainer(job).fit()["weights_sha256"] == Trainer(make_job("whole")).fit()["weights_sha256"]
    )
    assert column(job, "updates") == [30, 40]
    with pytest.raises(InputError, match="holds another job's checkpoints"):
        Trainer(make_job("other", checkpoint__folder=tmp_path / "shared")).fit()


@pytest.mark.parametrize("earlier_algo", ["iql", "bc"])
def test_init_from_takes_weights_and_scalers_to_new_data(make_job, tmp_path, earlier_algo):
    earlier = make_job("earlier", algo=earlier_algo)
    Trainer(earlier).fit()
    columns = random_log([30] * 4, seed=1)
    shifted = columns | {"obs": columns["obs"] + 50, "next_obs": columns["next_obs"] + 50}
    new = {"data": str(write_log(tmp_path / "new.parquet", **shifted)), "init_from": earlier.out}
    old_policy, obs = load_policy(earlier.out), shifted["obs"]
    with Trainer(make_job("whole", **new)) as trainer:
        np.testing.assert_array_equal(trainer.policy().act(obs), old_policy.act(obs))
        assert trainer.updates == 0
        expected = trainer.fit()["weights_sha256"]
    assert load_policy(tmp_path / "whole").scalers.obs == old_policy.scalers.obs

    interrupt(make_job(**new), 1)
    with pytest.raises(InputError, match="has another shape"):
        Trainer(make_job("narrow", algo__hidden=[4], **new)).fit()
    shutil.rmtree(earlier.out)
    assert Trainer(make_job(resume=True, **new)).fit()["weights_sha256"] == expected


def test_init_from_refuses_other_spaces(make_job, tmp_path):
    Trainer(make_job("earlier")).fit()
    wider = write_log(tmp_path / "wider.parquet", **random_log([9], obs_size=5))
    with pytest.raises(
        InputError, match=r"observations of shape \(3,\), but this data has shape \(5,\)"
    ):
        Trainer(make_job(data=str(wider), init_from=tmp_path / "earlier")).fit()


@pytest.mark.parametrize("space", ["discrete", "continuous"])
def test_a_run_of_format_version_1_still_resumes(tmp_path, space, caplog):
    fixture = Path(__file__).parents[1] / "fixtures" / "formats" / f"run-v1-{space}"
    run = shutil.copytree(fixture, tmp_path / "run")
    overrides = {"out": run, "data": str(run / "log.parquet"), "resume": True, "updates": 15}
    with Trainer(Job.from_yaml(run / "job.yaml", overrides)) as trainer:
        expected = json.loads((fixture / "expected.json").read_text())
        assert (trainer.updates, trainer.group.weights_sha256()) == (10, expected["weights_sha256"])
        assert trainer.fit()["metrics"]["num_rows_trained_lifetime"] == 15 * 8
    assert ("kernels was False and is now True" in caplog.text) == bool(library.load())


def test_a_resume_with_no_whole_checkpoint_says_that_it_starts_over(make_job, caplog):
    expected = Trainer(job := make_job()).fit()["weights_sha256"]
    for file in job.out.glob("checkpoints/*/tensors.safetensors"):
        file.write_bytes(b"damaged")
    assert Trainer(make_job(resume=True)).fit()["weights_sha256"] == expected
    assert "is whole, so the job starts over" in caplog.text
