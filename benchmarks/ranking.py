"""Whether `offbeat select` ranks a sweep's policies as rollouts do.

    python -m benchmarks.ranking [cartpole] [pendulum] [hopper] [--no-peer]

Each sweep has 12 members, fixed in this file: four algorithms, each at three values of its main
setting. They are ranked from the log alone, and then run for 100 episodes under the same discount
and horizon. On Pendulum, d3rlpy's FQE ranks them too. Finished sweeps are kept in benchmarks/.work.
"""

import json

import click
import numpy as np
import yaml
from scipy.stats import spearmanr

from benchmarks.peers import run_peer
from benchmarks.support.jobs import offbeat
from benchmarks.support.reporting import WORK, Result, Target, benchmark_command, conclude, show
from benchmarks.support.tasks import TASKS as LEARNING_TASKS
from benchmarks.support.tasks import UNSTEADY_CARTPOLE
from offbeat import export_policy, load_policy
from offbeat.evaluation.evidence import ReturnDefinition
from offbeat.evaluation.rollouts import evaluate_in_env
from offbeat.evaluation.values import default_updates

GAMMA, EPISODES = 0.99, 100
# On d3rlpy's CartPole log, all twelve policies last the whole horizon and so have no order.
TASKS = LEARNING_TASKS | {"cartpole": UNSTEADY_CARTPOLE}
_CLONING = [
    {"algo": "bc", "algo.top_fraction": [1.0, 0.5, 0.1]},
    {"algo": "marwil", "algo.beta": [0.1, 1.0, 3.0]},
    {"algo": "iql", "algo.beta": [0.1, 1.0, 10.0]},
]
_CQL = {"algo": "cql", "algo.penalty": [0.01, 1.0, 30.0]}
_TD3BC = {"algo": "td3bc", "algo.alpha": [0.1, 2.5, 100.0], "algo.actor_schedule": "constant"}
SWEEPS = {  # the grids, the width of the networks, updates and the horizon
    "cartpole": ([*_CLONING, _CQL], 64, 3000, 100),
    "pendulum": ([*_CLONING, _TD3BC], 64, 5000, 199),
    "hopper": ([*_CLONING, _TD3BC], 128, 5000, 500),
}


def trained_sweep(name: str):
    (grid, width, updates, _), task, folder = SWEEPS[name], TASKS[name], WORK / "ranking"
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "algo": {"hidden": [width, width]},
        "updates": updates,
        "env": task.env,
        "evaluation": {"episodes": 0},
        "mlflow": {"enabled": False},
        "sweep": {"grid": grid},
    }
    (config := folder / f"{name}.yaml").write_text(yaml.safe_dump(settings))
    offbeat(folder, "sweep", task.log(), "--config", config, "--out", folder / name, "--resume")
    return folder / name


def ranked(name: str, peer: bool) -> tuple[list[Result], Result]:
    sweep, task, horizon = trained_sweep(name), TASKS[name], SWEEPS[name][-1]
    definition = "--gamma", GAMMA, "--horizon", horizon
    outcome = json.loads(
        offbeat(sweep.parent, "select", sweep, "--data", task.log(), *definition).output
    )
    rows = []
    for run, score in zip(outcome["ranking"], outcome["scores"], strict=True):
        found = evaluate_in_env(
            load_policy(run), task.env, episodes=EPISODES, gamma=GAMMA, horizon=horizon
        )
        rows.append({"task": name, "run": run, "score": score, "truth": found["return_mean"]})
    if peer:
        files = [sweep / f"{index}.pt2" for index in range(len(rows))]
        for row, file in zip(rows, files, strict=True):
            file.unlink(missing_ok=True)
            export_policy(load_policy(row["run"]), "pt2", file)
        updates = default_updates(ReturnDefinition(GAMMA, horizon))
        job = {"data": task.log(), "policies": files, "gamma": GAMMA, "updates": updates}
        for row, score in zip(rows, run_peer("d3rlpy", job, "fqe")[0]["scores"], strict=True):
            row["peer"] = score
    return rows, outcome


def agreement(rows: list[Result], key: str) -> Result:
    scores = [-np.inf if row[key] is None else row[key] for row in rows]
    truths = np.array([row["truth"] for row in rows])
    return {
        "spearman": float(spearmanr(scores, truths).statistic),
        "regret": float((truths.max() - truths[np.argmax(scores)]) / np.ptp(truths)),
    }


@benchmark_command(__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SWEEPS)))
@click.option("--peer/--no-peer", default=True)
def main(names: tuple[str, ...], peer: bool) -> None:
    runs, lines, targets = [], [], []
    for name in names or SWEEPS:
        rows, outcome = ranked(name, peer and name == "pendulum")
        runs += rows
        line = {"task": name, "by": "offbeat", **agreement(rows, "score")}
        lines.append(line | {"verdict": outcome["verdict"], "logged": outcome["logged"]["value"]})
        if "peer" in rows[0]:
            lines.append({"task": name, "by": "d3rlpy's FQE", **agreement(rows, "peer")})
        if name != "hopper":
            targets.append(Target(f"Spearman on {name}", line["spearman"], low=0.7))
            targets.append(Target(f"regret on {name}", line["regret"], high=0.1))
    figures = {"score": ("Score", ".1f"), "truth": ("Rollouts", ".1f"), "peer": ("d3rlpy", ".1f")}
    show(runs, {"run": ("Run", "")} | figures)
    columns = {
        "task": ("Task", ""),
        "by": ("Ranked by", ""),
        "spearman": ("Spearman", ".2f"),
        "regret": ("Regret", ".1%"),
        "logged": ("Logged", ".1f"),
        "verdict": ("Verdict", ""),
    }
    show(lines, columns)
    conclude("ranking", runs + lines, targets)


if __name__ == "__main__":
    main()
