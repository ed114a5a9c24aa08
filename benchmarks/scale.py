"""Memory, prepare time and update rate as a log grows.

    python -m benchmarks.scale [sizes] [rate] [feed] [long] [sorted]

sizes   IQL on logs of growing size under one memory budget
rate    IQL on a log five times the small budget, streamed and resident in turn
feed    batches for a learner that does nothing, from a log ten times the budget
long    IQL and MARWIL on one very long episode
sorted  IQL on a log sorted by return, five times the small budget, and on its shuffled copy

Logs are made under benchmarks/.work and deleted after use. At the default sizes that takes about
70 GB of disk.
"""

import json
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import click
import yaml

from benchmarks.support import synthetic
from benchmarks.support.jobs import offbeat, scratch, steady_rates
from benchmarks.support.reporting import Result, Target, benchmark_command, conclude, save, show
from offbeat.runtime.startup import ray_session

BATCH_SIZE = 256
MIB = 1 << 20
COLUMNS = {
    "log": ("Log", ""),
    "rows": ("Rows", ","),
    "algo": ("Algo", ""),
    "prepare_us_per_row": ("Prepare us/row", ".2f"),
    "prepare_peak_mib": ("Prepare MiB", ",.0f"),
    "train_peak_mib": ("Train MiB", ",.0f"),
    "window_changes": ("Window changes", ""),
    "updates_per_second": ("Updates/s", ".1f"),
    "data_wait_share": ("Waiting", ".1%"),
    "score": ("Score", ".1f"),
    "steal_share": ("Steal", ".1%"),
}


