"""Updates a second through the whole pipeline, beside d3rlpy on the same rows and cores.

    python -m benchmarks.speed [--rounds N]

The log has 1M rows, 17 observations and 6 actions. Both train IQL at batch 256 with 2x256
networks, in turn, and the first iteration of each is left out. offbeat runs with its defaults,
checkpoints and MLflow included. d3rlpy is installed under benchmarks/.work on first use.
"""

import statistics

import click

from benchmarks import synthetic
from benchmarks.jobs import offbeat, scratch, steady_rates
from benchmarks.peers import run_peer
from benchmarks.reporting import Target, benchmark_command, conclude, median_and_range, show
from offbeat.algos import IQL
from offbeat.algos.registry import to_settings


@benchmark_command(__doc__)
@click.option("--rounds", default=3)
@click.option("--rows", default=1_000_000)
@click.option("--updates", type=click.IntRange(1000), default=3000, help="A third for d3rlpy.")
def main(rounds: int, rows: int, updates: int) -> None:
    runs = []
    with scratch() as folder:
        synthetic.write_log(folder / "log.parquet", synthetic.seeds_for(rows))
        synthetic.write_arrays(folder / "log.npz", synthetic.seeds_for(rows))
        for seed in range(rounds):
            run = folder / f"run-{seed}"
            flags = ("--algo", "iql", "--updates", updates, "--seed", seed, "--out", run)
            measured = offbeat(folder, "train", folder / "log.parquet", *flags)
            runs.append({"name": "offbeat", "steal": measured.steal_share} | steady_rates(run))
            task = {
                "algo": to_settings(IQL()),
                "batch_size": 256,
                "seed": seed,
                "updates": updates // 3,
            }
            result, measured = run_peer("d3rlpy", task | {"data": folder / "log.npz"})
            runs.append({"name": "d3rlpy", "steal": measured.steal_share} | result)

    columns = {
        "name": ("Library", ""),
        "updates_per_second": ("Updates/s", ".1f"),
        "data_wait_share": ("Waiting", ".1%"),
        "setup_seconds": ("Set-up s", ".1f"),
        "steal": ("Steal", ".1%"),
    }
    show(runs, columns)
    ours, theirs = ([run["updates_per_second"] for run in runs[side::2]] for side in (0, 1))
    click.echo(f"offbeat {median_and_range(ours)}, d3rlpy {median_and_range(theirs)} updates/s")
    ratio = statistics.median(ours) / statistics.median(theirs)
    waiting = max(run["data_wait_share"] for run in runs[::2])
    targets = [
        Target("IQL updates/s over d3rlpy's", ratio, low=2.5),
        Target("share of the time spent waiting for data", waiting, high=0.05),
    ]
    conclude("speed", runs, targets)


if __name__ == "__main__":
    main()
