"""Whether `offbeat select` ranks a sweep's policies as rollouts do.

    python -m benchmarks.ranking [cartpole] [pendulum] [hopper] [--sweeps 3] [--peer]

A sweep has 10 members, fixed in this file, which differ in algorithm, settings, width and length of
training. Its seed sets their weights, their batches, the holdout and the estimators. They are
ranked from the log alone, and then run from shared starts under the same discount and horizon. With
--peer, d3rlpy's FQE ranks Pendulum's too. Sweeps and their rollouts are kept in benchmarks/.work.
"""

import hashlib
import json
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import click
import numpy as np
import yaml
from scipy.stats import spearmanr, ttest_rel

from benchmarks.peers import run_peer
from benchmarks.support.jobs import offbeat
from benchmarks.support.reporting import WORK, Result, Target, benchmark_command, conclude, show
from benchmarks.support.tasks import TASKS, UNSTEADY_CARTPOLE, Task
from offbeat import export_policy, load_policy
from offbeat.evaluation.evidence import ReturnDefinition
from offbeat.evaluation.rollouts import evaluate_in_env
from offbeat.evaluation.values import default_updates

GAMMA, FOLDER = 0.99, WORK / "ranking"


@dataclass(frozen=True)
class Problem:
    task: Task
    horizon: int
    rollouts: int  # for each policy
    grids: list[dict[str, Any]]  # a member has 1,500 updates and two layers of 64, unless they say


_CARTPOLE = [
    {"algo": "bc", "updates": [200, 1500]},
    {"algo": "bc", "algo.top_fraction": [0.1, 0.5]},
    {"algo": "marwil", "algo.beta": [0.3, 1.0]},
    {"algo": "iql", "updates": [500, 1500]},
    {"algo": "bcq", "updates": 500},
    {"algo": "cql"},
]
_PENDULUM = [
    {"algo": "bc", "updates": [500, 4000]},
    {"algo": "bc", "algo.top_fraction": 0.1},
    {"algo": "bc", "algo.hidden": [[16, 16]]},
    {"algo": "marwil"},
    {"algo": "iql", "updates": [1500, 4000]},
    {"algo": "awac"},
    {"algo": "td3bc", "updates": [1500, 4000]},
]
_HOPPER = [
    {"algo": "bc", "updates": [300, 1500]},
    {"algo": "bc", "algo.top_fraction": 0.1},
    {"algo": "bc", "algo.lr": 1e-4},
    {"algo": "bc", "algo.hidden": [[16, 16]]},
    {"algo": "marwil", "updates": 300},
    {"algo": "iql", "updates": 750},
    {"algo": "awac", "updates": 500},
    {"algo": "td3bc", "algo.alpha": [1.0, 2.5]},
]
PROBLEMS = {
    # On d3rlpy's CartPole log, nearly every policy lasts the whole horizon, so they have no order.
    "cartpole": Problem(UNSTEADY_CARTPOLE, 100, 100, _CARTPOLE),
    "pendulum": Problem(TASKS["pendulum"], 199, 100, _PENDULUM),
    "hopper": Problem(TASKS["hopper"], 500, 10, _HOPPER),
}


def trained_sweep(name: str, seed: int) -> Path:
    problem = PROBLEMS[name]
    settings = yaml.safe_dump(
        {
            "algo": {"hidden": [64, 64]},
            "updates": 1500,
            "seed": seed,
            "split_seed": seed,
            "env": problem.task.env,
            "engine": "local",
            "compile": False,
            "evaluation": {"episodes": 0},
            "mlflow": {"enabled": False},
            "sweep": {"grid": problem.grids},
        }
    )
    sweep = FOLDER / f"{name}-{seed}-{hashlib.sha256(settings.encode()).hexdigest()[:6]}"
    if not (done := sweep / "trained").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        (config := sweep.with_suffix(".yaml")).write_text(settings)
        offbeat(FOLDER, "sweep", problem.task.log(), "--config", config, "--out", sweep, "--resume")
        done.touch()
    return sweep


def true_returns(problem: Problem, run: Path) -> list[float]:
    """Episode i has the same start for every policy."""
    if not (kept := run / f"returns-{problem.rollouts}-{problem.horizon}-{GAMMA}.json").exists():
        options = {"episodes": problem.rollouts, "gamma": GAMMA, "horizon": problem.horizon}
        found = evaluate_in_env(load_policy(run), problem.task.env, **options)
        kept.write_text(json.dumps(found["returns"]))
    return json.loads(kept.read_text())


