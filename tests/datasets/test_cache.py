"""A store is either whole and current, or not there."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from offbeat import OfflineData
from offbeat.datasets.prepare.preparation import Preparation
from tests.datasets.logs import prepared, run, transitions, with_cell, write_csv
from tests.support import child_environment

STALL_AFTER_THE_SHARDS = """
import sys, time
from offbeat.cli.main import main
from offbeat.datasets.prepare.preparation import Preparation
run = Preparation.run
Preparation.run = lambda *arguments: (run(*arguments), print(flush=True), time.sleep(60))
main()
"""


@pytest.fixture
def preparations(monkeypatch):
    """Grows by one for each log that is really prepared."""
    calls, original = [], Preparation.run

    def counted(self, *arguments):
        calls.append(self)
        time.sleep(0.1)  # lets rivals arrive
        return original(self, *arguments)

    monkeypatch.setattr(Preparation, "run", counted)
    return calls


def test_options_that_change_no_row_share_an_entry(tmp_path, preparations):
    path = write_csv(tmp_path / "log.csv", with_cell(0, "action", "0.5"))
    assert OfflineData(path, normalized_actions=True).spec.actions.logged_normalized
    assert not OfflineData(path).spec.actions.logged_normalized
    prepared(path, on_bad_rows="drop-episode")
    assert len(preparations) == 1
    prepared(path, time_limit=3)
    assert len(preparations) == 2


def test_a_change_that_keeps_size_and_time_is_noticed(tmp_path):
    path = write_csv(tmp_path / "log.csv")
    before = path.stat()
    assert prepared(path).manifest.profile.returns.mean == (3.0,)
    write_csv(path, with_cell(0, "reward", "9.5"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert prepared(path).manifest.profile.returns.mean == (7.0,)


def test_a_damaged_entry_is_prepared_again(tmp_path):
    path = write_csv(tmp_path / "log.csv")
    expected = transitions(store := prepared(path))
    Path(store.shards[0].path).write_bytes(b"PAR1")
    assert transitions(prepared(path)) == expected


def test_concurrent_jobs_prepare_once(tmp_path, preparations):
    path = write_csv(tmp_path / "log.csv")
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(prepared, [path] * 4))
    assert [len(transitions(store)) for store in stores] == [5] * 4
    assert len(preparations) == len(list((tmp_path / "cache").iterdir())) == 1


@pytest.mark.parametrize("command", ["inspect", "convert"])
def test_a_killed_job_leaves_no_store_and_the_next_clears_up(tmp_path, command):
    folder = tmp_path / "cache"
    arguments = [
        command,
        write_csv(tmp_path / "log.csv"),
        *[folder / "out"] * (command == "convert"),
    ]
    with subprocess.Popen(
        [sys.executable, "-c", STALL_AFTER_THE_SHARDS, *arguments],
        env=child_environment(),
        stdout=subprocess.PIPE,
    ) as job:
        stalled = job.stdout.readline()
        job.kill()
    assert stalled == b"\n"
    assert list(folder.rglob("shard-*.parquet"))
    assert all(entry.name.startswith(".") for entry in folder.iterdir())

    assert "5 = 5 transitions" in run(*arguments)
    [store] = folder.iterdir()
    assert len(transitions(prepared(store))) == 5
