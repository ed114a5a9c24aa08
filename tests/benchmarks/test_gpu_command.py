"""`make gpu` on the CPU, so that it still works when a GPU is at hand."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT, child_environment

# What a GPU machine's image may well lack.
ABSENT = ("ray", "mlflow", "duckdb", "gymnasium", "lightgbm")


@pytest.mark.slow
def test_it_runs_every_part_without_ray_or_mlflow(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))"
    )
    env = child_environment(PYTHONPATH=f"{tmp_path}:{ROOT}", CUDA_VISIBLE_DEVICES="")
    flags = f"GPU_FLAGS=--seconds 0.05 --out {tmp_path / 'gpu.json'}"
    command = ["make", "gpu", f"PYTHON={sys.executable}", flags]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=480)
    assert done.returncode == 0, done.stdout + done.stderr
    record = json.loads((tmp_path / "gpu.json").read_text())
    assert record["tests"]["passed"] > 50
    assert record["resume"]["weights_sha256"] == record["job"]["weights_sha256"]
    assert record["learner"]["iql members=2"] > 0
