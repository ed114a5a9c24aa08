"""Holding out the future."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from offbeat import Job, OfflineData, Trainer
from offbeat.datasets.streaming.blocks import blocks_of
from offbeat.errors import InputError
from offbeat.training.config.remembered import data_options_of
from offbeat.training.config.secrets import without_secrets
from offbeat.workflows.plan import Plan

ROW = np.arange(48)
DATES = [datetime(2024, 1, 1, tzinfo=UTC) + timedelta(hours=int(row)) for row in ROW]
QUICK = {"algo": {"name": "bc", "hidden": [4]}, "updates": 2, "mlflow": {"enabled": False}}


def log(**more):
    """Episodes of five steps, an hour apart. The observation is the row's number."""
    columns = {"episode": ROW // 5, "step": ROW % 5, "obs": ROW * 1.0, "action": ROW % 2}
    ends = (ROW % 5 == 4) | (ROW[-1] == ROW)
    return pa.table(columns | {"reward": ROW * 0.5, "terminated": ends} | more)


def side(data, held_out):
    [block] = blocks_of(data.members, data.spec, held_out)
    return block.load()


@pytest.mark.parametrize(
    ("times", "after"),
    [
        (DATES, date(2024, 1, 2)),
        ([each.isoformat() for each in DATES], "2024-01-02T01:00+01:00"),
        ([int(each.timestamp()) * 10**9 for each in DATES], "2024-01-02"),
        (ROW * 10, "240"),
    ],
)
def test_rows_from_the_time_on_are_held_out_and_an_episode_is_cut_there(times, after):
    data = OfflineData(log(timestamp=times), holdout_after=after)
    past, future = side(data, False), side(data, True)
    assert sorted(past["obs"][:, 0]) == list(range(24))
    assert sorted(future["obs"][:, 0]) == list(range(24, 48))
    assert not past["terminated"][past["obs"][:, 0] == 23].any()
    assert data.spec.statistics.obs.high == (23,)
    assert data.digest == OfflineData(log(timestamp=times)).digest


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ({}, {"holdout_after": 3}, "needs a column that says when.*--column time=NAME"),
        ({"date": [None, *DATES[1:]]}, {"holdout_after": "2024-01-02"}, "1 of its rows have no"),
        ({"date": DATES}, {"holdout_after": "2023-12"}, "nothing to train on.*from 2024-01-01"),
        ({"date": DATES}, {"holdout_after": "2025-01-01"}, "out nothing.*to 2024-01-02T23:00"),
        ({"date": DATES}, {"holdout_after": 7}, "is a number, but date holds dates"),
        ({"week": ROW}, {"holdout_after": "2024-01-02"}, "is a date, but week holds plain"),
        ({"week": ROW}, {"holdout_after": "Monday"}, "'Monday' is no number and no ISO"),
        ({"week": ROW}, {"holdout_after": 9, "holdout": 0.2}, "not both"),
    ],
)
def test_what_cannot_be_split_is_refused(more, options, message):
    with pytest.raises(InputError, match=message):
        OfflineData(log(**more), **options)


def test_the_job_key_stands_at_the_top_or_under_data_and_a_sweeps_default_yields():
    job = Job(data="log", holdout_after=date(2024, 1, 2), **QUICK)
    assert job == Job(data={"source": "log", "holdout_after": "2024-01-02"}, **QUICK)
    with pytest.raises(InputError, match="not both"):
        Job(data="log", holdout_after=3, holdout=0.1, **QUICK)
    sweep = {"out": "out", "grid": {"seed": [1]}, **QUICK}
    for own in ({"data": "log", "holdout_after": 3}, {"data": {"source": "a", "holdout_after": 3}}):
        [member] = Plan.of(sweep | own).members
        assert (member.job.holdout, member.job.data.holdout_after) == (0, 3)
    stored = without_secrets(sweep | {"data": "log", "holdout_after": date(2024, 1, 2)})
    assert Plan.of(stored).members[0].job.data == job.data


@pytest.mark.slow
def test_a_run_measures_the_future_and_resumes_only_with_the_same_holdout(tmp_path):
    pq.write_table(log(date=DATES, user=ROW // 10), tmp_path / "log")

    def train(name, options, **settings):
        own = {"data": {"source": tmp_path / "log", **options}, "out": tmp_path / name}
        trainer = Trainer(Job(**QUICK | own | settings, resume=True))
        return trainer.fit(), trainer.job

    result, job = train("timed", {"keep": "user"}, holdout_after="2024-01-02")
    assert "held_out/action_agreement" in result["metrics"]
    assert not {"keep", "holdout_after"} & data_options_of(job.to_dict()).keys()
    assert train("timed", {}, holdout_after="2024-01-02", updates=4)[0]["updates"] == 4
    with pytest.raises(InputError, match="holdout_after was 2024-01-02 and is now None"):
        train("timed", {}, updates=6)
    train("grouped", {}, holdout=0.5)
    with pytest.raises(InputError, match="holdout's group was None and is now user"):
        train("grouped", {"columns": {"group": "user"}}, holdout=0.5, updates=4)
