"""Faults while a day is added to a log, in which episodes run over midnight.

After each, the next job has to get the rows, the holdout and the statistics of a fresh preparation,
and a prune has to leave nothing of the broken one.
"""

import hashlib
import resource
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.faults.children import Child, in_turn
from benchmarks.growing import write_day
from benchmarks.support.reporting import Result
from offbeat import InputError, OfflineData
from offbeat.datasets import pruning
from offbeat.datasets.streaming.blocks import blocks_of

FAULTS = ("kill", "kill", "kill_a_rival", "fill_the_disk", "prune_meanwhile", "kill_a_prune")
FAULTS += ("damage_the_cache", "cut_the_new_file")
DAYS, ROWS = 3, 50_000


def contents(log: Path, most_bytes: int = -1) -> tuple[object, ...]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, -1))
    data, found = OfflineData(log, holdout=0.2, engine="local"), []
    for held_out in (False, True):
        blocks = [block.load() for block in blocks_of(data.members, data.spec, held_out)]
        rows = np.vstack([np.c_[each["obs"], each["next_obs"]][each.keep] for each in blocks])
        found.append(hashlib.sha256(np.sort(rows.sum(1)).tobytes()).hexdigest())
    return data.accounting, *found, np.round(data.spec.statistics.obs.mean, 9).tolist()


def pruned(seconds: float = 0) -> int:
    """The bytes that are left."""
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pruning.prune(most_bytes=0)
    return pruning.total_size(pruning.prune(most_bytes=0)[1])


class Trial:
    def __init__(self, folder: Path, dice: Random) -> None:
        self._dice, self._log, self._cache = dice, folder / "log", folder / "cache"
        self._log.mkdir()
        self._new, self._aside = self._log / f"{DAYS - 1}.parquet", folder / "new.parquet"
        for day in range(DAYS):
            write_day(self._log / f"{day}.parquet", day, ROWS, is_continuing=True)
        self._expected = self._child(contents, self._log).result()
        self._begin()
        started = time.perf_counter()
        self._end()
        self._seconds = (time.perf_counter() - started) / 2

    def kill(self) -> bool:
        self._begin()
        was_running = self._child(contents, self._log).killed_after(self._moment())
        return self._end() and was_running

    def kill_a_rival(self) -> bool:
        self._begin()
        rival, other = (self._child(contents, self._log) for _ in range(2))
        was_running = rival.killed_after(self._moment())
        assert other.result() == self._expected
        return self._end() and was_running

    def fill_the_disk(self) -> bool:
        self._begin()
        found = self._child(contents, self._log, int(10 ** self._dice.uniform(2, 6.7))).result()
        assert found == self._expected or "Cannot write the prepared store" in str(found), found
        return self._end() and found != self._expected

    def prune_meanwhile(self) -> bool:
        self._begin()
        job = self._child(contents, self._log)
        time.sleep(self._moment() / 4)
        pruner = self._child(pruned, self._seconds)
        assert (found := job.result()) == self._expected, found
        assert isinstance(found := pruner.result(), int), found
        return self._end()

    def kill_a_prune(self) -> bool:
        self._begin()
        was_running = self._child(pruned).killed_after(self._dice.uniform(0, 0.015))
        return self._end() and was_running

    def damage_the_cache(self) -> bool:
        self._begin()
        file = self._dice.choice(
            sorted(each for each in self._cache.glob("*/*") if each.stat().st_size)
        )
        if self._dice.random() < 0.5:
            file.unlink()
        else:
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        return self._end()

    def cut_the_new_file(self) -> bool:
        self._begin()
        whole = self._new.read_bytes()
        self._new.write_bytes(whole[: self._dice.randrange(len(whole))])
        found = self._child(contents, self._log).result()
        self._new.write_bytes(whole)
        assert isinstance(found, InputError) and self._new.name in str(found), found
        return self._end()

    def _child(self, *call: object) -> Child:
        return Child({"OFFBEAT_CACHE": str(self._cache)}, *call)

    def _moment(self) -> float:
        return self._dice.uniform(0, self._seconds)

    def _begin(self) -> None:
        """The cache holds the log as it was before its last day."""
        shutil.rmtree(self._cache)
        self._new.rename(self._aside)
        self._child(contents, self._log).result()
        self._aside.rename(self._new)

    def _end(self) -> bool:
        assert (found := self._child(contents, self._log).result()) == self._expected, found
        assert self._child(pruned).result() == 0
        left = [each for each in self._cache.rglob("*") if each.is_file() and each.stat().st_size]
        assert not left, left
        return True


def inject(folder: Path, seed: int, faults: int) -> Iterator[Result]:
    return in_turn(Trial(folder, dice := Random(seed)), FAULTS, dice, faults)
