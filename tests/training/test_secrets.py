"""A stored job keeps every argument but the secrets, and never runs without one."""

import hashlib
import json

import numpy as np
import pytest
import yaml

from offbeat import InputError, Job, Sweep, Trainer
from offbeat.workflows.plan import Plan
from tests.training.test_checkpoints import interrupt

PICK = f"{__name__}:Pick"


class Pick:
    def __init__(self, reward_key="cost", password=None, **others):
        self.factor, self.password = {"cost": -1, "profit": 1}[reward_key], password

    def __call__(self, episodes, spec):
        assert self.password in (None, "hunter2")
        return episodes.with_columns(reward=episodes["reward"] * self.factor)


def job_with(**arguments):
    return Job(data="log", algo="bc", prelearner={"transforms": [{"name": PICK, **arguments}]})


def rebuilt(job):
    return Job(**yaml.safe_load(job.to_yaml())).prelearner.transforms[0].arguments


def test_ordinary_arguments_are_stored():
    texts = dict.fromkeys(["reward_key", "pad_token", "monkey", "author", "tokenizer"], "<pad>")
    arguments = texts | {"max_tokens": 5, "sortKeys": ["a"], "url": "https://host/path"}
    arguments["cost_key"] = "cost_after_30_days_in_usd"
    assert rebuilt(job_with(**arguments)) == arguments


@pytest.mark.parametrize(
    "arguments",
    [
        *({name: "hunter2"} for name in ("apiKeyId", "hf_token", "OPENAI_KEY", "db_password")),
        {"headers": {"Authorization": "Bearer hunter2", "X-API-Key": "hunter2"}},
        {"tokens": ["hunter2"]},
        {"dbpassword": "hunter2"},
        {"openai_key": "sk-hunter2-Zq81mXw0pLk3"},
        {"credentials": {"folder": "hunter2"}},
        {"url": "https://me:hunter2@host/path"},
        {"url": "https://host/path?signature=hunter2"},
        {"url": "https://${env:PATH}:hunter2@host/path"},
        {"password": 20240229},
        {"table": np.array([20240229])},
    ],
    ids=str,
)
def test_a_secret_leaves_a_marker_from_which_no_job_is_rebuilt(arguments):
    job = job_with(**arguments)
    assert "hunter2" not in job.to_yaml()
    assert "20240229" not in job.to_yaml()
    with pytest.raises(InputError, match=rf"transforms.0.{next(iter(arguments))}.*was not stored"):
        rebuilt(job)


def test_a_reference_to_the_environment_is_stored_in_place_of_its_value(monkeypatch):
    monkeypatch.setenv("LOGIN", "hunter2")
    job = job_with(headers={"Authorization": "Bearer ${env:LOGIN}"}, url="db://me:${env:LOGIN}@a")
    job = Job(**dict(job) | {"runtime_env": {"env_vars": {"WORD": "${env:LOGIN}"}}})
    assert job.runtime_env == {"env_vars": {"WORD": "hunter2"}}
    assert "hunter2" not in job.to_yaml()
    assert rebuilt(job) == {
        "headers": {"Authorization": "Bearer hunter2"},
        "url": "db://me:hunter2@a",
    }
    monkeypatch.delenv("LOGIN")
    with pytest.raises(InputError, match="the environment variable LOGIN is not set"):
        rebuilt(job)


def test_a_run_resumes_with_its_secret_given_again_but_with_no_other_argument(
    make_job, monkeypatch
):
    def job(**arguments):
        return make_job(resume=True, prelearner__transforms=[{"name": PICK, **arguments}])

    interrupt(job(password="hunter2"), 1)
    with pytest.raises(InputError, match="other networks or data"):
        Trainer(job(password="hunter2", reward_key="profit")).fit()
    monkeypatch.setenv("LOGIN", "hunter2")
    assert Trainer(job(password="${env:LOGIN}")).fit()["updates"] == 40


def test_a_run_that_the_release_stored_without_its_arguments_resumes(make_job):
    given = {"reward_key": "profit", "password": "hunter2", "Authorization": "a", "url": "s://b?c"}
    settings = {"resume": True, "prelearner__transforms": [{"name": PICK, **given}]}
    job = make_job(**settings)
    interrupt(job, 1)
    [file] = job.out.glob("checkpoints/*/state.json")
    before, sums = file.read_bytes(), file.with_name("SHA256SUMS")
    state = json.loads(before)
    del state["job"]["engine"]
    state["job"]["prelearner"]["transforms"] = [
        {"name": PICK, "Authorization": "a", "url": "s://b"}
    ]
    file.write_text(json.dumps(state))
    digests = [hashlib.sha256(each).hexdigest() for each in (before, file.read_bytes())]
    sums.write_text(sums.read_text().replace(*digests))
    with Trainer(job) as trainer:
        assert trainer.updates == 10
        resumed = trainer.fit()
    assert (
        resumed["weights_sha256"] == Trainer(make_job("whole", **settings)).fit()["weights_sha256"]
    )


@pytest.mark.parametrize(
    "variants",
    [
        [{"name": PICK, "reward_key": key} for key in ("cost", "profit")],
        [{"name": PICK, "api_key": key} for key in "ab"],
        [{"name": PICK, "table": np.zeros(n)} for n in (1, 2)],
        [Pick("cost"), Pick("profit")],
    ],
)
def test_members_that_differ_only_in_an_argument_share_no_run_and_no_stream(variants):
    grid = {"prelearner.transforms": [[each] for each in variants], "seed": [0, 1]}
    plan = Plan.of({"data": "log", "algo": "bc", "out": "sweep", "grid": grid})
    assert list(map(len, plan.cohorts())) == [2, 2]


@pytest.mark.parametrize("mlflow", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_file_of_a_sweep_holds_a_secret(tmp_path, log, monkeypatch, mlflow):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOGIN", "hunter2")
    variants = [[{"name": PICK, "password": each}] for each in ("hunter2", "${env:LOGIN}")]
    variants[1][0]["reward_key"] = "profit"
    settings = {"data": log, "algo": {"name": "iql", "hidden": [8]}, "updates": 2, "out": "sweep"}
    settings |= {"grid": {"prelearner.transforms": variants}, "mlflow": {"enabled": mlflow}}
    result = Sweep(**settings, engine="local").run()
    assert [member["status"] for member in result["members"]] == ["finished"] * 2
    contents = {file.name: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert [name for name, content in contents.items() if b"hunter2" in content] == []
    for name in ("sweep.yaml", "sweep.json", *["mlflow.db"] * mlflow):
        assert b"${env:LOGIN}" in contents[name]
    with pytest.raises(InputError, match="password: its value was not stored"):
        Sweep.from_yaml("sweep/sweep.yaml", {"resume": True})
    assert Sweep(**settings, engine="local", resume=True).run()["status"] == "finished"
