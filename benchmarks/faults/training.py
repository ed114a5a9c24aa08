"""Faults in real two-learner streaming jobs.

Jobs alternate between a private Ray and a two-node cluster on loopback, and each takes five faults
at seeded updates. A killed driver is started again with the same command, as a scheduler would.
Every job has to end on the weights of one that was left alone, with each iteration recorded once.
"""

import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import click
import psutil

from benchmarks.support import synthetic
from benchmarks.support.harness import RunningJob, titled
from benchmarks.support.reporting import Result
from offbeat.runtime.local_cluster import LocalCluster

UPDATES, ITERATION, FAULTS_A_JOB = 1500, 50, 5
FAULTS = (
    "kill_learner",
    "freeze_learner",
    "kill_reader",
    "kill_driver",
    "kill_driver_in_checkpoint",
    "kill_learner_in_checkpoint",
)
LEARNER, READER = "ray::LearnerWorker", "ray::MapBatches"


class Trial:
    """One run folder, and the drivers that it takes to finish it."""

    def __init__(self, folder: Path, name: str, cluster: LocalCluster | None, seed: int) -> None:
        self._folder, self._out, self._cluster = folder, folder / name, cluster
        self._random = random.Random(seed)
        self._jobs = ExitStack()
        self.left_behind = 0
        self.job = self._start()

    def kill_learner(self) -> None:
        self._learner().kill()

    def freeze_learner(self) -> None:
        self._learner().suspend()

    def kill_reader(self) -> None:
        workers = titled(self._processes(), "ray::")

        def killed_one() -> bool:
            for reader in titled(workers, READER):
                reader.kill()
                return True
            return False

        self.job.wait_until(killed_one, pause=0.001)

    def kill_node(self) -> None:
        assert self._cluster is not None
        self._cluster.kill_node(self._cluster.nodes[-1])
        self._cluster.add_node(num_cpus=1, wait=False)

    def kill_driver(self) -> None:
        self.job.descendants()
        self.job.process.kill()
        self.job.wait()
        self._count_leftovers()
        self.job = self._start()

    def kill_driver_in_checkpoint(self) -> None:
        with self._paused_in_checkpoint():
            self.kill_driver()

    def kill_learner_in_checkpoint(self) -> None:
        with self._paused_in_checkpoint():
            self.kill_learner()

    def updates(self) -> int:
        saved = self.job.checkpoints()
        return int(saved[-1].name.removeprefix("update-")) if saved else 0

    def reach(self, updates: int) -> None:
        self.job.wait_until(lambda: self.updates() >= updates, pause=0.02)

    def finish(self) -> str | None:
        """The weights' hash, if the job ends well and its records are whole."""
        status = self.job.wait()
        self._count_leftovers()
        recorded = [int(row["updates"]) for row in self.job.rows()]
        if status or recorded != list(range(ITERATION, UPDATES + 1, ITERATION)):
            click.echo(self.job.output, err=True)
            return None
        return str(self.job.result["weights_sha256"])

    def close(self) -> None:
        self._jobs.close()

    def _start(self) -> RunningJob:
        settings = {
            "algo.hidden": "[64,64]",
            "window_rows": 3200,
            "faults.deadline": 5,
            "faults.max_restarts": 4 * FAULTS_A_JOB,
            "mlflow.enabled": False,
        }
        environment = self._cluster.environment if self._cluster else {"RAY_ADDRESS": "local"}
        job = RunningJob(
            *(self._folder / "log.parquet", "--algo", "marwil", "--learners", 2, "--resume"),
            *("--updates", UPDATES, "--updates-per-iteration", ITERATION, "--batch-size", 32),
            *(f"--set={key}={value}" for key, value in settings.items()),
            out=self._out,
            env={"OFFBEAT_CACHE": str(self._folder / "cache"), **environment},
        )
        return self._jobs.enter_context(job)

    def _processes(self) -> list[psutil.Process]:
        return self._cluster.processes() if self._cluster else self.job.descendants()

    def _learner(self) -> psutil.Process:
        return self._random.choice(titled(self._processes(), LEARNER))

    def _count_leftovers(self) -> None:
        deadline = time.monotonic() + 10
        while (left := {*self.job.descendants(), *titled(self._processes(), LEARNER)}) and (
            time.monotonic() < deadline
        ):
            time.sleep(0.1)
        self.left_behind += len(left)

    @contextmanager
    def _paused_in_checkpoint(self) -> Iterator[None]:
        driver = self.job.process

        def is_writing() -> bool:
            return any((self._out / "checkpoints").glob("*.partial"))

        def paused() -> bool:
            if is_writing():
                driver.suspend()
                time.sleep(0.02)
                if is_writing():
                    return True
                driver.resume()
            return False

        self.job.wait_until(paused, pause=0.0005)
        yield
        with suppress(psutil.NoSuchProcess):
            driver.resume()


def run_trial(folder: Path, number: int, seed: int, faults: int) -> Result:
    dice, injected = random.Random(f"{seed} {number}"), []
    with ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(num_cpus=1)) if number % 2 else None
        if cluster:
            cluster.add_node(num_cpus=1)
        trial = Trial(folder, f"run-{number}", cluster, dice.getrandbits(32))
        stack.callback(trial.close)
        kinds = dice.sample([*FAULTS, *["kill_node"] * (2 if cluster else 0)], faults)
        marks = sorted(dice.sample(range(ITERATION, UPDATES * 2 // 3, ITERATION), faults))
        weights, hung, floor = None, False, 0
        try:
            with suppress(ChildProcessError):  # the job ended first, and `finish` judges how
                for kind, mark in zip(kinds, marks, strict=True):
                    trial.reach(max(mark, floor))
                    time.sleep(dice.uniform(0, 0.1))
                    click.echo(f"job {number}, update {trial.updates()}: {kind}", err=True)
                    getattr(trial, kind)()
                    injected.append(kind)
                    # Two checkpoints on, the job has surely got past the fault.
                    floor = trial.updates() + 2 * ITERATION
            weights = trial.finish()
        except TimeoutError as error:
            click.echo(error, err=True)
            hung = True
    return {
        "ray": "cluster" if cluster else "private",
        "faults": injected,
        "weights": weights,
        "hung": hung,
        "left_behind": trial.left_behind,
    }


def inject(folder: Path, seed: int, faults: int) -> Iterator[Result]:
    synthetic.write_log(folder / "log.parquet", synthetic.seeds_for(50_000))
    expected = run_trial(folder, 0, seed, faults=0)["weights"]
    for number in count(1):
        run = run_trial(folder, number, seed, min(faults, FAULTS_A_JOB))
        yield run | {"lost": run["weights"] is None or run["weights"] != expected}
        if not run["faults"] or (faults := faults - len(run["faults"])) <= 0:
            return
