import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, assert_refused, child_environment, offbeat

EXAMPLES = ROOT / "examples"


def run_example(name, *arguments):
    run = subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments],
        env=child_environment(),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.slow
def test_an_algorithm_and_encoder_in_the_working_folder_train_on_actors(tmp_path):
    shutil.copy(EXAMPLES / "custom_algorithm.py", tmp_path)
    trained = offbeat(
        *("train", EXAMPLES / "demo" / "cartpole.parquet", "--env", "CartPole-v1", "--out", "run"),
        *("--algo", "custom_algorithm:RWR", "--set", "algo.encoder=custom_algorithm:WithSquares"),
        *("--updates", 1000, "--learners", 2, "--set", "mlflow.enabled=false", "--json"),
        cwd=tmp_path,
    )
    assert trained.returncode == 0, trained.stderr
    result = json.loads(trained.stdout)
    assert result["return_mean"] > 2 * result["logged_return_mean"]
    scored = offbeat("evaluate", "run", "--env", "CartPole-v1", "--json", cwd=tmp_path)
    assert json.loads(scored.stdout)["return_mean"] == result["return_mean"]
    elsewhere = offbeat("evaluate", tmp_path / "run", "--env", "CartPole-v1", cwd=ROOT)
    assert_refused(elsewhere, "custom_algorithm:RWR cannot be imported")


@pytest.mark.slow
def test_the_custom_prelearner_beats_its_log(tmp_path):
    output = run_example("custom_prelearner.py", tmp_path / "run")
    logged, learned = map(float, re.findall(r"\d+\.\d", output))
    assert learned > 2 * logged


@pytest.mark.slow
def test_the_goal_conditioned_policy_reaches_goals_that_its_log_never_had(tmp_path):
    output = run_example("goal_conditioned.py", tmp_path / "log.parquet", tmp_path / "run")
    assert int(re.search(r"(\d+)%", output)[1]) >= 90
    source = (EXAMPLES / "goal_conditioned.py").read_text()
    assert not re.search(r"(\.|import |, )_[a-z]", source)  # public names only


@pytest.mark.slow
def test_ray_tune_runs_whole_jobs(tmp_path):
    assert "Best of 2: {'beta':" in run_example("ray_tune.py", tmp_path)
    results = [json.loads(file.read_text()) for file in tmp_path.glob("*/result.json")]
    assert [(each["status"], each["updates"]) for each in results] == [("finished", 600)] * 2
