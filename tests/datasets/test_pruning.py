"""Pruning takes the oldest first, and nothing that is in use or is not the cache's own."""

import json
import os
import subprocess
import sys
import time

import pytest

from offbeat import InputError, OfflineData
from offbeat.datasets import pruning
from tests.datasets.logs import run, write_csv
from tests.datasets.prepare.test_extension import add, log_of
from tests.datasets.test_cache import STALL_AFTER_THE_SHARDS
from tests.support import child_environment

HOLD = """
import sys, time
from offbeat import OfflineData
[stream] = OfflineData(sys.argv[1]).sample(2)
print(flush=True)
time.sleep(60)
"""


def listed():
    return json.loads(run("cache", "list", "--json"))


def logs():
    return [os.path.basename(each["sources"][0]) for each in listed()["entries"]]  # noqa: PTH119


def age(days):
    for entry in pruning.entries():
        for file in entry.place.children():
            os.utime(file.path, (moment := file.mtime_ns / 1e9 - days * 86_400, moment))


def test_by_age_and_by_size_the_least_recently_used_go(tmp_path):
    files = {name: write_csv(tmp_path / f"{name}.csv") for name in "abcd"}
    for name in "abcda":
        age(1)
        OfflineData(files[name])
    assert logs() == ["b.csv", "c.csv", "d.csv", "a.csv"]
    assert "Would remove 2 entries" in run("cache", "prune", "--older-than", "36h", "--dry-run")
    assert "Removed 1 entry" in run("cache", "prune", "--older-than", "60h")
    run("cache", "prune", "--max-size", f"{listed()['bytes'] - 1}B")
    assert logs() == ["d.csv", "a.csv"]
    assert "a.csv" in run("cache", "list")


@pytest.mark.parametrize("script", [HOLD, STALL_AFTER_THE_SHARDS], ids=["reading", "preparing"])
def test_what_a_job_uses_stays_until_it_is_killed(tmp_path, script):
    arguments = ["inspect"] * (script != HOLD) + [write_csv(tmp_path / "log.csv")]
    command = [sys.executable, "-c", script, *arguments]
    with subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            assert "since running jobs use it" in run("cache", "prune", "--max-size", "0")
            assert [each["in_use"] for each in listed()["entries"]] == [True]
        finally:
            job.kill()
    run("cache", "prune", "--max-size", "0")
    assert list((tmp_path / "cache").iterdir()) == []


def test_shards_that_days_share_count_once_and_outlive_the_older_entry(tmp_path):
    log = log_of(1000, steps=(4, 5)).assign(obs_word="web", action="none")
    for rows in (log[:3800], log[3800:]):
        add(tmp_path / "log", rows)
        time.sleep(0.02)
        data = OfflineData(tmp_path / "log")
    found = listed()
    assert found["bytes"] < 0.7 * sum(each["bytes"] for each in found["entries"])
    run("cache", "prune", "--max-size", "0")
    assert [each["files"] for each in listed()["entries"]] == [2]
    assert len(data.sample(8)[0].peek(4000)["obs"]) == 4000


def test_the_users_own_files_stay(tmp_path):
    run("convert", write_csv(tmp_path / "cache" / "log.csv"), tmp_path / "cache" / "mine")
    (hashed := tmp_path / "cache" / ("d41d8cd9" * 4)).mkdir()
    write_csv(hashed / "log.csv")
    run("cache", "prune", "--older-than", "0s")
    assert (hashed / "log.csv").exists()
    assert OfflineData(tmp_path / "cache" / "mine").accounting.rows == 5
    assert (tmp_path / "cache" / "log.csv").exists()


@pytest.mark.parametrize("flag", ["--max-size", "--older-than"])
def test_an_odd_limit_is_named(flag):
    with pytest.raises(InputError, match=f"{flag}.*plenty"):
        run("cache", "prune", flag, "plenty")
