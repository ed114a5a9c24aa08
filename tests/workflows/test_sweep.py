import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from offbeat import Callback, InputError, Job, Sweep, Trainer, TrainingError, load_policy
from offbeat.tracking.html.report import write_report
from offbeat.tracking.run_files import RunFiles
from offbeat.training.config.job_files import with_overrides
from offbeat.workflows.plan import Plan
from tests.learners.fast.test_fast_paths import Branching
from tests.support import random_log, write_log


@pytest.fixture
def settings(log, tmp_path):
    def make(grid, out="sweep", **overrides):
        base = {"data": str(log), "algo": {"name": "iql", "hidden": [16]}, "updates": 30}
        base |= {"batch_size": 16, "dataset_num_iters_per_learner": 10, "out": tmp_path / out}
        base |= {"mlflow": {"enabled": False}, "sweep": {"grid": grid}}
        return with_overrides(base, {k.replace("__", "."): v for k, v in overrides.items()})

    return make


def assert_like_alone(run, tmp_path):
    alone = Job.from_yaml(
        f"{run}/job.yaml", {"out": tmp_path / "alone" / run[-7:], "cpus_per_learner": None}
    )
    Trainer(alone).fit()
    ours, theirs = (load_policy(each).weights() for each in (run, alone.out))
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, atol=1e-5)
    rows, expected = (RunFiles.existing(each).progress() for each in (run, alone.out))
    for key in ("updates", "actor_loss", "held_out/actor_loss", "dataset_num_passes_lifetime"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in expected], rel=1e-4)


def test_members_are_ordinary_runs_and_one_that_diverges_stops_no_other(settings, tmp_path):
    grid = {"algo.critic_lr": [1e30, 1e-3], "seed": [0, 1]}
    result = Sweep(**settings(grid, window_rows=48)).run()
    assert [m["status"] for m in result["members"]] == ["failed"] * 2 + ["finished"] * 2
    assert "non-finite" in result["members"][0]["error"]
    job = Job.from_yaml(tmp_path / "sweep" / "003-iql" / "job.yaml")
    assert (job.seed, job.data_seed, job.holdout) == (1, 0, 0.2)
    assert_like_alone(result["members"][3]["run"], tmp_path)
    assert "003-iql" in (tmp_path / "sweep" / "report.html").read_text()


@pytest.mark.slow
def test_groups_run_side_by_side_as_children_of_one_mlflow_run(settings, tmp_path, ray_running):
    grid = {"algo": ["bc", "marwil"], "algo.beta": [0.5, 2.0]}
    result = Sweep(**settings(grid, mlflow__enabled=True, engine="ray")).run()
    assert [m["name"] for m in result["members"]] == ["000-bc", "001-marwil", "002-marwil"]
    from mlflow import MlflowClient

    client = MlflowClient(RunFiles(tmp_path / "sweep").link().tracking_uri)
    parent = client.get_run(result["mlflow_run_id"])
    query = f"tags.mlflow.parentRunId = '{parent.info.run_id}'"
    children = client.search_runs([parent.info.experiment_id], query)
    assert sorted(run.info.run_name for run in children) == [m["name"] for m in result["members"]]
    assert {run.info.status for run in (parent, *children)} == {"FINISHED"}


class Interrupts(Callback):
    armed = False

    def after_result(self, trainer, result):
        if Interrupts.armed and result["updates"] == 20 and trainer.job.seed == 1:
            Interrupts.armed = False
            raise KeyboardInterrupt


def test_a_sweep_resumes_to_the_same_weights_and_refuses_another_grid(settings, tmp_path):
    grid = {"seed": [0, 1, 2]}
    Sweep(**settings(grid, "whole")).run()
    Interrupts.armed = True
    with pytest.raises(KeyboardInterrupt):
        Sweep(**settings(grid, callbacks=[Interrupts])).run()
    assert json.loads((tmp_path / "sweep" / "sweep.json").read_text())["status"] == "stopped"
    with pytest.raises(InputError, match="or pass --resume"):
        Sweep(**settings(grid))
    with pytest.raises(InputError, match="settings under sweep have changed"):
        Sweep(**settings({"seed": [5]}, resume=True)).run()
    Sweep.from_yaml(tmp_path / "sweep" / "sweep.yaml", {"resume": True, "callbacks": []}).run()
    resumed, whole = (RunFiles(tmp_path / name).members() for name in ("sweep", "whole"))
    assert [m.result()["weights_sha256"] for m in resumed] == [
        m.result()["weights_sha256"] for m in whole
    ]


