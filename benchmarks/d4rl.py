"""CORL's locomotion table, for those who have D4RL's files.

    python -m benchmarks.d4rl FILE [--env ID] [--algo NAME]... [--gpus-per-learner 1]

FILE is a D4RL HDF5 file such as halfcheetah_medium-v2.hdf5. Each algorithm trains for 1M updates
with CORL's settings, and its last policy's return is normalised as D4RL does. The logs came from
Gym's v2 tasks on mujoco-py; Gymnasium's v4 tasks, the default here, differ from those slightly.
For IQL on hopper, CORL scales rewards by the range of returns and has a deterministic actor; we
scale by their root mean square and keep the Gaussian.
"""

import json
import statistics
from pathlib import Path

import click

from benchmarks.support.jobs import offbeat, scratch
from benchmarks.support.reporting import benchmark_command, save, show

# Environment, and the returns that count as 0 and 100.
BODIES = {
    "halfcheetah": ("HalfCheetah-v4", -280.178953, 12135.0),
    "hopper": ("Hopper-v4", -20.272305, 3234.3),
    "walker2d": ("Walker2d-v4", 1.629008, 4592.3),
}
CORL_HALFCHEETAH_MEDIUM = {"bc": 42.4, "td3bc": 48.1, "cql": 47.0, "iql": 48.3, "rebrac": 64.0}


def settings(algo: str, body: str) -> dict[str, object]:
    own = {
        "bc": {"algo.lr": 3e-4},
        "iql": {"algo.tau": 0.001, "prelearner.scale_rewards": True} if body == "hopper" else {},
        "td3bc": {"algo.preset": "d4rl"},
        "cql": {"algo.preset": "d4rl"},
        "rebrac": {
            "algo.preset": f"{body}-medium",
            "batch_size": 1024,
            "prelearner.scale_observations": False,
        },
    }
    return {"prelearner.scale_rewards": False, **own.get(algo, {})}


@benchmark_command(__doc__)
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--env", help="By default, the v4 task that the file's name begins with.")
@click.option("--algo", "algos", multiple=True, type=click.Choice(list(CORL_HALFCHEETAH_MEDIUM)))
@click.option("--seeds", default=4)
@click.option("--updates", default=1_000_000)
@click.option("--gpus-per-learner", default=0.0)
def main(
    file: Path,
    env: str | None,
    algos: tuple[str, ...],
    seeds: int,
    updates: int,
    gpus_per_learner: float,
) -> None:
    name = file.stem.lower().replace("_", "-")
    if (body := name.partition("-")[0]) not in BODIES:
        raise click.BadParameter(f"its name must begin with one of {', '.join(BODIES)}.")
    default_env, worst, best = BODIES[body]
    rows = []
    with scratch() as folder:
        for algo in algos or CORL_HALFCHEETAH_MEDIUM:
            scores = []
            for seed in range(seeds):
                measured = offbeat(
                    folder,
                    *("train", file.absolute(), "--env", env or default_env, "--algo", algo),
                    *("--updates", updates, "--seed", seed, "--out", folder / f"{algo}-{seed}"),
                    *("--updates-per-iteration", 5000, "--gpus-per-learner", gpus_per_learner),
                    *(f"--set={key}={value}" for key, value in settings(algo, body).items()),
                )
                scores.append(
                    100 * (json.loads(measured.output)["return_mean"] - worst) / (best - worst)
                )
            rows.append({"algo": algo, "scores": scores, "mean": statistics.fmean(scores)})
            if name == "halfcheetah-medium-v2":
                rows[-1]["corl"] = CORL_HALFCHEETAH_MEDIUM[algo]
            save(f"d4rl-{name}", rows)
    show(rows, {"algo": ("Algo", ""), "mean": ("Normalised score", ".1f"), "corl": ("CORL", ".1f")})


if __name__ == "__main__":
    main()
