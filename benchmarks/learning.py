"""What each algorithm learns, beside d3rlpy on equal updates and settings.

    python -m benchmarks.learning [TASK[/ALGO]]... [--jobs N] [--no-peer]

A score is the final policy's mean return in 30 episodes, which start from the same seeds for both.
Settings are offbeat's defaults, with 2x256 networks but for auto. A run takes one core, and all
take some hours. Finished runs are kept in benchmarks/.work/learning, so a stopped table carries on;
empty that folder after changing an algorithm's code. Hopper needs `pip install '.[benchmarks]'`.
"""

import hashlib
import json
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import click

from benchmarks.peers import run_peer
from benchmarks.support.jobs import offbeat, scratch
from benchmarks.support.reporting import WORK, Result, Target, benchmark_command, conclude, show
from benchmarks.support.tasks import TASKS
from offbeat import Job
from offbeat.algos.registry import to_settings
from offbeat.training.inputs import open_data
from offbeat.training.suiting import suited_job
from offbeat.training.surveying import traits_of

SEEDS, EPISODES, HIDDEN = 3, 30, [256, 256]
MOST_OF_THE_WAY = 0.9  # from the log to the best named algorithm, for auto
_KEPT = ("return_mean", "logged_return_mean", "algorithm", "wall_seconds")


@dataclass(frozen=True)
class Row:
    task: str
    algo: str
    at_least: float | None = None
    batch_size: int = 256
    peer_seeds: int = SEEDS
    n_step: int = 1  # our default for the algorithm, which d3rlpy is then given too

    def __str__(self) -> str:
        return f"{self.task}/{self.algo}"


ROWS = (
    *(Row("pendulum", algo, -165) for algo in ("iql", "td3bc", "rebrac", "awac")),
    Row("pendulum", "cql", -250, batch_size=64),  # it evaluates 31 actions a row
    *(Row("cartpole", algo, 350, n_step=3) for algo in ("cql", "bcq")),
    Row("cartpole", "iql", 350, peer_seeds=0),
    Row("catch", "cql", 0.9, batch_size=64, peer_seeds=0),
    *(Row("hopper", algo, peer_seeds=1) for algo in ("bc", "iql", "td3bc")),
    Row("hopper", "rebrac"),  # here its score varies widely with the seed
    *(Row(task, "bc", peer_seeds=0) for task in ("pendulum", "cartpole", "catch")),
    *(Row(task, "auto", peer_seeds=0) for task in TASKS),
)


@cache
def settings_of(row: Row) -> dict[str, Any]:
    """With the defaults that offbeat suits to the log."""
    job = Job(data=TASKS[row.task].log(), algo={"name": row.algo, "hidden": HIDDEN}, engine="local")
    data = open_data(job)
    return to_settings(suited_job(job, lambda: traits_of(data), data.spec).algo)


def score(row: Row, library: str, seed: int) -> Result:
    task = TASKS[row.task]
    run = {
        "algo": settings_of(row),
        "env": task.env,
        "episodes": EPISODES,
        "updates": task.updates,
        "batch_size": row.batch_size,
        "seed": seed,
    }
    if row.n_step > 1:
        run["n_step"] = row.n_step
    key = hashlib.sha256(json.dumps(run).encode()).hexdigest()[:8]
    file = WORK / "learning" / f"{row.task}-{row.algo}-{library}-{seed}-{key}.json"
    if not file.exists():
        if library == "d3rlpy":
            result = run_peer(library, run | {"data": task.log()})[0]
        else:
            sizes = ("--updates", task.updates, "--batch-size", row.batch_size)
            sizes += ("--set", f"algo.hidden={HIDDEN}")
            with scratch() as folder:
                measured = offbeat(
                    folder,
                    *("train", task.log(), *task.flags, "--env", task.env, "--algo", row.algo),
                    *(() if row.algo == "auto" else sizes),
                    *("--seed", seed, "--set", f"evaluation.episodes={EPISODES}"),
                    *("--set", "mlflow.enabled=false", "--out", folder / "run"),
                )
            result = json.loads(measured.output) | {"wall_seconds": measured.seconds}
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({k: result.get(k) for k in _KEPT}))
    return {"row": str(row), "library": library, "seed": seed, **json.loads(file.read_text())}


def judge(rows: list[Row], runs: list[Result]) -> tuple[list[Result], list[Target]]:
    lines, targets, medians = [], [], {}
    for row in rows:
        own = [run for run in runs if run["row"] == str(row)]
        ours, theirs = (
            [run["return_mean"] for run in own if run["library"] == name]
            for name in ("offbeat", "d3rlpy")
        )
        median, logged = statistics.median(ours), own[0]["logged_return_mean"]
        medians[str(row)] = median
        listed = [", ".join(f"{value:.4g}" for value in side) for side in (ours, theirs)]
        lines.append(
            {
                "row": str(row),
                "logged": logged,
                "median": median,
                "ours": listed[0],
                "theirs": listed[1],
            }
        )
        if row.at_least is not None:
            targets.append(Target(str(row), median, low=row.at_least))
        elif row.algo != "bc":
            targets.append(Target(f"{row} against its log", median, low=logged))
        if theirs:
            targets.append(Target(f"{row} against d3rlpy's worst seed", median, low=min(theirs)))
    for line in (each for each in lines if each["row"].endswith("/auto")):
        task, own = line["row"].partition("/")[0], medians.pop(line["row"])
        named = {name: value for name, value in medians.items() if name.startswith(f"{task}/")}
        if named:
            wanted = line["logged"] + MOST_OF_THE_WAY * (max(named.values()) - line["logged"])
            targets.append(Target(f"{task}/auto against the best named", own, low=wanted))
        if f"{task}/bc" in named:
            targets.append(Target(f"{task}/auto against cloning", own, low=named[f"{task}/bc"]))
    hopper = {name: value for name, value in medians.items() if name.startswith("hopper/")}
    if (cloned := hopper.pop("hopper/bc", None)) is not None and hopper:
        targets.append(Target("the best on hopper against bc", max(hopper.values()), low=cloned))
    return lines, targets


@benchmark_command(__doc__)
@click.argument("wanted", nargs=-1, type=click.Choice([*TASKS, *map(str, ROWS)]), metavar="[ROWS]")
@click.option("--jobs", default=os.cpu_count(), help="Runs at once.")
@click.option("--seeds", default=SEEDS)
@click.option("--peer/--no-peer", default=True)
def main(wanted: tuple[str, ...], jobs: int, seeds: int, peer: bool) -> None:
    # The second two spare d3rlpy its page faults; they change no result.
    os.environ.update(
        OMP_NUM_THREADS="1",
        MALLOC_TRIM_THRESHOLD_=str(1 << 28),
        MALLOC_MMAP_THRESHOLD_=str(1 << 25),
    )
    rows = [row for row in ROWS if not wanted or {row.task, str(row)} & set(wanted)]
    todo = [(row, "offbeat", seed) for seed in range(seeds) for row in rows]
    for row in rows if peer else ():
        todo += [(row, "d3rlpy", seed) for seed in range(min(row.peer_seeds, seeds))]
    with ThreadPoolExecutor(jobs) as pool:
        runs = list(pool.map(lambda each: score(*each), todo))
    lines, targets = judge(rows, runs)
    columns = {
        "row": ("Log and algorithm", ""),
        "logged": ("Logged", ".4g"),
        "median": ("Our median", ".4g"),
        "ours": ("Our seeds", ""),
        "theirs": ("d3rlpy's seeds", ""),
    }
    show(lines, columns)
    conclude("learning", runs, targets)


if __name__ == "__main__":
    main()