@pytest.mark.parametrize("damage", [None, "result.json", "checkpoints"])
def test_a_resume_that_no_member_could_do_is_refused_and_rewrites_nothing(
    settings, tmp_path, damage
):
    grid, folder = {"seed": [0, 1]}, tmp_path / "sweep"
    Sweep(**settings(grid, updates=2)).run()
    for path in folder.glob(f"*/{damage}"):  # unfinished members, or ones that were tidied up
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}
    other = write_log(tmp_path / "other.parquet", **random_log([20] * 10, seed=1))
    finished = [({"algo__critic_lr": 0.5}, "it has finished, but algo.critic_lr was 0.0003")]
    for changes, message in [
        ({"data": str(other)}, "000-iql: the data has changed"),
        ({"algo__hidden": [8]}, r"algo.hidden was \[16\] and is now \[8\]"),
        ({"holdout": 0.5}, "holdout was 0.2 and is now 0.5"),
        ({"init_from": "/elsewhere"}, "init_from was None, not /elsewhere"),
        ({"algo": "marwil"}, "000-iql: these settings make no such member"),
        *(finished if damage != "result.json" else []),
    ]:
        with pytest.raises(InputError, match=message):
            Sweep(**settings(grid, updates=2, resume=True, **changes)).run()
    assert {file: file.read_bytes() for file in before} == before
    longer = Sweep(**settings(grid, updates=4, resume=True, algo__critic_lr=0.01)).run()
    assert [member["updates"] for member in longer["members"]] == [4, 4]


def test_members_with_an_older_checkpoint_catch_up(settings, tmp_path):
    algo = {"name": "td3bc", "actor_schedule": "constant"}  # a cosine would follow the new total
    Sweep(**settings({"seed": [0, 1]}, updates=20, algo=algo)).run()
    shutil.rmtree(tmp_path / "sweep" / "001-td3bc" / "checkpoints" / "update-000000020")
    result = Sweep(**settings({"seed": [0, 1]}, resume=True, algo=algo)).run()
    for member in result["members"]:
        assert_like_alone(member["run"], tmp_path)


def test_members_that_cannot_be_batched_train_in_turn(settings, tmp_path, caplog):
    class Rounded(Branching):
        def actor_loss(self, nets, batch, step):
            loss = super().actor_loss(nets, batch, step)
            assert loss.per_row.sum() < 1e9
            return loss

    result = Sweep(**settings({"seed": [0, 1]}, algo__name=Rounded)).run()
    assert "cannot be batched" in caplog.text
    assert_like_alone(result["members"][1]["run"], tmp_path)


def test_a_sweep_fails_only_if_every_member_does(settings):
    with pytest.raises(TrainingError, match="Every member failed"):
        Sweep(**settings({"seed": [0, 1]}, algo__critic_lr=1e30)).run()


def test_a_random_sample_is_seeded_and_lies_in_its_ranges():
    random = {"algo.beta": {"log_uniform": [0.1, 10]}, "batch_size": [8, 16]}
    plans = [
        Plan.of({"data": "x", "algo": "iql", "out": "o", "random": random, "samples": 40})
        for _ in "ab"
    ]
    betas = [member.job.algo.beta for member in plans[0].members]
    assert betas == [member.job.algo.beta for member in plans[1].members]
    assert 0.1 <= min(betas) < 0.3 < np.median(betas) < 3 < max(betas) <= 10
    assert all(
        len({m.job.batch_size for m in each}) == 1 and len(each) <= 16
        for each in plans[0].cohorts()
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": {"algo.bta": [1]}}, "algo.bta: there is no such setting. Did you mean 'beta'"),
        ({"grid": {"holdout": [0.1]}}, "cannot be swept"),
        ({"grid": {"seed": []}}, "has no values"),
        ({"random": {"algo.beta": {"unifrm": [0, 1]}}}, "Did you mean 'uniform'"),
        ({"grid": {"seed": [1]}, "export": {}}, "it needs select"),
        ({}, "say what to vary"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_starts(changes, message):
    with pytest.raises(InputError, match=message):
        Plan.of({"data": "x", "algo": "iql", "out": "o", **changes})


def test_the_report_gives_the_returns_that_members_have(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures" / "formats" / "sweep-v1"
    file = shutil.copytree(fixture, tmp_path / "sweep") / "sweep.json"
    record = json.loads(file.read_text())
    record["members"].append(record["members"][0] | {"return_mean": -123.44})
    file.write_text(json.dumps(record))
    write_report(sweep := RunFiles(file.parent))
    assert sweep.report_file.read_text().count(">-123.4<") == 1


def test_a_sweep_of_format_version_1_opens(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures" / "formats" / "sweep-v1"
    sweep = RunFiles.existing(shutil.copytree(fixture, tmp_path / "sweep"))
    [member] = sweep.members()
    assert (sweep.result()["status"], sweep.evaluation()["verdict"]) == ("finished", "cannot_tell")
    assert member.link().run_id == member.result()["mlflow_run_id"] != sweep.link().run_id
    assert sweep.facts().datasets[0].accounting["rows"] == 90
    assert load_policy(member.path).act([0, 0, 0]) in (0, 1, 2)
    write_report(sweep)
    assert "Cannot tell" in sweep.report_file.read_text()


@pytest.mark.parametrize("name", ["sweep.json", "evaluation.json"])
def test_a_record_from_a_later_release_is_refused(tmp_path, name):
    fixture = Path(__file__).parents[1] / "fixtures" / "formats" / "sweep-v1"
    file = shutil.copytree(fixture, tmp_path / "sweep") / name
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match=f"{name}: format version 99"):
        write_report(RunFiles(file.parent))
