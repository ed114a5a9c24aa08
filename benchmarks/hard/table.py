"""The hard tasks, with named algorithms and with auto, beside d3rlpy where it has the algorithm.

    pip install '.[benchmarks]'
    pip install --no-deps gym-pusht==0.1.8 icu-sepsis==2.0.1
    python -m benchmarks.hard.table [TASK[/ALGO]]... [--seeds N] [--peer-seeds N] [--curves]

Training never sees a simulator. The score is that of the last checkpoint, greedy. Settings were
tuned on other seeds. d3rlpy gets the same updates and, as far as it has them, the settings that
offbeat ran with. Each run takes one core. Logs and finished runs are kept in benchmarks/.work, so a
stopped table carries on; empty its folder hard after changing an algorithm's code.
"""

import json
import os
import shutil
import statistics
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.hard.tasks import TASKS, actor_of
from benchmarks.peers import run_peer
from benchmarks.support.jobs import offbeat, scratch
from benchmarks.support.reporting import WORK, Result, Target, benchmark_command, conclude, show
from benchmarks.support.trials import workers
from offbeat import load_policy
from offbeat.tracking.run_files import RunFiles

KEPT, MOST_SECONDS, CURVE_POINTS = WORK / "hard", 1800, 5
NARROW = "algo.hidden=[128,128,128]"
LIGHT_IFQL = ("algo.critic_hidden=[128,128,128]", "algo.draws=12", "algo.flow_steps=5")


@dataclass(frozen=True)
class Row:
    task: str
    algo: str
    updates: int | None = None
    settings: tuple[str, ...] = ()
    has_peer: bool = False

    def __str__(self) -> str:
        return f"{self.task}/{self.algo}"

    def folder(self, seed: int) -> Path:
        return KEPT / f"{self.task}-{self.algo}-{seed}"


ROWS = (
    Row("pusht", "bc", 15_000, has_peer=True),
    Row("pusht", "flowbc", 15_000, ("prelearner.chunk=8",)),
    Row("pusht", "dt", 10_000),
    Row("maze", "rebrac", 15_000, (NARROW,), has_peer=True),
    Row("maze", "td3bc", 15_000, (NARROW,)),
    Row("maze", "td3awr", 15_000, (NARROW,)),
    Row("maze", "iql", 15_000, (NARROW,)),
    Row("cube", "iql", 10_000, (NARROW,), has_peer=True),
    Row("cube", "ifql", 25_000, (*LIGHT_IFQL, "prelearner.chunk=8")),
    Row("cube", "fql", 10_000, (NARROW, "algo.flow_steps=5", "prelearner.chunk=8")),
    *(Row(task, "cql", 5000, has_peer=True) for task in ("icu", "gumbel")),
    *(Row(task, "spibb", 2000) for task in ("icu", "gumbel")),
    *(Row(task, "auto") for task in TASKS),
)


def ours(row: Row, seed: int, curves: bool) -> Result:
    task, run = TASKS[row.task], RunFiles(row.folder(seed))
    if run.result().get("status") != "finished":
        shutil.rmtree(run.path, ignore_errors=True)
        settings = (*row.settings, "mlflow.enabled=false", "checkpoint.keep=1000")
        with scratch() as folder:
            measured = offbeat(
                folder,
                *("train", task.log(seed), "--algo", row.algo, "--seed", seed, "--out", run.path),
                *(("--updates", row.updates) if row.updates else ()),
                *task.flags,
                *(f"--set={each}" for each in settings),
                *("--engine", "local", "--updates-per-iteration", 1000),
            )
        run.write_json(run.result_file, run.result() | {"wall_seconds": measured.seconds})
    result, saved = run.result(), sorted(run.checkpoints.glob("update-*"))
    places = np.unique(np.linspace(0, len(saved), CURVE_POINTS + 1)[1:].round().astype(int).clip(1))
    curve = {}
    for checkpoint in (saved[at - 1] for at in (places if curves else places[-1:])):
        file = run.path / f"score-{checkpoint.name}.json"
        if not file.exists():
            file.write_text(json.dumps(task.score(actor_of(load_policy(checkpoint)))))
        curve[int(checkpoint.name.partition("-")[2])] = json.loads(file.read_text())
    facts = {"chosen": result["algorithm"], "seconds": result["wall_seconds"], "curve": curve}
    return {"score": curve[max(curve)], **facts}


