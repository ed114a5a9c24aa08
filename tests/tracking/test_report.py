import json
import re
import time

import numpy as np
import pytest

from offbeat import Trainer, select
from offbeat.learners.fast.kernels import library
from offbeat.tracking.run_files import RunFiles
from tests.support import random_log, write_log


def test_the_report_needs_nothing_else_puts_the_verdict_first_and_keeps_text_as_text(
    make_job, tmp_path
):
    columns = random_log([5] * 40) | {"action": ["<script>alert(1)</script>", "b", "b", "b"] * 50}
    columns["<img src=x>"] = np.zeros(200)
    log = write_log(tmp_path / "<b>.parquet", **columns)
    job = make_job(data=str(log), holdout=0.5, algo="bc", algo__lr=0.05)
    Trainer(job).fit()
    select(job.out, log, fqe_updates=20)
    page = (job.out / "report.html").read_text()
    sections = re.findall(r'id="(\w+)"', page)
    assert (sections[0], sections[-4:]) == ("verdict", ["estimates", "curves", "data", "actions"])
    assert not re.search(r"<(script|img|link|b>\.)|https?://", page)
    assert "&lt;script&gt;" in page
    [actions] = RunFiles(job.out).facts().actions
    assert (actions.logged, actions.learned) == (
        pytest.approx((0.25, 0.75), abs=0.05),
        pytest.approx((0, 1), abs=0.15),
    )


def dawdle(episodes, spec):
    time.sleep(0.3)
    return episodes


@pytest.mark.parametrize(
    ("settings", "limit"),
    [({}, "learning"), ({"window_rows": 64, "prelearner__transforms": [dawdle]}, "pre-learning")],
)
def test_a_profile_names_the_stage_that_limits_the_job_and_changes_no_weight(
    make_job, settings, limit
):
    job = make_job(profile=True, updates=20, **settings)
    result = Trainer(job).fit()
    assert json.loads((job.out / "profile.json").read_text())["limited_by"] == limit
    assert ("offbeat::forward" if library.load() else "aten::mm") in {
        each["name"] for each in json.loads((job.out / "trace.json").read_text())["traceEvents"]
    }
    if not settings:
        assert (
            result["weights_sha256"]
            == Trainer(make_job("plain", updates=20)).fit()["weights_sha256"]
        )
