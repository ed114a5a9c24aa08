"""A logged model, loaded by a process of its own."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient

from offbeat.tracking.sinks.mlflow_model import log_policy
from tests.policy.policies import assert_same_actions, policy_of

OBS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)

# With -S no .pth file is read, and so an editable offbeat is not found. The links stand in for a
# site-packages that holds everything else.
WITHOUT_OFFBEAT = """
import importlib.util, json, sys
sys.path.append("packages")
assert importlib.util.find_spec("offbeat") is None
import mlflow, numpy
actions = mlflow.pyfunc.load_model(sys.argv[1]).predict(numpy.load("obs.npy"))
assert "code.zip" in sys.modules["offbeat"].__file__
print(json.dumps(actions.tolist()))
"""


@pytest.mark.slow
def test_the_model_acts_where_offbeat_is_not_installed(tmp_path):
    policy, client = policy_of("iql", "continuous"), MlflowClient()
    policy.save(tmp_path / "policy")
    run = client.create_run(client.create_experiment("models", str(tmp_path / "artifacts")))
    uri = log_policy(client, run, tmp_path / "policy", 0)
    np.save(tmp_path / "obs.npy", OBS)
    (tmp_path / "packages").mkdir()
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "offbeat" not in each.name:
            (tmp_path / "packages" / each.name).symlink_to(each)
    command = [sys.executable, "-I", "-S", "-c", WITHOUT_OFFBEAT, uri]
    output = subprocess.check_output(command, cwd=tmp_path)
    assert_same_actions(json.loads(output), policy.act(OBS))