def theirs(row: Row, seed: int) -> Result:
    task, file = TASKS[row.task], row.folder(seed) / "d3rlpy.json"
    if not file.exists():
        job = RunFiles(row.folder(seed)).settings()
        with scratch() as folder:
            asked = {key: job[key] for key in ("algo", "updates", "batch_size", "seed")}
            asked["reward_scale"] = job["prelearner"]["reward_scale"]
            asked["n_step"] = job["prelearner"]["n_step"] or (3 if row.algo == "cql" else 1)
            asked |= {"data": _as_arrays(task.log(seed), folder), "save": folder / "policy.pt"}
            _, measured = run_peer("d3rlpy", asked)
            network = torch.jit.load(folder / "policy.pt")
        score = task.score(lambda: lambda obs, _: network(torch.tensor(obs)).detach().numpy())
        file.write_text(json.dumps({"score": score, "seconds": measured.seconds}))
    return json.loads(file.read_text())


def _as_arrays(log: Path, folder: Path) -> Path:
    """As d3rlpy takes them. It cannot end an episode and go on, so a mask of 0 ends one there."""
    if log.suffix == ".npz":
        arrays = dict(np.load(log))
        ends, cuts = arrays["terminals"] > 0, arrays.get("timeouts", 0 * arrays["terminals"]) > 0
        ends, cuts = (arrays["masks"] == 0, ends) if "masks" in arrays else (ends, cuts)
    else:
        table = pq.read_table(log).to_pandas()
        arrays = {
            "observations": table.filter(regex="^obs_").to_numpy(np.float32),
            "actions": table["action"].to_numpy(),
            "rewards": table["reward"].to_numpy(np.float32),
        }
        ends = table["terminated"].to_numpy()
        cuts = table["truncated"].to_numpy() if "truncated" in table else np.zeros_like(ends)
    np.savez(folder / "log.npz", **arrays | {"terminals": ends, "timeouts": cuts & ~ends})
    return folder / "log.npz"


def trial(curves: bool, peer_seeds: range, row: Row, seed: int) -> Result:
    warnings.simplefilter("ignore")
    found = {"row": str(row), "seed": seed, **ours(row, seed, curves)}
    if row.has_peer and seed in peer_seeds:
        found["d3rlpy"] = theirs(row, seed)
    click.echo(json.dumps(found), err=True)
    return found


def judge(rows: list[Row], runs: list[Result]) -> tuple[list[Result], list[Target]]:
    lines, targets, named = [], [], {}
    for row in rows:
        own = [run for run in runs if run["row"] == str(row)]
        median = statistics.median(run["score"] for run in own)
        lines.append(
            {
                "row": str(row),
                "median": median,
                "ours": ", ".join(f"{run['score']:.3g}" for run in own),
                "theirs": ", ".join(f"{r['d3rlpy']['score']:.3g}" for r in own if "d3rlpy" in r),
                "chosen": ", ".join(run["chosen"] for run in own) * (row.algo == "auto"),
                "seconds": max(run["seconds"] for run in own),
            }
        )
        if row.algo == "auto":
            targets.append(Target(str(row), median, low=TASKS[row.task].auto))
        else:
            named[row.task] = max(median, named.get(row.task, median))
    targets += [
        Target(f"{t}, best named", best, low=TASKS[t].best_named) for t, best in named.items()
    ]
    longest = max(line["seconds"] for line in lines)
    return lines, [*targets, Target("the longest run's seconds", longest, high=MOST_SECONDS)]


@benchmark_command(__doc__)
@click.argument("wanted", nargs=-1, type=click.Choice([*TASKS, *map(str, ROWS)]), metavar="[ROWS]")
@click.option("--seeds", default=3)
@click.option("--first-seed", default=10)
@click.option("--peer-seeds", default=3, help="For how many of the seeds d3rlpy runs too.")
@click.option("--jobs", default=os.cpu_count(), help="Runs at once.")
@click.option("--curves", is_flag=True, help="Score earlier checkpoints too, into hard.json.")
def main(
    wanted: tuple[str, ...], seeds: int, first_seed: int, peer_seeds: int, jobs: int, curves: bool
) -> None:
    rows = [row for row in ROWS if not wanted or {row.task, str(row)} & set(wanted)]
    todo = [(row, first_seed + n) for n in range(seeds) for row in rows]
    one = partial(trial, curves, range(first_seed, first_seed + peer_seeds))
    with workers(jobs) as pool:
        runs = list(pool.map(one, *zip(*todo, strict=True)))
    lines, targets = judge(rows, runs)
    columns = {
        "row": ("Task and algorithm", ""),
        "median": ("Our median", ".3g"),
        "ours": ("Our seeds", ""),
        "theirs": ("d3rlpy's seeds", ""),
        "chosen": ("Chosen", ""),
        "seconds": ("Most seconds", ".0f"),
    }
    show(lines, columns)
    conclude("hard", runs, targets)


if __name__ == "__main__":
    main()
