"""Memory, prepare time and update rate as a log grows, through the real command line.

    python -m benchmarks.scale [sizes] [long] [sorted]

sizes   IQL on logs of growing size under one memory budget
long    IQL and MARWIL on one very long episode
sorted  IQL on a log sorted by return, five times the budget, and on its shuffled copy

Logs are made under benchmarks/.work and deleted after use. At the default sizes that takes about
20 GB of disk.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click
import yaml

from benchmarks import synthetic
from benchmarks.jobs import offbeat, scratch, steady_rates
from benchmarks.reporting import Result, Target, benchmark_command, conclude, save, show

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
            folder, "convert", folder / "log.parquet", folder / "store", watch_memory=True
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
    for index, rows in enumerate(sizes):
        with converted("episodes", synthetic.seeds_for(rows)) as store:
            # The first two give the rates. Later ones need only reach a change of window.
            results.append(store.train("iql", updates if index < 2 else updates * 2 // 5, budget))
    small, middle, large = results
    peaks = [max(run["prepare_peak_mib"], run["train_peak_mib"]) for run in (middle, large)]
    slowing = large["prepare_us_per_row"] / middle["prepare_us_per_row"]
    targets = [
        Target("peak memory, large over middle", peaks[1] / peaks[0], high=1.5),
        Target("prepare time a row, large over middle", slowing, high=1.3),
    ]
    if small["resident"] and not middle["resident"]:
        rate = middle["updates_per_second"] / small["updates_per_second"]
        targets.append(Target("update rate, streaming over resident", rate, low=0.9))
    else:
        click.echo("No rates to compare: the small log must be resident, the middle not.", err=True)
    return results, targets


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
@click.argument("parts", nargs=-1, type=click.Choice(["sizes", "long", "sorted"]))
@click.option("--rows", nargs=3, type=int, default=(1_000_000, 10_000_000, 50_000_000))
@click.option("--long-rows", default=10_000_000)
@click.option("--budget", default=256, help="In MiB.")
@click.option("--sorted-budget", default=64, help="In MiB.")
@click.option("--updates", type=click.IntRange(12), default=9000, help="A sixth for long, sorted.")
def main(
    parts: tuple[str, ...],
    rows: tuple[int, int, int],
    long_rows: int,
    budget: int,
    sorted_budget: int,
    updates: int,
) -> None:
    runners = {
        "sizes": lambda: growing(rows, updates, budget),
        "long": lambda: long_episode(long_rows, updates // 6, budget),
        "sorted": lambda: sorted_log(updates // 6, sorted_budget),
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
