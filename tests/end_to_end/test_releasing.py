"""`offbeat train` keeps its private Ray only while it has a use for it."""

import pytest

from benchmarks.support.harness import RunningJob
from tests.support import random_log, write_log


@pytest.mark.slow
@pytest.mark.parametrize(("window_rows", "keeps_ray"), [(20_000, False), (2000, True)])
def test_ray_ends_once_the_rows_are_in_memory(tmp_path, window_rows, keeps_ray):
    log = write_log(tmp_path / "log.parquet", **random_log([50] * 200))
    settings = f"window_rows={window_rows}", "algo.hidden=[8]", "mlflow.enabled=false"
    settings += ("engine=ray",)
    flags = "--algo", "bc", "--updates", 10**9, *(x for each in settings for x in ("--set", each))
    with RunningJob(log, *flags, out=tmp_path / "run") as job:
        job.wait_until(lambda: len(job.checkpoints()) and len(job.rows()) > 2)
        assert ("raylet" in {each.name() for each in job.descendants()}) == keeps_ray
        job.process.terminate()
        assert job.wait(15) == 143, job.output
        assert job.leftovers() == []
    assert job.result["metrics"]["dataset_num_passes_lifetime"] > 2
    assert "Traceback" not in job.output
