"""A ward's treatments and a plant's set-points, from a raw CSV file to a verdict by flags alone.

    python -m benchmarks.decisions.sequential [clinic] [plant] --jobs FOLDER [--flags FLAGS]

FOLDER/clinic.py and FOLDER/plant.py write the logs, and their simulators give the true values: a
patient's outcome, and the plant's reward a step. The plant counts each request that is out of
bounds or too far from the last, before it clips it.
"""

import io
import json
import runpy
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import click
import numpy as np

from benchmarks.decisions.arguments import jobs_option, load, seed_options
from benchmarks.decisions.contest import paired, spread
from benchmarks.support.jobs import offbeat, scratch
from benchmarks.support.reporting import Result, Target, benchmark_command, conclude, show

READING = {
    "clinic": """
        --column episode=patient --column step=day --column obs=day,age,sex,severity,creatinine
        --column action=treatment --column reward=outcome --column terminated=discharged
    """,
    "plant": """
        --column time=timestamp --column obs=temp,level,feed --column action=steam_sp,valve_sp
        --derive 'reward=-pow(temp - 80, 2) / 10 - 0.02 * steam_sp - 0.05 * abs(level - 50)'
        --max-gap 15min --where 'temp is not null and level is not null'
        --set actions.steam_sp.min=20 --set actions.steam_sp.max=90
        --set actions.valve_sp.min=10 --set actions.valve_sp.max=70
        --set actions.steam_sp.max_change=3 --set actions.valve_sp.max_change=5
    """,
}
LEARNING = {
    "clinic": "--algo iql --updates 3000 --holdout 0.2",
    "plant": "--algo td3bc --updates 3000 --holdout 0.2",
}
JUDGING = {"clinic": (), "plant": ("--horizon", 30)}
COLUMNS = {
    "job": ("Job", ""),
    "seed": ("Seed", ""),
    "score": ("True value", ".3f"),
    "logged": ("Logged", ".3f"),
    "broke": ("Broke a limit", ".2%"),
    "verdict": ("Verdict", ""),
    "failed": ("Checks that failed", ""),
    "seconds": ("Training, s", ".0f"),
}


def export(script: Path, out: Path, seed: int) -> None:
    """Run the script as its user would. Its seeds are fixed, so ours is added to each of them."""
    generator = np.random.default_rng
    with (
        patch("numpy.random.default_rng", lambda own: generator([own, seed])),
        patch.object(sys, "argv", [str(script), str(out)]),
        redirect_stdout(io.StringIO()),
    ):
        runpy.run_path(str(script), run_name="__main__")


def clinic_truth(clinic: ModuleType, policy: Any) -> Result:
    def treat(obs: dict[str, np.ndarray], _: Any) -> np.ndarray:
        return (np.asarray(policy.act(obs))[:, None] == clinic.ARMS).argmax(1)

    ours, theirs = clinic.truth(treat), clinic.truth(clinic.clinicians)
    return {"score": ours["all"][0], "logged": theirs["all"][0], "groups": ours}


def plant_truth(plant: ModuleType, policy: Any) -> Result:
    def control(obs: np.ndarray, previous: np.ndarray, _: Any) -> np.ndarray:
        columns = dict(zip(("temp", "level", "feed"), obs.T, strict=True))
        return policy.step(columns, state={"previous_action": previous})[0]

    value, broke = plant.truth(control)
    logged, _ = plant.truth(plant.operator)
    return {"score": float(value), "logged": float(logged), "broke": float(broke)}


def trial(script: Path, seed: int, learning: str) -> Result:
    from offbeat import load_policy

    name = script.stem
    with scratch() as folder:
        log, run = folder / "log.csv", folder / "run"
        export(script, log, seed)
        flags = shlex.split(f"{READING[name]} {learning} --seed {seed}")
        trained = offbeat(folder, "train", log, *flags, "--out", run)
        outcome = json.loads(offbeat(folder, "evaluate", run, "--data", log, *JUDGING[name]).output)
        truth = (clinic_truth if name == "clinic" else plant_truth)(load(script), load_policy(run))
    failed = ", ".join(check["name"] for check in outcome["checks"] if not check["passed"])
    said = {key: outcome[key] for key in ("verdict", "gain", "reasons", "would_settle")}
    return {"job": name, "seed": seed, "seconds": trained.seconds, "failed": failed} | truth | said


@benchmark_command(__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(READING)))
@jobs_option
@click.option("--flags", help="Train with these, in place of the job's algorithm and holdout.")
@seed_options
def main(names: tuple[str, ...], jobs: Path, flags: str, seeds: int, first_seed: int) -> None:
    runs, rows, targets = [], [], []
    for name in names or READING:
        chosen = range(first_seed, first_seed + seeds)
        found = [trial(jobs / f"{name}.py", seed, flags or LEARNING[name]) for seed in chosen]
        runs += found
        row = {"job": name, "value": spread([run["score"] for run in found])}
        rows.append(row | paired(found, [{"score": run["logged"]} for run in found]))
        least = min(run["score"] - run["logged"] for run in found)
        targets.append(Target(f"{name}, least gain on the logged value", least, low=1e-3))
        if name == "plant":
            broke = max(run["broke"] for run in found)
            targets.append(Target("plant, share of requests that broke a limit", broke, high=0))
    show(runs, COLUMNS)
    columns = {"value": ("Mean ± deviation", ""), "lead": ("Gain", "+.3f"), "interval": ("95%", "")}
    show(rows, {"job": ("Job", "")} | columns)
    conclude("sequential", runs, targets)


if __name__ == "__main__":
    main()
