"""Other libraries, each in an environment of its own."""

import json
import subprocess
import venv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks.measuring import Measured, measure
from benchmarks.reporting import WORK

REQUIREMENTS = {"d3rlpy": ("torch==2.13.0", "d3rlpy==2.8.1", "gymnasium[mujoco]")}


def run_peer(name: str, task: Mapping[str, Any]) -> tuple[dict[str, Any], Measured]:
    """What the script `run_<name>.py` prints last, given `task` as JSON."""
    script = Path(__file__).with_name(f"run_{name}.py")
    measured = measure([_python(name), script, json.dumps(task, default=str)])
    return json.loads(measured.output.splitlines()[-1]), measured


def _python(name: str) -> Path:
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
