"""Whether the intervals and the verdict are honest, on logs whose truth is known.

    python -m benchmarks.coverage [--logs N] [--jobs N]

Each log comes from a random process of 4 to 10 states and 2 to 4 actions, with rewards of unit
noise, and half of the processes can terminate. Horizons 1, 20 and 200 take turns, with 2,000, 300
and 100 episodes. A quarter of the logs lack propensities. Half of the policies are clearly better
than the logged one: greedy in its Q. The others are the logged policy itself, or slightly worse.

The gain that decides the verdict is counted apart where it has no value, and is only bounded.
"""

import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import click
import numpy as np
import torch

from benchmarks.support.jobs import scratch
from benchmarks.support.processes import Process, Table
from benchmarks.support.reporting import Result, Target, benchmark_command, conclude, show
from benchmarks.support.shares import Share
from benchmarks.support.trials import holds
from offbeat import OfflineData
from offbeat.evaluation.estimates import estimate, judge
from offbeat.evaluation.evidence import Evidence
from offbeat.evaluation.importance import ESTIMATORS

EPISODES = {1: 2000, 20: 300, 200: 100}
KINDS = ("better", "same", "better", "worse")


def case(seed: int):
    random, horizon, kind = np.random.default_rng(seed), list(EPISODES)[seed % 3], KINDS[seed % 4]
    states, actions = random.integers(4, 11), random.integers(2, 5)
    process = Process.random(
        random, states, actions, end=random.integers(2) * 0.5 / max(horizon, 5)
    )
    logged = 0.5 / actions + 0.5 * random.dirichlet(np.ones(actions), states)
    q, pure = process.q(logged, 1, horizon), np.eye(actions)
    policy = {
        "better": pure[q.argmax(1)],
        "same": logged,
        "worse": 0.95 * logged + 0.05 * pure[q.argmin(1)],
    }[kind]
    log = process.log(logged, EPISODES[horizon], horizon, random)
    if random.random() < 0.25:
        del log["propensity"]
    data = OfflineData(log)
    truths = [process.value(each, 1, horizon) for each in (policy, logged)]
    return Evidence.of(data, 1.0, horizon), Table(data.spec, process, policy), kind, *truths


def trial(seed: int) -> Result:
    torch.set_num_threads(1)
    evidence, candidate, kind, truth, logged = case(seed)
    found = estimate(evidence, candidate)
    return {
        "seed": seed,
        "horizon": evidence.yardstick.horizon,
        "kind": kind,
        "truth": truth,
        "true_gain": truth - logged,
        "verdict": judge(found)[0],
        **found.to_dict(),
    }


def summarise(runs: list[Result], name: str) -> Result:
    given = [(run, run["estimates"][name]) for run in runs if name in run["estimates"]]
    row = {"estimator": name, "logs": len(runs), "withheld": 1 - len(given) / len(runs)}
    if given:
        row["covered"] = statistics.fmean(e["low"] <= run["truth"] <= e["high"] for run, e in given)
        row["width"] = statistics.median(each["high"] - each["low"] for _, each in given)
    return row


def summarise_gains(runs: list[Result]) -> Result:
    given = [run for run in runs if run.get("gain")]
    covered = {
        key: Share.of(
            holds(run["gain"], run["true_gain"])
            for run in given
            if (run["gain"]["value"] is not None) == has_value
        )
        for key, has_value in (("covered", True), ("bounded", False))
    }
    said = {
        key: Share.of(
            run["verdict"] == "better" for run in runs if (run["kind"] == "better") == is_better
        )
        for key, is_better in (("found", True), ("wrong", False))
    }
    return covered | said | {"logs": len(runs), "no_value": covered["bounded"].total}


@benchmark_command(__doc__)
@click.option("--logs", default=200)
@click.option("--jobs", default=os.cpu_count(), help="Logs at once.")
@click.option("--first-seed", default=0)
def main(logs: int, jobs: int, first_seed: int) -> None:
    with scratch() as folder:
        os.environ["OFFBEAT_CACHE"] = str(folder)
        with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
            runs = list(pool.map(trial, range(first_seed, first_seed + logs)))
    rows, verdicts = [], []
    for horizon in (*EPISODES, "all"):
        own = [run for run in runs if horizon in (run["horizon"], "all")]
        if not own:
            continue
        rows += [summarise(own, name) | {"horizon": horizon} for name in (*ESTIMATORS, "fqe")]
        verdicts.append({"horizon": horizon} | summarise_gains(own))
    columns = {
        "horizon": ("Horizon", ""),
        "estimator": ("Estimator", ""),
        "withheld": ("Withheld", ".0%"),
        "covered": ("Covered", ".1%"),
        "width": ("Median width", ".3g"),
    }
    show(rows, columns)
    columns = {
        "horizon": ("Horizon", ""),
        "logs": ("Logs", ""),
        "covered": ("Gain covered (95%)", ".1%"),
        "no_value": ("No value", ""),
        "bounded": ("of those, covered", ".1%"),
        "found": ("`better` when it is", ".1%"),
        "wrong": ("when it is not", ".1%"),
    }
    show(verdicts, columns)
    targets = [
        Target(f"coverage of {row['estimator']}", row["covered"], low=0.9)
        for row in rows
        if row["horizon"] == "all" and "covered" in row
    ]
    targets.append(Target("coverage of the gain", verdicts[-1]["covered"].value, low=0.94))
    targets.append(Target("`better` wrongly claimed", verdicts[-1]["wrong"].value, high=0.05))
    targets.append(Target("`better` found", verdicts[-1]["found"].value, low=0.95))
    conclude("coverage", runs, targets)


if __name__ == "__main__":
    main()
