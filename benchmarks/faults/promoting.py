"""Faults while a run is promoted in a real registry, with and without a verdict.

After each, the alias has to name the old champion or the new, whose policy loads and acts as its
run's does. A second try has to end on the new one, with one version of it, and a way back.
"""

import resource
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd

from benchmarks.faults.children import Child, in_turn
from benchmarks.support.reporting import Result
from offbeat import Job, Trainer, TrainingError, load_policy, promote
from offbeat.tracking.registry import Registry
from offbeat.workflows.promotion import go_back

FAULTS = ("kill", "kill", "kill", "kill_in_a_verdict", "kill_going_back", "race", "fill_the_disk")
CHAMPION, OBS = "models:/m@champion", pd.DataFrame({"obs": [-1.0, 1.0]})
ACTIONS = {"old": [1, 0], "new": [0, 1]}


def set_up(folder: Path) -> None:
    random = np.random.default_rng(0)
    for name, worth in (("old", -1), ("new", 1)):
        log = pd.DataFrame(
            {"obs": random.normal(size=1000), "action": random.integers(2, size=1000)}
        )
        log["reward"] = worth * (log.action == (log.obs > 0)) + random.normal(0, 0.3, 1000)
        log.assign(propensity=0.5).to_parquet(file := folder / f"{name}.parquet")
        algo = {"name": "iql", "hidden": [16], "actor_lr": 0.01, "critic_lr": 0.01}
        settings = {"updates": 150, "holdout": 0.4, "mlflow": {"enabled": False}}
        data = {"source": file, "one_step": True}
        Trainer(Job(data=data, algo=algo, out=folder / name, **settings)).fit()
    promote(folder / "old", CHAMPION)


def promoted(folder: Path, if_better: bool = False, most_bytes: int = -1) -> bool:
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, -1))
    data = folder / "new.parquet" if if_better else None
    return promote(folder / "new", CHAMPION, if_better=if_better, data=data)["promoted"]


def recovered(folder: Path) -> None:
    assert load_policy(CHAMPION).act(OBS).tolist() in ACTIONS.values()
    assert promoted(folder)
    assert load_policy(CHAMPION).act(OBS).tolist() == ACTIONS["new"]
    assert len(Registry().client.search_model_versions()) == 2
    go_back(CHAMPION)
    assert load_policy(CHAMPION).act(OBS).tolist() == ACTIONS["old"]


class Trial:
    def __init__(self, folder: Path, dice: Random) -> None:
        self._dice, self._folder, self._saved = dice, folder / "now", folder / "saved"
        self._folder.mkdir()
        self._environment = {
            "MLFLOW_TRACKING_URI": f"sqlite:///{self._folder / 'mlflow.db'}",
            "OFFBEAT_CACHE": str(folder / "cache"),
            "TMPDIR": str(folder),  # for what the killed leave
        }
        self._child(set_up).result()
        shutil.copytree(self._folder, self._saved)
        self._seconds = {}
        for if_better in (False, True):
            started, child = time.perf_counter(), self._child(promoted, if_better)
            assert child.result() is True
            self._seconds[if_better] = time.perf_counter() - started
            self._end()

    def kill(self, if_better: bool = False) -> bool:
        moment = self._dice.uniform(0, self._seconds[if_better])
        was_running = self._child(promoted, if_better).killed_after(moment)
        return self._end() and was_running

    def kill_in_a_verdict(self) -> bool:
        return self.kill(if_better=True)

    def kill_going_back(self) -> bool:
        self._child(promoted).result()
        child = Child(self._environment, go_back, CHAMPION)
        was_running = child.killed_after(self._dice.uniform(0, self._seconds[False] / 2))
        return self._end() and was_running

    def race(self) -> bool:
        children = [self._child(promoted) for _ in range(2)]
        assert [each.result() for each in children] == [True, True]
        return self._end()

    def fill_the_disk(self) -> bool:
        found = self._child(promoted, False, int(10 ** self._dice.uniform(3, 6.2))).result()
        assert found is True or isinstance(found, TrainingError), found
        return self._end() and found is not True

    def _child(self, call: object, *given: object) -> Child:
        return Child(self._environment, call, self._folder, *given)

    def _end(self) -> bool:
        try:
            assert (found := self._child(recovered).result()) is None, found
        finally:
            shutil.rmtree(self._folder)
            shutil.copytree(self._saved, self._folder)
        return True


def inject(folder: Path, seed: int, faults: int) -> Iterator[Result]:
    return in_turn(Trial(folder, dice := Random(seed)), FAULTS, dice, faults)
