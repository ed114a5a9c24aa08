"""Small logs, and the command line as a real process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
OFFBEAT = (sys.executable, "-m", "offbeat")


def write_log(path, **columns):
    """A Parquet file of these columns. A two-dimensional array becomes a list column."""
    cells = {name: list(v) if np.ndim(v[:1]) > 1 else v for name, v in columns.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(cells), path)
    return path


def random_log(lengths, *, seed=0, discrete=False, obs_size=3):
    """Columns of truncated episodes. The first number of an observation is its row."""
    random, rows = np.random.default_rng(seed), sum(lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    obs = random.normal(size=(rows, obs_size))
    obs[:, 0] = np.arange(rows)
    return {
        "episode_id": np.repeat(np.arange(len(lengths)), lengths),
        "obs": obs,
        "action": random.integers(3, size=rows) if discrete else random.uniform(-1, 1, (rows, 2)),
        "reward": random.normal(size=rows),
        "next_obs": np.roll(obs, -1, axis=0),
        "truncated": np.append(step[1:] == 0, True),
    }


def child_environment(**extra):
    """This environment, in which a child process imports this checkout from any folder."""
    return {**os.environ, "PYTHONPATH": str(ROOT), **extra}


def offbeat(*arguments, cwd, env=None, timeout=300):
    return subprocess.run(
        [*OFFBEAT, *map(str, arguments)],
        cwd=cwd,
        env=env or child_environment(),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def assert_refused(process, *words):
    """Exit status 2 with one message that holds all the words."""
    assert process.returncode == 2, process.stderr
    assert "Traceback" not in process.stderr
    assert process.stderr.count("Error:") == 1
    for word in words:
        assert word in process.stderr.partition("Error:")[2]
