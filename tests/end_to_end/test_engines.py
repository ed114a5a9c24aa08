"""The same job on Ray and in one process."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from offbeat import InputError, OfflineData, Trainer
from offbeat.runtime import pipelines
from tests.datasets.episode_logs import small_pieces
from tests.support import ROOT, assert_refused, child_environment, random_log, write_log
from tests.training.test_checkpoints import interrupt


@pytest.mark.parametrize("window_rows", [None, pytest.param(96, marks=pytest.mark.slow)])
def test_both_engines_end_on_the_same_weights_and_resume_each_other(
    make_job, tmp_path, ray_running, window_rows, monkeypatch
):
    log = write_log(tmp_path / "long.parquet", **random_log([150, 30, 20]))
    with small_pieces(60):  # an episode then spans blocks, which MARWIL's returns link
        OfflineData(log)

    def job(engine, out):
        settings = {"data": str(log), "algo": "marwil", "updates": 20, "window_rows": window_rows}
        return make_job(out, engine=engine, resume=True, **settings)

    executions, on_ray = [], pipelines._ray_blocks
    monkeypatch.setattr(pipelines, "_ray_blocks", lambda *a: executions.append(a) or on_ray(*a))
    expected = Trainer(job("local", "whole")).fit()
    assert (expected["engine"], executions) == ("local", [])
    results = [Trainer(job("ray", "on-ray")).fit()]
    assert executions
    for first, second in [("ray", "local"), ("local", "ray")]:
        interrupt(job(first, first), 1)
        results.append(Trainer(job(second, first)).fit())
    assert [each["engine"] for each in results] == ["ray", "local", "ray"]
    assert {each["weights_sha256"] for each in results} == {expected["weights_sha256"]}


@pytest.mark.parametrize(
    ("engine", "budget", "learners", "on_ray"),
    [
        ("auto", 200 * 52, 1, False),
        ("auto", 200 * 52 - 1, 1, True),
        ("auto", 1 << 30, 2, True),
        ("ray", 1 << 30, 1, True),
        ("local", 100, 1, False),
    ],
)
def test_auto_takes_ray_for_a_log_over_the_budget_or_for_several_learners(
    log, engine, budget, learners, on_ray
):
    streams = OfflineData(log, engine=engine, memory_budget=budget).sample(8, learners)
    assert [stream.on_ray for stream in streams] == [on_ray] * learners


@pytest.mark.parametrize(
    "settings",
    [{"learners": 2}, {"address": "127.0.0.1:1"}, {"runtime_env": {"env_vars": {"A": "b"}}}],
)
def test_what_needs_ray_gets_it_under_auto_and_is_refused_under_local(make_job, settings):
    assert make_job(**settings).data_engine == "ray"
    with pytest.raises(InputError, match=f"Setting {next(iter(settings))}: it needs Ray"):
        make_job(engine="local", **settings)


def test_one_local_learner_is_in_this_process_and_the_job_says_so(make_job, caplog):
    with Trainer(make_job(engine="local", learners=1, memory_budget=2000)) as trainer:
        assert trainer.group.local
        assert trainer.fit()["engine"] == "local"
    assert caplog.text.count("local (in this process, without Ray)") == 1
    assert make_job(learners=1).data_engine == "ray"


def test_a_mistyped_engine_is_refused(log):
    with pytest.raises(InputError, match=r"Setting engine: Did you mean 'local'"):
        OfflineData(log, engine="locl")


SMALL_JOBS = """
import sys
from offbeat import Job, OfflineData, Sweep, Trainer, select
from offbeat.datasets.prepare import preparation
from offbeat.runtime import engines
import mine

engines.IN_PROCESS_BYTES, preparation.SHARD_BYTES = 0, 3000  # as if the log were far larger
common = dict(data="log.parquet", updates=4, holdout=0.3, mlflow={"enabled": False})
for out, algo in {"bc": dict(top_fraction=0.5), "marwil": {}}.items():
    algo |= dict(name=out, hidden=[8])
    job = Job(**common, out=out, algo=algo, prelearner={"transforms": [mine.same]})
    assert Trainer(job).fit()["engine"] == "local"