def ranked(name: str, seed: int) -> tuple[list[Result], Result]:
    problem, sweep = PROBLEMS[name], trained_sweep(name, seed)
    flags = "--gamma", GAMMA, "--horizon", problem.horizon, "--seed", seed, "--engine", "local"
    outcome = json.loads(
        offbeat(FOLDER, "select", sweep, "--data", problem.task.log(), *flags).output
    )
    rows = []
    for run, score in zip(outcome["ranking"], outcome["scores"], strict=True):
        returns = true_returns(problem, Path(run))
        found = {"score": score, "truth": float(np.mean(returns)), "returns": returns}
        rows.append({"task": name, "seed": seed, "run": run, "member": Path(run).name, **found})
    return rows, outcome


def peer_scores(problem: Problem, rows: list[Result]) -> list[float]:
    files = [Path(row["run"], "peer.pt2") for row in rows]
    for row, file in zip(rows, files, strict=True):
        file.unlink(missing_ok=True)
        export_policy(load_policy(row["run"]), "pt2", file)
    updates = default_updates(ReturnDefinition(GAMMA, problem.horizon))
    job = {"data": problem.task.log(), "policies": files, "gamma": GAMMA, "updates": updates}
    return run_peer("d3rlpy", job, "fqe")[0]["scores"]


def agreement(scores: list[float | None], rows: list[Result]) -> Result:
    known = [-np.inf if score is None else score for score in scores]
    truths = np.array([row["truth"] for row in rows])
    return {
        "spearman": float(spearmanr(known, truths).statistic),
        "regret": float((truths.max() - truths[np.argmax(known)]) / np.ptp(truths)),
    }


def differences(rows: list[Result]) -> Result:
    """A pair differs by a paired t test at 5%. It is far apart if also by 5% of the range."""
    truths, pairs = [row["truth"] for row in rows], list(combinations(rows, 2))
    gaps = [
        abs(one["truth"] - other["truth"]) / np.ptp(truths)
        for one, other in pairs
        if ttest_rel(one["returns"], other["returns"]).pvalue < 0.05
    ]
    return {
        "truths": f"{min(truths):.1f} to {max(truths):.1f}",
        "differ": f"{len(gaps)} of {len(pairs)}",
        "far_apart": int(sum(gap > 0.05 for gap in gaps)),
    }


def summary(name: str, lines: list[Result]) -> tuple[Result, list[Target]]:
    spearman, regret = (np.array([line[key] for line in lines]) for key in ("spearman", "regret"))
    shown = {
        "task": name,
        "spearman": f"{spearman.mean():.2f} ({spearman.min():.2f} to {spearman.max():.2f})",
        "regret": f"{regret.mean():.1%} ({regret.min():.1%} to {regret.max():.1%})",
    }
    return shown, [
        Target(f"mean Spearman on {name}", float(spearman.mean()), low=0.8),
        Target(f"mean regret on {name}", float(regret.mean()), high=0.1),
    ]


_POLICY_COLUMNS = {
    "task": ("Task", ""),
    "seed": ("Seed", ""),
    "member": ("Member", ""),
    "score": ("Score", ".1f"),
    "truth": ("Rollouts", ".1f"),
}
_SWEEP_COLUMNS = {
    "task": ("Task", ""),
    "seed": ("Seed", ""),
    "truths": ("Rollouts", ""),
    "differ": ("Pairs that differ", ""),
    "far_apart": ("Far apart", ""),
    "spearman": ("Spearman", ".2f"),
    "regret": ("Regret", ".1%"),
    "pick": ("The pick", ".1f"),
    "logged": ("Logged", ".1f"),
    "verdict": ("Verdict", ""),
}


@benchmark_command(__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(PROBLEMS)))
@click.option("--sweeps", default=3, type=click.IntRange(1), help="For each task.")
@click.option("--first-seed", default=1, help="The members and the score were chosen on 0 and 10.")
@click.option("--peer/--no-peer", default=False)
def main(names: tuple[str, ...], sweeps: int, first_seed: int, peer: bool) -> None:
    policies, lines, means, targets = [], [], [], []
    for name in names or PROBLEMS:
        for seed in range(first_seed, first_seed + sweeps):
            rows, outcome = ranked(name, seed)
            policies += rows
            line = {"task": name, "seed": seed, **differences(rows), "pick": rows[0]["truth"]}
            line |= {"logged": outcome["logged"]["value"], "verdict": outcome["verdict"]}
            lines.append(line | agreement([row["score"] for row in rows], rows))
            if peer and name == "pendulum":
                found = agreement(peer_scores(PROBLEMS[name], rows), rows)
                lines.append({"task": f"{name}, by d3rlpy's FQE", "seed": seed, **found})
        mean, own = summary(name, [line for line in lines if line["task"] == name])
        means.append(mean)
        targets += own
    scored = [{key: value for key, value in row.items() if value is not None} for row in policies]
    show(scored, _POLICY_COLUMNS)
    show(lines, _SWEEP_COLUMNS)
    show(means, {"task": ("Task", ""), "spearman": ("Spearman", ""), "regret": ("Regret", "")})
    conclude("ranking", policies + lines, targets)


if __name__ == "__main__":
    main()
