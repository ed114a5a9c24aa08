import pytest

from offbeat import Job
from offbeat.training.config.job_files import with_overrides
from tests.support import random_log, write_log


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "log.parquet", **random_log([20] * 10))


@pytest.fixture
def make_job(tmp_path, log):
    """A quick job. In the keyword arguments, `__` stands for the dot in a setting's name."""

    def make(out="run", **overrides):
        settings = {
            "data": str(log),
            "algo": {"name": "iql", "hidden": [16]},
            "updates": 40,
            "batch_size": 16,
            "dataset_num_iters_per_learner": 10,
            "out": tmp_path / out,
            "mlflow": {"enabled": False},
        }
        dotted = {key.replace("__", "."): value for key, value in overrides.items()}
        return Job(**with_overrides(settings, dotted))

    return make
