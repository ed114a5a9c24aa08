"""The verdict on policies that were planned in a counted model of ICU-Sepsis, and so overfit it.

    pip install --no-deps icu-sepsis==2.0.1
    python -m benchmarks.judging.icu [CASE...] [--seeds N] [--jobs N]

The policy `any` may take any action that was seen in a state: its model claims a survival of 0.99,
and it truly gains nothing. The policy `seen20` needs 20 sightings, and truly gains about 0.05.
Each is judged on the log that it was planned on and on a fresh one, with logged and with fitted
propensities. A CASE is a glob over names such as seen20-fresh-logged. True values are exact.
"""

import importlib.util
import os
import sys
from fnmatch import fnmatch
from functools import cache
from itertools import product
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.spatial import KDTree

from benchmarks.support.processes import draw
from benchmarks.support.reporting import WORK, Result, Target, benchmark_command, conclude
from benchmarks.support.trials import LOG, judged, kept, marked, show_trials, workers

EPISODES, LIVE, SURVIVAL, ACTIONS = 20_000, 713, 714, 25
SIGHTINGS = {"any": 1, "seen20": 20}
CASES = list(map("-".join, product(SIGHTINGS, ("planned", "fresh"), ("logged", "fitted"))))


def tables_file() -> Path:
    """The package is not imported, since that needs the old `gym`."""
    if not (spec := importlib.util.find_spec("icu_sepsis")):
        click.echo("Skipped: run `pip install --no-deps icu-sepsis==2.0.1` first.")
        sys.exit(0)
    return Path(spec.origin).parent / "envs" / "assets" / "dynamics.npz"


class Unit:
    """States below LIVE are a patient's, and the others end the episode."""

    def __init__(self) -> None:
        with np.load(tables_file()) as tables:
            self.moves, self.starts = tables["tx_mat"][:LIVE], tables["d_0"][:LIVE]
            self.clinicians = tables["expert_policy"][:LIVE]
            self.features = tables["state_cluster_centers"][:LIVE].astype(np.float32)

    def value(self, policy: np.ndarray) -> float:
        moves = np.einsum("sa,san->sn", policy, self.moves)
        survival = np.linalg.solve(np.eye(LIVE) - moves[:, :LIVE], moves[:, SURVIVAL])
        return float(self.starts @ survival)

    def play(self, *seed: int) -> np.ndarray:
        """The clinicians' steps, as the five rows episode, step, state, action and next state."""
        random, steps = np.random.default_rng(seed), []
        episode, state = np.arange(EPISODES), random.choice(LIVE, EPISODES, p=self.starts)
        while len(state):
            action = draw(self.clinicians[state], random)
            after = draw(self.moves[state, action], random)
            steps.append([episode, np.full(len(state), len(steps)), state, action, after])
            episode, state = episode[after < LIVE], after[after < LIVE]
        return np.concatenate(steps, axis=1)

    def log(self, steps: np.ndarray) -> pa.Table:
        episode, step, state, action, after = steps
        columns = {
            "episode_id": episode,
            "step": step,
            **{f"obs_{n}": column for n, column in enumerate(self.features[state].T)},
            "action": action,
            "reward": 1.0 * (after == SURVIVAL),
            "terminated": after >= LIVE,
            "propensity": self.clinicians[state, action],
        }
        return pa.table(columns).sort_by("episode_id")


the_unit = cache(Unit)


def plan(steps: np.ndarray, sightings: int) -> tuple[np.ndarray, np.ndarray]:
    """Each state's best action in the counted model, and the value that the model gives it."""
    _, _, state, action, after = steps
    entries = np.ones(len(state)), (state * ACTIONS + action, after)
    counts = sparse.csr_array(entries, shape=(LIVE * ACTIONS, SURVIVAL + 1))
    seen = counts.sum(1).reshape(LIVE, ACTIONS)
    is_allowed = seen >= np.minimum(sightings, seen.max(1, keepdims=True))
    values = 1.0 * (np.arange(SURVIVAL + 1) == SURVIVAL)
    for _ in range(1_000):
        q = np.where(is_allowed, (counts @ values).reshape(seen.shape) / seen.clip(1), -1)
        values[:LIVE] = 0.9999 * q.max(1)  # undiscounted, an endless loop would tie with the best
    return q.argmax(1), values[:LIVE]


def trial(case: str, seed: int) -> Result:
    unit, (policy, source, propensities) = the_unit(), case.split("-")
    planned_on = unit.play(seed, 0)
    actions, claims = plan(planned_on, SIGHTINGS[policy])
    log = unit.log(planned_on if source == "planned" else unit.play(seed, 1))
    folder = WORK.resolve() / "icu" / f"{source}-{propensities}" / str(seed)
    kept(folder, log if propensities == "logged" else log.drop_columns("propensity"), "", dict)
    states, names = KDTree(unit.features), [f"obs_{n}" for n in range(unit.features.shape[1])]

    def planned(columns: dict[str, np.ndarray]) -> np.ndarray:
        return actions[states.query(np.column_stack([columns[name] for name in names]))[1]]

    value, logged = unit.value(np.eye(ACTIONS)[actions]), unit.value(unit.clinicians)
    truth = {"true_value": value, "true_logged": logged, "claimed": float(unit.starts @ claims)}
    outcome = marked(judged(planned, folder / LOG), value - logged)
    click.echo(f"{case}, seed {seed}: {outcome['verdict']}, {truth}", err=True)
    return {"case": case, "seed": seed} | truth | outcome


@benchmark_command(__doc__)
@click.argument("names", nargs=-1)
@click.option("--seeds", default=3)
@click.option("--first-seed", default=0)
@click.option("--jobs", default=os.cpu_count(), help="Trials at once.")
def main(names: tuple[str, ...], seeds: int, first_seed: int, jobs: int) -> None:
    tables_file()
    if not (chosen := [c for c in CASES if any(fnmatch(c, name) for name in names or "*")]):
        raise click.UsageError(f"The cases are {', '.join(CASES)}.")
    cases = [(case, first_seed + n) for n in range(seeds) for case in chosen]
    with workers(jobs) as pool:
        runs = list(pool.map(trial, *zip(*cases, strict=True)))
    show_trials(runs)
    targets = [Target("refused or crashed", sum("policy" not in run for run in runs), high=0)]
    for source in ("planned", "fresh"):
        if wrong := [run["is_wrong"] for run in runs if source in run["case"]]:
            targets.append(Target(f"wrong verdicts on the {source} log", sum(wrong), high=0))
    conclude("icu", runs, targets)


if __name__ == "__main__":
    main()
