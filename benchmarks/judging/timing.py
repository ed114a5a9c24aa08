"""The seconds that `offbeat evaluate` takes over a one-step log, from its start to its exit.

    python -m benchmarks.judging.timing [--rows N] [--seeds N]

Rows have 20 features, and either 5 actions without propensities or 80 with them. The policy was
trained on another log, so every row is judged, and each log is new to the cache.
"""

import json
import os
import statistics
from dataclasses import replace

import click
import numpy as np
import pyarrow.parquet as pq
from scipy.special import softmax

from benchmarks.support.jobs import offbeat, scratch
from benchmarks.support.reporting import WORK, Target, benchmark_command, conclude, show
from benchmarks.support.trials import LOG, RUN, kept, trained
from benchmarks.worlds.one_step import OneStep, choice

FEATURES = 20
TRAINING = ("--algo", "bcq", "--one-step", "--updates", "1000", "--set", "algo.hidden=[64,64]")
CASES = {"5 actions, no propensities": (5, False), "80 actions, propensities": (80, True)}


def world_of(actions: int, has_propensities: bool, rows: int) -> OneStep:
    pays, sways = np.random.default_rng(0).normal(0, FEATURES**-0.5, (2, actions, FEATURES))
    return OneStep(
        lambda c, action: np.tanh((c.x * pays[action]).sum(1)) + c.x[:, 0] * c.x[:, 1] / 2,
        choice(lambda c: softmax(c.x @ sways.T / 2, axis=1)),
        rows=rows,
        features=FEATURES,
        has_propensities=has_propensities,
    )


@benchmark_command(__doc__)
@click.option("--rows", default=100_000)
@click.option("--seeds", default=3)
def main(rows: int, seeds: int) -> None:
    runs, targets = [], []
    for name, (actions, has_propensities) in CASES.items():
        world, home = world_of(actions, has_propensities, rows), WORK / "timing" / str(actions)
        with scratch() as folder:
            os.environ["OFFBEAT_CACHE"] = str(folder / "cache")
            truth = kept(
                home,
                replace(world, rows=30_000).log(0),
                " ".join(TRAINING),
                lambda w=world, at=home: {
                    "gain": w.value(trained(at, *TRAINING)) - w.logged_value()
                },
            )
            for seed in range(1, seeds + 1):
                pq.write_table(world.log(seed), log := folder / f"{seed}-{LOG}")
                done = offbeat(folder, "evaluate", home / RUN, "--data", log)
                about = {"case": name, "true_gain": truth["gain"], "seconds": done.seconds}
                runs.append(about | json.loads(done.output))
        seconds = statistics.median(run["seconds"] for run in runs if run["case"] == name)
        targets.append(Target(f"seconds for {name}", seconds, high=30))
    columns = {
        "case": ("Log", ""),
        "episodes": ("Rows judged", ","),
        "true_gain": ("True gain", "+.3f"),
        "verdict": ("Verdict", ""),
        "seconds": ("Seconds", ".1f"),
    }
    show(runs, columns)
    conclude("timing", runs, targets)


if __name__ == "__main__":
    main()
