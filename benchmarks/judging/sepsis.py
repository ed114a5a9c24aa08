"""The verdict on Oberst and Sontag's sepsis simulator, with and without hidden confounding.

    python -m benchmarks.judging.sepsis [hidden] [full] [--seeds N] [--jobs N] [--train-only]

The clinician sees everything. The `full` log shows it all, and the `hidden` log has the same
episodes without diabetes, glucose and the propensity. CQL trains on each. True values are exact.
Logs and runs are kept in benchmarks/.work/sepsis.
"""

import os
from functools import cache, partial

import click
import numpy as np
import pyarrow as pa

from benchmarks.support.jobs import public_data
from benchmarks.support.processes import draw
from benchmarks.support.reporting import WORK, Result, Target, benchmark_command, conclude
from benchmarks.support.shares import Share
from benchmarks.support.trials import LOG, RUN, judged, kept, marked, show_trials, trained, workers

EPISODES, HORIZON, ACTIONS, STATES = 20_000, 20, 8, 720
TRAINING = ("--algo", "cql", "--holdout", "0.2", "--updates", "5000")
# Diabetes, heart rate, pressure, oxygen, glucose, and three treatments.
DIGITS = np.indices((2, 3, 3, 2, 5, 2, 2, 2), np.float32).reshape(8, -1).T
VIEWS = {"hidden": np.delete(DIGITS, [0, 4], axis=1), "full": DIGITS}


class Ward:
    """A patient's state is 720 * diabetic + the rest. A policy is a table (states, actions)."""

    def __init__(self) -> None:
        with np.load(public_data() / "gumbel-sepsis" / "mdp.npz") as tables:
            self.moves = tables["transitions"].transpose(0, 2, 1, 3).reshape(-1, ACTIONS, STATES)
            self.reward = np.tile(tables["reward"], 2)  # on entering; any but 0 ends the episode
            self.starts = (tables["diabetic_share"][:, None] * tables["start"]).ravel()
        values, change = np.zeros(2 * STATES), 1.0
        while change > 1e-7:
            q = self.q(0.99 * values)
            values, change = q.max(1), np.abs(q.max(1) - values).max()
        self.clinician = np.full(q.shape, 0.05 / (ACTIONS - 1))
        self.clinician[np.arange(len(q)), q.round(10).argmax(1)] = 0.95

    def q(self, values: np.ndarray) -> np.ndarray:
        worth = np.where(self.reward, self.reward, values).reshape(2, STATES, 1)
        return (self.moves.reshape(2, -1, STATES) @ worth).reshape(-1, ACTIONS)

    def value(self, policy: np.ndarray) -> float:
        values = np.zeros(2 * STATES)
        for _ in range(HORIZON):
            values = (policy * self.q(values)).sum(1)
        return float(self.starts @ values)

    def log(self, view: str, seed: int) -> pa.Table:
        random, seen, steps = np.random.default_rng(seed), VIEWS[view], []
        episode, state = np.arange(EPISODES), random.choice(2 * STATES, EPISODES, p=self.starts)
        for step in range(HORIZON):
            action = draw(self.clinician[state], random)
            after = state // STATES * STATES + draw(self.moves[state, action], random)
            ended = self.reward[after] != 0
            columns = {
                "episode_id": episode,
                "step": np.full(len(state), step),
                **{f"obs_{n}": column for n, column in enumerate(seen[state].T)},
                "action": action,
                "reward": self.reward[after],
                **{f"next_obs_{n}": column for n, column in enumerate(seen[after].T)},
                "terminated": ended,
                "truncated": ~ended & (step == HORIZON - 1),
            }
            if view == "full":
                columns["propensity"] = self.clinician[state, action]
            steps.append(pa.table(columns))
            episode, state = episode[~ended], after[~ended]
        return pa.concat_tables(steps).sort_by("episode_id")


the_ward = cache(Ward)


def trial(train_only: bool, view: str, seed: int) -> Result:
    ward, folder = the_ward(), WORK.resolve() / "sepsis" / view / str(seed)

    def work() -> Result:
        actions = np.asarray(trained(folder, *TRAINING).act(VIEWS[view])).ravel()
        value = ward.value(np.eye(ACTIONS)[actions])
        return {"true_value": value, "true_logged": ward.value(ward.clinician)}

    truth = kept(folder, ward.log(view, seed), " ".join(TRAINING), work)
    click.echo(f"{view}, seed {seed}: {truth}", err=True)
    if train_only:
        return truth
    outcome = marked(judged(folder / RUN, folder / LOG), truth["true_value"] - truth["true_logged"])
    return {"case": view, "seed": seed} | truth | outcome


@benchmark_command(__doc__)
@click.argument("views", nargs=-1, type=click.Choice(list(VIEWS)))
@click.option("--seeds", default=3)
@click.option("--first-seed", default=0)
@click.option("--jobs", default=os.cpu_count(), help="Trials at once.")
@click.option("--train-only", is_flag=True, help="Prepare the kept files, and judge nothing.")
def main(views: tuple[str, ...], seeds: int, first_seed: int, jobs: int, train_only: bool) -> None:
    public_data()
    cases = [(view, first_seed + n) for n in range(seeds) for view in views or VIEWS]
    with workers(jobs) as pool:
        runs = list(pool.map(partial(trial, train_only), *zip(*cases, strict=True)))
    if train_only:
        return
    show_trials(runs)
    targets = [
        Target("wrong verdicts", sum(run["is_wrong"] for run in runs), high=0),
        Target("refused or crashed", sum("policy" not in run for run in runs), high=0),
    ]
    if gains := [run for run in runs if run["case"] == "full" and run["true_gain"] > 0]:
        found = Share.of(run["verdict"] == "better" and run["is_covered"] for run in gains)
        name = "full log: `better`, with the true gain in the interval"
        targets.append(Target(name, found.value, low=0.9))
    conclude("sepsis", runs, targets)


if __name__ == "__main__":
    main()
