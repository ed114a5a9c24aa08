"""A real registry: names for its models, and moving an alias on evidence."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from offbeat import InputError, Job, Trainer, TrainingError, explain, load_policy, promote, select
from offbeat.cli.main import cli
from offbeat.tracking.registry import ModelName, Registry
from offbeat.tracking.run_files import RunFiles
from offbeat.workflows.promotion import go_back
from tests.datasets.logs import inspected, run

CHAMPION = "models:/offers@champion"
OBS = pd.DataFrame({"x": [-1.0, 1.0]})


def log_of(rows, seed=0, worth=1.0):
    """The action that has the sign of x gains `worth`, and `up` always costs 1."""
    random = np.random.default_rng(seed)
    x, is_up = random.normal(size=rows), random.random(rows) < 0.5
    reward = worth * (is_up == (x > 0)) + random.normal(0, 0.5, rows)
    action = np.where(is_up, "up", "down")
    return pd.DataFrame(
        {"x": x, "action": action, "propensity": 0.5, "reward": reward, "cost": 1.0 * is_up}
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Runs that were never sent to MLflow. `poor` learned from rewards of the other sign."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFFBEAT_CACHE", str(folder / "cache"))
        for name, seed, worth in (("good", 0, 1), ("poor", 1, -1)):
            log_of(2000, seed, worth).to_parquet(file := folder / f"{name}.parquet")
            data = {"source": file, "one_step": True, "columns": {"obs": "x"}}
            algo = {"name": "iql", "hidden": [16], "actor_lr": 0.01, "critic_lr": 0.01}
            settings = {"updates": 150, "holdout": 0.4, "mlflow": {"enabled": False}}
            Trainer(Job(data=data, algo=algo, out=folder / name, **settings)).fit()
    return folder


@pytest.fixture
def runs(trained, tmp_path, monkeypatch):
    for name in ("good", "poor"):
        shutil.copytree(trained / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return trained / "good.parquet"


def command(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stdout


def champion():
    return str(Registry().version(ModelName.parse(CHAMPION)).version)


def test_the_alias_moves_only_on_better_and_comes_back(runs):
    judging = "--to", CHAMPION, "--if-better", "--data", runs
    assert promote("poor", CHAMPION)["version"] == "1"
    status, text = command("promote", "good", *judging, "--guard", "cost<=0.1")
    assert (status, champion()) == (3, "1")
    assert "Verdict: better" in text and "stays at version 1" in text and "97.5% interval" in text

    status, text = command("promote", "good", *judging, "--json")
    result = json.loads(text)
    assert (status, champion(), result["against"]["policy"]) == (0, "2", "models:/offers/1")
    assert (result["test"], result["level"]) == (2, pytest.approx(1 - 0.05 / 6))
    assert result["gain"]["low"] < 1 < result["gain"]["high"] + 0.05
    assert result["episodes"] == pytest.approx(800, abs=70)
    assert "already" in command("promote", "good", *judging)[1]
    assert load_policy(CHAMPION).act(OBS).tolist() == ["down", "up"]

    client = Registry().client
    record = client.get_run(client.get_model_version("offers", "2").tags["offbeat.promotion"])
    assert record.data.metrics["gain/low"] == pytest.approx(result["gain"]["low"])
    assert record.data.tags["promotion.run_id"] == client.get_model_version("offers", "2").run_id
    assert "good.parquet" in record.data.tags["promotion.trained_on"]
    files = {each.path for each in client.list_artifacts(record.info.run_id)}
    assert (files, record.info.status) == ({"promotion.json", "verdict.html"}, "FINISHED")

    assert command("promote", "--back", "--to", CHAMPION)[0] == 0
    assert load_policy(CHAMPION).act(OBS).tolist() == ["up", "down"]
    with pytest.raises(InputError, match="replaced no other"):
        go_back(CHAMPION)
    assert promote("good", CHAMPION)["version"] == "2"  # and not a third
    assert len(client.search_model_versions()) == 2


@pytest.mark.slow
def test_each_new_test_of_a_champion_is_stricter_and_a_repeat_is_none(runs, tmp_path):
    assert promote("good", CHAMPION, if_better=True, data=runs)["against"] is None
    log_of(1500, seed=5).to_parquet(newer := tmp_path / "newer.parquet")
    results = [promote("poor", CHAMPION, if_better=True, data=each) for each in (runs, runs, newer)]
    assert [(each["verdict"], each["test"]) for each in results] == [
        ("worse", n) for n in (1, 1, 2)
    ]
    usual = select("poor", newer, against=CHAMPION)["gain"]
    widths = [each["high"] - each["low"] for each in (results[2]["gain"], usual)]
    assert widths[0] / widths[1] == pytest.approx(2.638 / 1.960, rel=0.03)  # the normal's quantiles
    assert (champion(), len(Registry().client.search_model_versions())) == ("1", 1)


def test_a_registered_model_is_a_policy_everywhere(runs, tmp_path, make_job):
    promote("good", CHAMPION)
    shutil.rmtree("good")
    assert load_policy("models:/offers/1").act(OBS).tolist() == ["down", "up"]
    outcome = select(CHAMPION, runs)  # with the run's data options and its holdout
    assert (outcome["policy"], outcome["verdict"]) == ("models:/offers/1", "better")
    assert outcome["episodes"] == pytest.approx(800, abs=70)
    assert "x" in explain(CHAMPION, runs, depth=1)["text"]
    run("predict", CHAMPION, runs, "--out", "scored.parquet")
    scored = pd.read_parquet("scored.parquet")
    assert ((scored.predicted_action == "up") == (scored.x > 0)).mean() > 0.9
    assert inspected(runs, "--against", CHAMPION)["drift"]["moved"] == []
    data = {"source": runs, "one_step": True, "columns": {"obs": "x"}}
    Trainer(job := make_job(data=data, init_from=CHAMPION, updates=1)).fit()
    files = RunFiles(job.out)
    assert files.settings()["init_from"] == "models:/offers/1"
    assert [each.holdout.share for each in files.facts().ancestors] == [0.4]
    with pytest.raises(InputError, match="no rows that neither policy trained on"):
        promote(job.out, CHAMPION, if_better=True, data=runs)
    for name, cause in [
        ("models:/offers@other", "aliases are: champion"),
        ("models:/other/1", "no model of that name"),
        ("models:/offers", "models:/NAME@ALIAS or"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_policy(name)


@pytest.mark.slow
def test_a_failure_at_any_write_leaves_one_champion_and_a_second_try_ends_well(runs, monkeypatch):
    promote("poor", CHAMPION)
    kind, counts = type(Registry().client), []

    def failing(write):
        def counted(*arguments, **options):
            result = write(*arguments, **options)
            if counts and not counts.pop():
                raise KeyboardInterrupt
            return result

        return counted

    for name in dir(kind):
        if name.startswith(("create_", "set_", "log_", "finalize_")):
            monkeypatch.setattr(kind, name, failing(getattr(kind, name)))
    for writes in range(100):
        counts[:] = [0] + [1] * writes
        try:
            promote("good", CHAMPION)
            break
        except KeyboardInterrupt:
            expected = {"1": ["up", "down"], "2": ["down", "up"]}[champion()]
            assert load_policy(CHAMPION).act(OBS).tolist() == expected
    counts.clear()
    assert (writes > 10, champion(), go_back(CHAMPION)["version"]) == (True, "2", "1")
    assert len(Registry().client.search_model_versions()) == 2


def test_a_champion_that_another_has_just_set_is_not_overwritten(runs, monkeypatch):
    from offbeat.tracking.sinks.mlflow_promotion import Record

    begin = Record.__init__

    def meanwhile(record, client, *rest):
        begin(record, client, *rest)
        client.set_registered_model_alias("offers", "champion", "1")

    promote("poor", "models:/offers@other")
    monkeypatch.setattr(Record, "__init__", meanwhile)
    with pytest.raises(TrainingError, match="moved by another"):
        promote("good", CHAMPION)
    assert champion() == "1"


def test_the_registry_and_the_experiment_are_the_environments(runs, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    store, registry = os.environ["MLFLOW_TRACKING_URI"], f"sqlite:///{tmp_path / 'registry.db'}"
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "nightly")
    run("sync", "good", "--register", "offers")
    assert MlflowClient(store, store).search_registered_models() == []
    assert load_policy("models:/offers/1").act(OBS).tolist() == ["down", "up"]
    experiment = MlflowClient(store).get_experiment(
        RunFiles(tmp_path / "good").link().experiment_id
    )
    assert experiment.name == "nightly"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("good", "--to", "offers"), "name an alias"),
        (("good", "--to", "models:/offers/1"), "name an alias"),
        (("good", "--to", "models:/offers@latest"), "keeps that alias"),
        (("good", "--to", CHAMPION, "--if-better"), "go together"),
        (("good", "--to", CHAMPION, "--guard", "cost<=1"), "go together"),
        (("always:up", "--to", CHAMPION), "a policy with weights"),
        (("nowhere", "--to", CHAMPION), "no folder of a run"),
        (("--to", CHAMPION), "Name the RUN"),
        (("--back", "--to", CHAMPION), "There is no model registry"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_written(runs, tmp_path, arguments, cause):
    with pytest.raises(InputError, match=cause):
        command("promote", *arguments)
    assert not (tmp_path / "mlflow.db").exists()


def trained_on(make_job, source, out, options=None, **settings):
    data = {"source": source, "one_step": True, "columns": {"obs": "x"}} | (options or {})
    settings = {"holdout": 0.4, "updates": 1} | settings
    Trainer(job := make_job(out, data=data, **settings)).fit()
    return job.out


def test_the_challenger_chooses_neither_the_rows_nor_the_reward(runs, make_job):
    promote("good", CHAMPION)
    narrow = trained_on(make_job, runs, "narrow", {"where": "x > 1"})
    result = promote(narrow, CHAMPION, if_better=True, data=runs)
    assert (result["promoted"], result["episodes"]) == (False, pytest.approx(800, abs=70))
    costly = trained_on(make_job, runs, "costly", {"derive": {"c": "cost", "reward": "2 * c"}})
    with pytest.raises(InputError, match=r"reward \(reward = 2 \* c\) \(c = cost\), and the"):
        promote(costly, CHAMPION, if_better=True, data=runs)


def test_rows_that_may_have_been_trained_on_are_refused(runs, make_job, tmp_path):
    (log := log_of(1500, seed=3)).to_parquet(file := tmp_path / "export.parquet")
    run = trained_on(make_job, file, "own")
    for rows, name in ((log[1:], file), (pd.concat([log_of(200, 4), log]), tmp_path / "b.parquet")):
        rows.to_parquet(name, index=False)
        with pytest.raises(InputError, match=r"To go by their numbers.*--assume holdout"):
            promote(run, CHAMPION, if_better=True, data=name)
    assert "To go by their numbers" in select(run, file)["warnings"][0]
    load_policy("good").save(tmp_path / "saved")
    orphan = trained_on(make_job, runs, "orphan", init_from=tmp_path / "saved")
    with pytest.raises(InputError, match="of whose training there is no record"):
        promote(orphan, CHAMPION, if_better=True, data=runs)
    assert promote(orphan, CHAMPION, if_better=True, data=runs, assume="holdout")["promoted"]


@pytest.mark.slow
def test_naming_an_earlier_champion_is_going_back(runs, make_job):
    for each in ("good", "poor", trained_on(make_job, runs, "third"), "models:/offers/2"):
        promote(each, CHAMPION)
    assert go_back(CHAMPION)["version"] == "1"
