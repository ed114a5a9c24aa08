"""Other libraries, each in an environment of its own."""

import json
import os
import subprocess
import venv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks.support.measuring import Measured, measure
from benchmarks.support.reporting import ROOT, WORK

_TORCH = "torch==2.13.0"
REQUIREMENTS = {
    "d3rlpy": (_TORCH, "d3rlpy==2.8.1", "gymnasium[mujoco]"),
    "torchrl": (_TORCH, "torchrl"),
    "jax": ("jax", "optax"),
    "rllib": (_TORCH, "ray[rllib]==2.61.0", "psutil"),
    "vw": ("vowpalwabbit==9.11.9", "pandas", "pyarrow"),
    "econml": ("econml==0.17.0", "pandas", "pyarrow"),
    "lightgbm": ("lightgbm==4.7.0", "pandas", "pyarrow"),
}


def run_peer(
    name: str, task: Mapping[str, Any], script: str = "run", watch_memory: bool = False
) -> tuple[dict[str, Any], Measured]:
    """What `<script>_<name>.py` prints last, given `task` as JSON."""
    file = Path(__file__).with_name(f"{script}_{name}.py")
    env = os.environ | {"PYTHONPATH": str(ROOT)}  # RLlib starts Ray through offbeat's start-up
    measured = measure([install(name), file, json.dumps(task, default=str)], env, watch_memory)
    return json.loads(measured.output.splitlines()[-1]), measured


def install(name: str) -> Path:
    folder = WORK / "envs" / name
    python, marker = folder / "bin" / "python", folder / "installed.txt"
    wanted = "\n".join(REQUIREMENTS[name])
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not marker.exists() or marker.read_text() != wanted:
            venv.create(folder, with_pip=True, symlinks=True)
            subprocess.run([python, "-m", "pip", "install", "-q", *REQUIREMENTS[name]], check=True)
            marker.write_text(wanted)
    return python
