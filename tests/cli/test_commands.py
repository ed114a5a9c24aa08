import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from offbeat import InputError, OfflineData, load_policy
from offbeat.cli.main import cli
from tests.support import ROOT, assert_refused, offbeat, random_log, write_log


def in_process(*arguments):
    result = CliRunner().invoke(cli, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_the_demo_beats_its_log_and_its_policy_can_be_scored_and_recorded(tmp_path):
    run = tmp_path / "run"
    trained = offbeat(
        "train", "--config", "examples/demo/job.yaml", "--out", run, "--json", cwd=ROOT
    )
    assert trained.returncode == 0, trained.stderr
    result = json.loads(trained.stdout)
    assert result["return_mean"] > 3 * result["logged_return_mean"]
    assert "update 3,000/3,000" in trained.stderr
    assert "\x1b" not in trained.stderr

    scores = in_process("evaluate", run, "--env", "CartPole-v1", "--episodes", 20)
    assert scores["return_mean"] == result["return_mean"]
    short = in_process("evaluate", run, "--env", "CartPole-v1", "--gamma", 0.5, "--horizon", 3)
    assert short["returns"] == [1.75] * 10
    with pytest.raises(InputError, match="gives observations of 3 numbers, but the policy has 4"):
        in_process("evaluate", run, "--env", "Pendulum-v1")

    out = tmp_path / "sampled.parquet"
    in_process(
        "record", "--env", "CartPole-v1", "--policy", run, "--sample", "--episodes", 2, "--out", out
    )
    table = pq.read_table(out).to_pydict()
    expected = load_policy(run).log_prob(table["obs"], table["action"])
    np.testing.assert_allclose(table["log_propensity"], expected, atol=1e-5)


def test_a_recorded_log_replays_in_its_environment_and_reads_back(tmp_path):
    import gymnasium

    arguments = (
        "record",
        "--env",
        "Pendulum-v1",
        "--episodes",
        34,
        "--seed",
        5,
        "--out",
        tmp_path / "log",
    )
    recorded, data = in_process(*arguments), OfflineData(tmp_path / "log")
    assert (recorded["rows"], data.accounting.transitions, data.accounting.episodes) == (
        6800,
        6800,
        34,
    )
    assert (data.return_mean, data.warnings) == (pytest.approx(recorded["return_mean"]), [])
    last, env = pq.read_table(tmp_path / "log")[-200:].to_pydict(), gymnasium.make("Pendulum-v1")
    assert env.reset(seed=5 + 33)[0].tolist() == last["obs"][0]
    assert [env.step(np.float32(action))[1] for action in last["action"]] == last["reward"]
    assert last["log_propensity"][0] == pytest.approx(-np.log(4))
    with pytest.raises(InputError, match="never overwritten"):
        in_process(*arguments)


def bad_log(folder, kind):
    columns = random_log([5, 5])
    if kind == "empty folder":
        return folder.mkdir()
    if kind == "missing column":
        del columns["action"]
    columns["obs"][7, 1] = np.nan if kind == "NaN" else 0
    columns["reward"][4] = np.inf if kind == "infinite" else 0
    rows = 0 if kind == "zero rows" else 10
    return write_log(
        folder / "part.parquet", **{name: v[:rows].tolist() for name, v in columns.items()}
    )


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("empty folder", ["logs: the folder is empty"]),
        ("zero rows", ["logs", "zero rows"]),
        ("missing column", ["logs/part.parquet", "no action column", "--column action=NAME"]),
        ("NaN", ["logs/part.parquet, row 7, column obs", "NaN"]),
        ("infinite", ["logs/part.parquet, row 4, column reward", "infinite"]),
    ],
)
def test_bad_data_exits_2_with_the_cause_and_place(tmp_path, kind, words):
    bad_log(tmp_path / "logs", kind)
    assert_refused(offbeat("train", "logs", "--algo", "iql", "--out", "run", cwd=tmp_path), *words)
    assert not (tmp_path / "run").exists()


def test_a_mistyped_key_is_refused_before_anything_else_is_looked_at(tmp_path):
    arguments = "train", "absent", "--algo", "iql", "--address", "127.0.0.1:1", "--learners", 1
    assert_refused(offbeat(*arguments, "--set", "algo.expectil=0.9", cwd=tmp_path), "'expectile'")


@pytest.mark.parametrize("name", ["inspect", "convert", "train", "sweep", "evaluate", "select"])
def test_every_command_that_prepares_a_log_takes_an_engine(name):
    assert "--engine [auto|ray|local]" in CliRunner().invoke(cli, [name, "--help"]).output
