"""RLlib's own learning targets, on its own logs, through the real command line.

    python -m benchmarks.rllib_targets [bc] [marwil] [iql] [--engine auto|ray|local]

Each figure is the median over 3 seeds of the final policy's mean return in 30 episodes, at batch
1024. Settings not given in this file are the defaults.
"""

import json
import statistics

import click

from benchmarks.support.jobs import offbeat, public_data, scratch
from benchmarks.support.reporting import Target, benchmark_command, conclude, show

CARTPOLE = ("rllib/cartpole/cartpole-v1_large", "--env", "CartPole-v1", "--time-limit", 200)
PENDULUM = ("rllib/pendulum/pendulum-v1_enormous", "--env", "Pendulum-v1", "--normalized-actions")
CASES = {  # log and flags, updates, the return to reach
    "bc": (CARTPOLE, 1750, 350),
    "marwil": (CARTPOLE, 2500, 250),
    "iql": (PENDULUM, 6250, -200),
}


@benchmark_command(__doc__)
@click.argument("algos", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--seeds", default=3)
@click.option("--engine", type=click.Choice(["auto", "ray", "local"]), default="auto")
def main(algos: tuple[str, ...], seeds: int, engine: str) -> None:
    data, runs, targets = public_data(), [], []
    with scratch() as folder:
        for algo in algos or CASES:
            (log, *flags), updates, wanted = CASES[algo]
            for seed in range(seeds):
                measured = offbeat(
                    folder,
                    *("train", data / log, *flags, "--algo", algo, "--updates", updates),
                    *("--batch-size", 1024, "--seed", seed, "--out", folder / f"{algo}-{seed}"),
                    *("--set", "evaluation.episodes=30", "--set", "mlflow.enabled=false"),
                    *("--engine", engine),
                )
                result = json.loads(measured.output)
                figures = {
                    key: result[key] for key in ("engine", "logged_return_mean", "return_mean")
                }
                runs.append({"algo": algo, "seed": seed, **figures})
            median = statistics.median(run["return_mean"] for run in runs[-seeds:])
            targets.append(Target(f"{algo} in {updates:,} updates", median, low=wanted))
    columns = {
        "algo": ("Algo", ""),
        "seed": ("Seed", ""),
        "engine": ("Engine", ""),
        "logged_return_mean": ("Logged", ".1f"),
        "return_mean": ("Learned", ".1f"),
    }
    show(runs, columns)
    conclude("rllib_targets", runs, targets)


if __name__ == "__main__":
    main()