@dataclass(frozen=True)
class Store:
    folder: Path
    figures: Result

    def train(self, algo: str, updates: int, budget_mib: int) -> Result:
        run = self.folder / algo
        measured = offbeat(
            self.folder,
            *("train", self.folder / "store", "--out", run, "--algo", algo, "--updates", updates),
            *("--batch-size", BATCH_SIZE, "--updates-per-iteration", min(250, updates // 4 + 1)),
            *("--set", f"memory_budget={budget_mib}MiB", "--set", "mlflow.enabled=false"),
            *("--engine", "ray"),
            watch_memory=True,
        )
        window_rows = yaml.safe_load((run / "job.yaml").read_text())["window_rows"]
        resident = self.figures["transitions"] <= 2 * window_rows
        return self.figures | {
            "algo": algo,
            "budget_mib": budget_mib,
            "resident": resident,
            "window_changes": 0 if resident else updates * BATCH_SIZE // window_rows,
            **steady_rates(run),
            "train_peak_mib": measured.peak_bytes / MIB,
            "steal_share": max(measured.steal_share, self.figures["steal_share"]),
        }


@contextmanager
def converted(name: str, seeds: Sequence[int], one_episode: bool = False) -> Iterator[Store]:
    with scratch() as folder:
        synthetic.write_log(folder / "log.parquet", seeds, one_episode)
        measured = offbeat(
            folder,
            *("convert", folder / "log.parquet", folder / "store", "--engine", "ray"),
            watch_memory=True,
        )
        (folder / "log.parquet").unlink()
        facts = json.loads(measured.output)
        figures = {key: facts[key] for key in ("rows", "episodes", "transitions", "return_mean")}
        figures |= {
            "log": name,
            "prepare_us_per_row": 1e6 * measured.seconds / facts["rows"],
            "prepare_peak_mib": measured.peak_bytes / MIB,
            "steal_share": measured.steal_share,
        }
        yield Store(folder, figures)


def growing(sizes: Sequence[int], updates: int, budget: int) -> tuple[list[Result], list[Target]]:
    results = []
    for rows in sizes:
        with converted("episodes", synthetic.seeds_for(rows)) as store:
            results.append(store.train("iql", updates, budget))
    _, middle, large = results
    peaks = [max(run["prepare_peak_mib"], run["train_peak_mib"]) for run in (middle, large)]
    slowing = large["prepare_us_per_row"] / middle["prepare_us_per_row"]
    targets = [
        Target("peak memory, large over middle", peaks[1] / peaks[0], high=1.2),
        Target("prepare time a row, large over middle", slowing, high=1.3),
    ]
    return results, targets


def streaming_rate(budget: int, turns: int = 10) -> tuple[list[Result], list[Target]]:
    """Both learners take turns in this process, so that a change in the machine's speed hits both.

    A turn is one window, during which the streaming learner loads its next.
    """
    from offbeat import OfflineData, OfflinePreLearner, TorchLearner
    from offbeat.algos import IQL

    rows = 5 * budget * MIB // synthetic.ROW_BYTES
    with converted("turns", synthetic.seeds_for(rows)) as store, ray_session("local"):
        data = OfflineData(store.folder / "store", memory_budget=budget * MIB, engine="ray")
        prelearner = OfflinePreLearner.for_algorithm(IQL(), data.spec)
        streams = [
            data.sample(BATCH_SIZE, prelearner=prelearner, window_rows=window_rows)[0]
            for window_rows in (None, rows)
        ]
        learners = [TorchLearner(IQL(), data.spec) for _ in streams]
        updates, rates = len(streams[0]) // streams[0].windows_per_pass, []
        for _ in range(1 + turns):  # the first loads the first windows
            reports = map(TorchLearner.update_from_iterator, learners, streams, [updates] * 2)
            rates.append([report["updates_per_second"] for report in reports])
        learners[0].close()
    streaming, resident = map(statistics.harmonic_mean, zip(*rates[1:], strict=True))
    results = [
        {"log": name, "rows": rows, "algo": "iql", "updates_per_second": rate}
        for name, rate in (("streaming", streaming), ("resident", resident))
    ]
    return results, [Target("update rate, streaming over resident", streaming / resident, low=0.9)]


def feed_rate(budget: int, passes: int = 5) -> tuple[list[Result], list[Target]]:
    """Through Ray Data and the learner's own loop. Each pass after the first is timed."""
    from offbeat import OfflineData, OfflinePreLearner, TorchLearner
    from offbeat.algos import IQL

    rows = 10 * budget * MIB // synthetic.ROW_BYTES
    with converted("feed", synthetic.seeds_for(rows)) as store, ray_session("local"):
        data = OfflineData(store.folder / "store", memory_budget=budget * MIB, engine="ray")
        prelearner = OfflinePreLearner.for_algorithm(IQL(), data.spec)
        [stream], times = data.sample(BATCH_SIZE, prelearner=prelearner), []
        with closing(TorchLearner(IQL(), data.spec)) as learner:
            for _ in range(1 + passes):
                learner.run(lambda batch: None, stream, len(stream))
                times.append(time.perf_counter())
    rates = [len(stream) / (end - start) for start, end in pairwise(times)]
    results = [{"log": "feed", "rows": rows, "updates_per_second": rate} for rate in rates]
    return results, [Target("batches a second, the feed alone", statistics.median(rates), low=5000)]


def long_episode(rows: int, updates: int, budget: int) -> tuple[list[Result], list[Target]]:
    with converted("one episode", synthetic.seeds_for(rows), one_episode=True) as store:
        return [store.train(algo, updates, budget) for algo in ("iql", "marwil")], []


def sorted_log(updates: int, budget: int) -> tuple[list[Result], list[Target]]:
    from offbeat import load_policy

    seeds, results = synthetic.seeds_for(5 * budget * MIB // synthetic.ROW_BYTES), []
    for name, order in (("sorted", synthetic.by_return(seeds)), ("shuffled", seeds)):
        with converted(name, order) as store:
            result = store.train("iql", updates, budget)
            results.append(
                result | {"score": synthetic.score(load_policy(store.folder / "iql").act)}
            )
    gains = [result["score"] - result["return_mean"] for result in results]
    return results, [Target("gain on the log, sorted over shuffled", gains[0] / gains[1], low=0.9)]


@benchmark_command(__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["sizes", "rate", "feed", "long", "sorted"]))
@click.option("--rows", nargs=3, type=int, default=(1_000_000, 20_000_000, 200_000_000))
@click.option("--long-rows", default=10_000_000)
@click.option("--budget", default=256, help="In MiB.")
@click.option("--small-budget", default=64, help="In MiB.")
@click.option("--updates", type=click.IntRange(12), default=3600, help="Enough for a new window.")
def main(
    parts: tuple[str, ...],
    rows: tuple[int, int, int],
    long_rows: int,
    budget: int,
    small_budget: int,
    updates: int,
) -> None:
    runners = {
        "sizes": lambda: growing(rows, updates, budget),
        "rate": lambda: streaming_rate(small_budget),
        "feed": lambda: feed_rate(budget),
        "long": lambda: long_episode(long_rows, updates * 5 // 12, budget),
        "sorted": lambda: sorted_log(updates * 5 // 12, small_budget),
    }
    results: list[Result] = []
    targets: list[Target] = []
    for part in parts or runners:
        found, aims = runners[part]()
        results += found
        targets += aims
        save("scale", results, targets)  # so that a later failure loses nothing
    show(results, COLUMNS)
    conclude("scale", results, targets)


if __name__ == "__main__":
    main()
