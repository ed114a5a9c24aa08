"""What derived columns and a filter add to preparing a log, and what a wide CSV costs.

    python -m benchmarks.preparing COMMIT [--rows N] [--rounds N] [--engine local|ray]

`offbeat convert` takes turns on one log: at COMMIT, in this checkout, and here with two derived
columns and a filter. The filter leaves out one row in forty, each of which cuts its episode.
"""

import statistics
from pathlib import Path

import click
import numpy as np

from benchmarks.support import synthetic
from benchmarks.support.jobs import checkout_of, offbeat, scratch
from benchmarks.support.reporting import ROOT, Result, Target, benchmark_command, conclude, show

SQL = (
    *("--derive", "obs_speed=sqrt(obs[1] * obs[1] + obs[2] * obs[2])"),
    *("--derive", "profit=2 * reward - 0.1 * abs(action[1])"),
    *("--column", "obs=obs,obs_speed", "--column", "reward=profit", "--where", "obs[3] < 1.96"),
)


def convert(case: str, log: Path, *flags: object, checkout: Path = ROOT) -> Result:
    with scratch() as own:
        job = offbeat(
            own, "convert", log, own / "out", *flags, watch_memory=True, checkout=checkout
        )
    return {"case": case, "seconds": job.seconds, "peak": job.peak_bytes / 2**20}


def write_csv(path: Path, columns: int) -> Path:
    names = ",".join([*(f"obs_{at}" for at in range(columns - 1)), "action"])
    values = np.random.default_rng(0).normal(size=(10_000, columns))
    np.savetxt(path, values, "%.4f", ",", header=names, comments="")
    return path


@benchmark_command(__doc__)
@click.argument("commit")
@click.option("--rows", default=10_000_000)
@click.option("--rounds", default=3)
@click.option("--engine", type=click.Choice(["local", "ray"]), default="ray")
def main(commit: str, rows: int, rounds: int, engine: str) -> None:
    runs = []
    with scratch() as folder:
        log, quarter = folder / "log.parquet", folder / "quarter.parquet"
        synthetic.write_log(log, synthetic.seeds_for(rows))
        synthetic.write_log(quarter, synthetic.seeds_for(rows // 4))
        tables = {count: write_csv(folder / f"{count}.csv", count) for count in (200, 2000)}
        earlier = checkout_of(commit, folder)
        for _ in range(rounds):
            runs += [
                convert("earlier", log, checkout=earlier),
                convert("plain", log, "--engine", engine),
                convert("SQL", log, "--engine", engine, *SQL),
                convert("SQL, a quarter", quarter, "--engine", engine, *SQL),
                *(convert(f"{n} columns", path, "--one-step") for n, path in tables.items()),
            ]
    show(runs, {"case": ("Case", ""), "seconds": ("Seconds", ".1f"), "peak": ("MiB", ",.0f")})

    def ratio(key: str, case: str, other: str) -> float:
        sides = ([run[key] for run in runs if run["case"] == each] for each in (case, other))
        return statistics.median(top / bottom for top, bottom in zip(*sides, strict=True))

    targets = [
        Target("Time with SQL, against none", ratio("seconds", "SQL", "plain"), high=1.3),
        Target("Time, against the earlier commit", ratio("seconds", "plain", "earlier"), high=1.05),
        Target(
            "Memory, against a quarter of the rows",
            ratio("peak", "SQL", "SQL, a quarter"),
            high=1.2,
        ),
        Target(
            "Time for ten times the columns",
            ratio("seconds", "2000 columns", "200 columns"),
            high=12,
        ),
    ]
    conclude("preparing", runs, targets)


if __name__ == "__main__":
    main()
