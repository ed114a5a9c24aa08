"""What more learners bring, and the figures that a cluster is sized from.

    python -m benchmarks.parallel [--rounds N]

IQL at batch 256 a learner, 2x256 networks, 17 observations and 6 actions. One one-core learner
and two are run in turn. Then come the bytes that an update all-reduces, and the rows a second
that one core reads from a shard and pre-learns.
"""

import statistics
import time
from pathlib import Path

import click
import pyarrow as pa

from benchmarks.support import synthetic
from benchmarks.support.jobs import offbeat, scratch, steady_rates
from benchmarks.support.reporting import (
    Result,
    Target,
    benchmark_command,
    conclude,
    median_and_range,
    show,
)
from offbeat import OfflineData, OfflinePreLearner, TorchLearner
from offbeat.algos import ALGORITHMS
from offbeat.learners.collectives.peers import Peers


class CountingPeers(Peers):
    calls = sent = 0

    def average(self, values):
        self.calls, self.sent = self.calls + 1, self.sent + values.nbytes


def costs(store: Path, name: str) -> Result:
    algorithm, data, peers = ALGORITHMS[name](), OfflineData(store), CountingPeers()
    prelearner = OfflinePreLearner.for_algorithm(algorithm, data.spec)
    [stream] = data.sample(256, prelearner=prelearner)
    reading = prelearning = 0.0
    for block in stream.blocks * 3:
        started = time.perf_counter()
        episodes = block.load()
        loaded = time.perf_counter()
        columns = prelearner(episodes)
        reading, prelearning = (
            reading + loaded - started,
            prelearning + time.perf_counter() - loaded,
        )
    batch = {column: values[:256] for column, values in columns.items()}
    TorchLearner(algorithm, data.spec, peers=peers).update_from_iterator([batch], 10)
    return {
        "algo": name,
        "all_reduces": peers.calls / 10,
        "all_reduce_bytes": peers.sent / 10,
        "row_bytes": sum(values.nbytes for values in batch.values()) / 256,
        "prelearned_rows_per_second": 3 * stream.rows / prelearning,
        "read_and_prelearned_rows_per_second": 3 * stream.rows / (reading + prelearning),
    }


@benchmark_command(__doc__)
@click.option("--rounds", default=3)
@click.option("--updates", type=click.IntRange(1000), default=2000)
def main(rounds: int, updates: int) -> None:
    runs = []
    with scratch() as folder:
        synthetic.write_log(folder / "log.parquet", synthetic.seeds_for(1_000_000))
        offbeat(folder, "convert", folder / "log.parquet", folder / "store")
        for index in range(2 * rounds):
            learners, run = 1 + index % 2, folder / f"run-{index}"
            measured = offbeat(
                folder,
                *("train", folder / "store", "--algo", "iql", "--updates", updates, "--out", run),
                *("--learners", learners, "--set", "cpus_per_learner=1"),
                *("--engine", "ray", "--set", "mlflow.enabled=false"),
            )
            runs.append({"learners": learners, "steal": measured.steal_share} | steady_rates(run))
        pa.set_cpu_count(1)
        sizing = [
            costs(folder / "store", name)
            for name, kind in ALGORITHMS.items()
            if "continuous" in kind.handles
        ]

    columns = {
        "learners": ("Learners", ""),
        "rows_per_second": ("Rows/s", ",.0f"),
        "data_wait_share": ("Waiting", ".1%"),
        "steal": ("Steal", ".1%"),
    }
    show(runs, columns)
    columns = {
        "algo": ("Algo", ""),
        "all_reduces": ("All-reduces an update", "g"),
        "all_reduce_bytes": ("Their bytes", ",.0f"),
        "row_bytes": ("Bytes a row", "g"),
        "prelearned_rows_per_second": ("Pre-learned rows/s", ",.0f"),
        "read_and_prelearned_rows_per_second": ("With reading", ",.0f"),
    }
    show(sizing, columns)
    one, two = ([run["rows_per_second"] for run in runs[side::2]] for side in (0, 1))
    click.echo(f"One learner {median_and_range(one)}, two {median_and_range(two)} rows/s")
    ratio = statistics.median(two) / statistics.median(one)
    conclude("parallel", runs + sizing, [Target("rows/s, two learners over one", ratio, low=1.6)])


if __name__ == "__main__":
    main()
