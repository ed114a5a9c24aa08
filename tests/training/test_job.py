import pytest

from offbeat import InputError, Job
from offbeat.algos import IQL
from offbeat.cli.train import job_settings, train
from offbeat.training.config.job_files import with_overrides


def from_flags(*arguments):
    flags = train.make_context("train", list(map(str, arguments))).params
    del flags["as_json"]
    return Job(**job_settings("job.yaml", **flags))


def test_yaml_flags_and_python_agree(tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text(
        """
data:
  source: logs/
  time_limit: 200
  columns: {obs: [x, y], action: u}
  mix: [{source: "extra/day=1", weight: 0.5}]
algo: {name: iql, gamma: 0.9, actor_lr: 1e-4, hidden: [32, 32]}
updates: 1e3
dataset_num_iters_per_learner: 50
memory_budget: 256MiB
learners: 2
"""
    )
    python = Job(
        data={
            "source": "logs/",
            "time_limit": 200,
            "columns": {"obs": ["x", "y"], "action": "u"},
            "mix": [{"source": "extra/day=1", "weight": 0.5}],
        },
        algo=IQL(gamma=0.9, actor_lr=1e-4, hidden=(32, 32)),
        updates=1000,
        dataset_num_iters_per_learner=50,
        memory_budget=256 << 20,
        learners=2,
    )
    command = (
        "logs/ --time-limit 200 --column obs=x,y --column action=u --mix extra/day=1=0.5 "
        "--algo iql --updates 1000 --updates-per-iteration 50 --learners 2 --set algo.gamma=0.9 "
        "--set algo.actor_lr=1e-4 --set algo.hidden=[32,32] --set memory_budget=256MiB"
    )
    assert (
        Job.from_yaml(file)
        == from_flags(*command.split())
        == from_flags("--config", file)
        == python
    )
    file.write_text(python.to_yaml())
    assert Job.from_yaml(file) == python


def test_flags_override_the_file_and_keep_its_other_settings(tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text("data: a\nalgo: iql\nseed: 1\nupdates: 5\n")
    job = from_flags("b", "--config", file, "--seed", 0, "--one-step", "--set", "algo.beta=1")
    assert (job.data.source, job.data.one_step, job.seed, job.updates) == (("b",), True, 0, 5)
    assert job.algo == IQL(beta=1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"batchsize": 1},
            "Setting batchsize: there is no such setting. Did you mean 'batch_size'?",
        ),
        ({"algo.gama": 1}, "Setting algo.gama: there is no such setting. Did you mean 'gamma'?"),
        (
            {"data.time_limt": 1},
            "Setting data.time_limt: there is no such setting. Did you mean 'time_",
        ),
        ({"time_limit": 1}, "Did you mean 'data.time_limit'?"),
        ({"algo": "iqll"}, "there is no algorithm 'iqll'. Did you mean 'iql'?"),
        ({"algo.gamma": 1.5}, "Setting algo.gamma: it should be from 0 to 1, not 1.5."),
        ({"algo.beta": float("nan")}, "Setting algo.beta: it should be at least 0, not nan."),
        ({"algo.hidden": "wide"}, "Setting algo.hidden: it should be a valid tuple"),
        ({"updates": 0}, "Setting updates: it should be greater than 0, not 0."),
        ({"holdout": 1}, "Setting holdout: it should be less than 1"),
        ({"data.columns.rewrd": "r"}, "'rewrd' is not a column role. Did you mean 'reward'?"),
        ({"data": []}, "name the log to train on"),
        ({"algo": {"beta": 3}}, "algo.beta: there is no such setting"),
        ({"resume": True}, "Setting resume: name the run's folder with --out."),
        ({"out": "s3://bucket/run"}, "Setting out: it must be a folder"),
        ({"precision": "tf32"}, "tf32 needs a GPU"),
        ({"stop.patience": 2}, "Setting stop.metric: it goes together with"),
        ({"checkpoint.best": "evaluation/return_mean"}, "needs env and evaluation.every"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(InputError) as error:
        Job(**with_overrides({"data": "logs", "algo": "iql"}, overrides))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "job.yaml, line 2: not valid YAML: 'seed' is set twice"),
        ("algo: [\n", "job.yaml, line 2: not valid YAML"),
        ("- a\n", "holds settings as `key: value` lines"),
        ("seed: !!python/name:os.getcwd\n", "job.yaml, line 1: not valid YAML"),
    ],
)
def test_a_bad_job_file_is_named(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        Job.from_yaml(tmp_path / "job.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_job_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "job.yaml").write_bytes("data: é\r\nalgo: iql\r\n".encode(encoding))
    assert Job.from_yaml(tmp_path / "job.yaml") == Job(data="é", algo="iql")


def test_a_stored_job_holds_no_credentials():
    job = Job(
        data="s3://me:hunter2@bucket/log",
        algo="bc",
        mlflow={"tracking_uri": "postgresql://me:hunter2@db/mlflow"},
        runtime_env={"env_vars": {"AWS_SECRET_ACCESS_KEY": "hunter2", "COLOUR": "blue"}},
    )
    assert "hunter2" not in job.to_yaml()
    stored = {"AWS_SECRET_ACCESS_KEY": "<not stored: secret>", "COLOUR": "blue"}
    assert job.to_dict()["runtime_env"] == {"env_vars": stored}
