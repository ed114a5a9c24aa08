"""This checkout beside an earlier commit: the same weights, and no less speed.

    python -m benchmarks.regression COMMIT [--rounds N] [--only weights|speed]

Every algorithm trains a seeded job under both, and so does a sweep. IQL and a sweep of 8 then take
turns on the log of benchmarks.speed.
"""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.speed import ours
from benchmarks.support import synthetic
from benchmarks.support.jobs import checkout_of, offbeat, scratch
from benchmarks.support.reporting import ROOT, Result, Target, benchmark_command, conclude, show
from offbeat.algos import ALGORITHMS

SHARE_OF_SPEED = 0.97


def seeded_jobs(folder: Path) -> Iterator[tuple[str, list[object]]]:
    synthetic.write_log(folder / "small.parquet", synthetic.seeds_for(5000))
    logs = {"discrete": ROOT / "examples/demo/cartpole.parquet"}
    logs["continuous"] = folder / "small.parquet"
    for name, kind in ALGORITHMS.items():
        for actions in [each for each in logs if each in kind.handles]:
            yield f"{name}, {actions}", ["train", logs[actions], "--algo", name]
    iql = [logs["continuous"], "--algo", "iql"]
    yield "iql, in windows", ["train", *iql, "--set", "window_rows=1024"]
    yield "iql, two learners", ["train", *iql, "--learners", 2]
    yield "iql, a sweep", ["sweep", *iql, "--set", "sweep.grid={algo.beta: [1.0, 3.0]}"]


def weights(checkout: Path, arguments: list[object]) -> list[str]:
    with scratch() as own:
        short = "--updates", 70, "--seed", 3, "--holdout", 0.2, "--set", "mlflow.enabled=false"
        offbeat(own, *arguments, *short, "--out", own / "run", checkout=checkout)
        results = sorted((own / "run").rglob("result.json"))
        return [json.loads(file.read_text())["weights_sha256"] for file in results]


def compare_speed(folder: Path, checkouts: dict[str, Path], rounds: int) -> Iterator[Result]:
    synthetic.write_log(folder / "log.parquet", synthetic.seeds_for(1_000_000))
    for number in range(rounds):
        for case in ("iql", "sweep"):
            order = list(checkouts)[:: -1 if number % 2 else 1]  # a machine's speed drifts
            runs = {n: ours(folder, case, True, number, checkout=checkouts[n]) for n in order}
            rates = {name: run["updates_per_second"] for name, run in runs.items()}
            yield {"case": case, **rates, "runs": runs}


@benchmark_command(__doc__)
@click.argument("commit")
@click.option("--rounds", default=5)
@click.option("--only", type=click.Choice(["weights", "speed"]))
def main(commit: str, rounds: int, only: str | None) -> None:
    runs, targets = [], []
    with scratch() as folder:
        checkouts = {"earlier": checkout_of(commit, folder), "now": ROOT}
        for case, arguments in seeded_jobs(folder) if only != "speed" else ():
            earlier, now = (weights(each, arguments) for each in checkouts.values())
            runs.append({"case": case, "earlier": earlier, "now": now})
            targets.append(Target(f"{case}: the same weights", bool(now) and now == earlier, low=1))
        if only != "weights":
            rates = list(compare_speed(folder, checkouts, rounds))
            show(rates, {"case": ("Case", "")} | {name: (name, ",.1f") for name in checkouts})
            for case in ("iql", "sweep"):
                ratios = [each["now"] / each["earlier"] for each in rates if each["case"] == case]
                share = statistics.median(ratios)
                targets.append(Target(f"{case}: share of the earlier rate", share, SHARE_OF_SPEED))
            runs += rates
    conclude("regression", runs, targets)


if __name__ == "__main__":
    main()