if sys.argv[1] == "judged":
    judging = dict(horizon=5, fqe_updates=5)
    select("bc", "log.parquet", **judging)
    Sweep(**common, out="sweep", algo=algo, grid={"seed": [0, 1]}, select=judging).run()
assert any(shard.goes_on for shard in OfflineData("log.parquet").manifests[0].shards)
print([name for name in sys.modules if name.partition(".")[0] in ("ray", "mlflow")])
"""


@pytest.mark.parametrize("how_far", ["trained", pytest.param("judged", marks=pytest.mark.slow)])
def test_auto_never_imports_ray_for_a_log_that_fits(tmp_path, how_far):
    write_log(tmp_path / "log.parquet", **random_log([300] + [5] * 60))
    (tmp_path / "mine.py").write_text("def same(episodes, spec):\n    return episodes\n")
    command = [sys.executable, "-c", SMALL_JOBS, how_far]
    run = subprocess.run(command, cwd=tmp_path, env=child_environment(), capture_output=True)
    assert (run.returncode, run.stdout) == (0, b"[]\n"), run.stderr.decode()


@pytest.fixture
def bare(tmp_path):
    """Runs the command line with every installed package but Ray's and MLflow's."""
    packages = tmp_path / "packages"
    packages.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("ray", "mlflow")):
            (packages / entry.name).symlink_to(entry)
    environment = child_environment(PYTHONPATH=f"{ROOT}:{packages}")

    def run(arguments):
        command = [sys.executable, "-S", "-m", "offbeat", *arguments.split()]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


JOB = """
data: log.parquet
engine: local
algo: {name: marwil, hidden: [8]}
updates: 10
batch_size: 16
memory_budget: 2000
holdout: 0.3
mlflow: {enabled: false}
"""


def test_a_local_job_needs_neither_ray_nor_mlflow(tmp_path, log, bare):
    (tmp_path / "job.yaml").write_text(JOB)
    trained = bare("train --config job.yaml --out run --json")
    assert trained.returncode == 0, trained.stderr
    assert "held_out/actor_loss" in json.loads(trained.stdout)["metrics"]
    assert "cannot be written" not in trained.stderr
    facts = json.loads((tmp_path / "run" / "facts.json").read_text())
    assert facts["versions"].keys() & {"torch", "ray", "mlflow"} == {"torch"}
    assert "marwil" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.slow
def test_so_do_a_sweep_and_its_evaluation(tmp_path, bare):
    write_log(tmp_path / "log.parquet", **random_log([5] * 80))
    stages = "grid: {algo: [bc, marwil], seed: [0, 1]}\nselect: {fqe_updates: 5}\n"
    (tmp_path / "sweep.yaml").write_text(JOB + stages)
    swept = bare("sweep --config sweep.yaml --out sweep --json")
    assert swept.returncode == 0, swept.stderr
    result = json.loads(swept.stdout)
    assert [member["status"] for member in result["members"]] == ["finished"] * 4
    assert "2 groups, 1 at a time" in swept.stderr
    best = result["selection"]["policy"]
    judged = bare(f"evaluate {best} --data log.parquet --engine local --fqe-updates 5")
    assert (judged.returncode, "Verdict: " in judged.stdout) == (0, True), judged.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--set mlflow.enabled=true", ["package mlflow", "mlflow.enabled=false"]),
        ("--engine auto", ["package ray", "--engine local"]),
        ("--engine auto --learners 1", ["package ray", "--engine local"]),
    ],
)
def test_a_missing_package_is_named_with_the_way_round_it(tmp_path, log, bare, flags, words):
    (tmp_path / "job.yaml").write_text(JOB)
    assert_refused(bare(f"train --config job.yaml --out run {flags}"), *words)
    assert not (tmp_path / "run").exists()
