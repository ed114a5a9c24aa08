"""Memory and time on a large log whose rows each list their candidates, with features.

    python -m benchmarks.decisions.scale [--rows N] [--algo NAME]... [--engine local|ray]

There are three logs: all the rows with 50 candidates, the same with 5, and a tenth of the rows
with 50. Each is converted, and then trained on. Memory is the peak of the whole process tree. The
budget is for rows alone, so it is held against what the peak gains from the tenth to the whole.
All three train on one engine, since Ray's own processes take far more than the budget.
"""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.decisions.arguments import seed_options
from benchmarks.decisions.contest import spread
from benchmarks.support.jobs import offbeat, scratch
from benchmarks.support.reporting import Result, Target, benchmark_command, conclude, save, show

MIB = 1 << 20
CATALOGUE, PIECE, FEW, MANY = 10_000, 10_000, 5, 50
GENRES = np.array(["books", "games", "tools"])
ROLES = ("obs=age,income,taste", "candidates=candidates", "action=item_id", "reward=revenue")
FIGURES = {
    "prepare_seconds": ("Preparing, s", ".1f"),
    "train_seconds": ("Training, s", ".1f"),
    "fit_seconds": ("Less start-up, s", ".1f"),
    "prepare_mib": ("Preparing, MiB", ",.0f"),
    "train_mib": ("Training, MiB", ",.0f"),
}


def pieces(rows: int, candidates: int, seed: int) -> Iterator[pa.Table]:
    random = np.random.default_rng(seed)
    price, quality = random.uniform(5, 50, CATALOGUE), random.normal(size=CATALOGUE)
    genre = random.integers(len(GENRES), size=CATALOGUE)
    ids = pa.array([f"sku{n}" for n in range(CATALOGUE)])
    fields = {"item_id": ids, "price": price, "quality": quality, "genre": GENRES[genre]}
    items = pa.table(fields).to_struct_array().combine_chunks()
    for start in range(0, rows, PIECE):
        n = min(PIECE, rows - start)
        steps = random.integers(1, CATALOGUE // candidates, (n, candidates))  # so none repeats
        offers = (random.integers(CATALOGUE, size=(n, 1)) + steps.cumsum(1)) % CATALOGUE
        item = offers[np.arange(n), random.integers(candidates, size=n)]
        income, taste = random.normal(size=n), random.integers(len(GENRES), size=n)
        appeal = quality[item] + (genre[item] == taste) + (income - 2) * price[item] / 50
        offsets = np.arange(n + 1, dtype=np.int32) * candidates
        yield pa.table(
            {
                "age": random.uniform(18, 70, n),
                "income": income,
                "taste": GENRES[taste],
                "candidates": pa.ListArray.from_arrays(offsets, items.take(offers.ravel())),
                "item_id": ids.take(item),
                "propensity": np.full(n, 1 / candidates),
                "revenue": price[item] * (appeal > random.logistic(size=n)),
            }
        )


def write_log(file: Path, rows: int, candidates: int, seed: int) -> None:
    with pq.ParquetWriter(file, next(pieces(1, candidates, seed)).schema) as writer:
        for piece in pieces(rows, candidates, seed):
            writer.write_table(piece)


def trial(
    rows: int,
    candidates: int,
    seed: int,
    algos: Sequence[str],
    updates: int,
    budget: int,
    engine: str,
) -> Iterator[Result]:
    with scratch() as folder:
        log, store = folder / "log.parquet", folder / "store"
        write_log(log, rows, candidates, seed)
        columns = [f"--column={role}" for role in ROLES]
        prepared = offbeat(folder, "convert", log, store, "--one-step", *columns, watch_memory=True)
        for algo in algos:
            trained = offbeat(
                folder,
                *("train", store, "--algo", algo, "--seed", seed, "--out", folder / algo),
                *("--engine", engine),
                *(("--updates", updates) if algo == "bc" else ()),
                *("--set", f"memory_budget={budget}MiB", "--set", "mlflow.enabled=false"),
                watch_memory=True,
            )
            result = json.loads(trained.output)
            yield {"algo": algo, "rows": rows, "candidates": candidates, "seed": seed} | {
                "prepare_seconds": prepared.seconds,
                "train_seconds": trained.seconds,
                "fit_seconds": result["seconds"] - result["setup_seconds"],
                "prepare_mib": prepared.peak_bytes / MIB,
                "train_mib": trained.peak_bytes / MIB,
                "steal_share": max(prepared.steal_share, trained.steal_share),
            }


def median(runs: Sequence[Result], key: str) -> float:
    return statistics.median(run[key] for run in runs)


@benchmark_command(__doc__)
@click.option("--rows", type=click.IntRange(1_000), default=1_000_000)
@click.option("--algo", "algos", multiple=True, default=("bc", "regression"))
@click.option("--updates", default=2_000, help="For bc.")
@click.option("--budget", default=256, help="In MiB.")
@click.option("--engine", type=click.Choice(["ray", "local"]), default="ray")
@seed_options
def main(
    rows: int,
    algos: tuple[str, ...],
    updates: int,
    budget: int,
    engine: str,
    seeds: int,
    first_seed: int,
) -> None:
    sizes, runs = [(rows, MANY), (rows, FEW), (rows // 10, MANY)], []
    for seed in range(first_seed, first_seed + seeds):
        for size in sizes:
            runs += trial(*size, seed, algos, updates, budget, engine)
            save("candidates-scale", runs)  # so that a later failure loses nothing
    table, targets = [], []
    for algo in algos:
        groups = [
            [run for run in runs if (run["algo"], run["rows"], run["candidates"]) == (algo, *size)]
            for size in sizes
        ]
        table += [
            group[0] | {k: spread([run[k] for run in group], f) for k, (_, f) in FIGURES.items()}
            for group in groups
        ]
        whole, few, tenth = groups
        for stage in ("prepare", "train"):
            growth = median(whole, f"{stage}_mib") - median(tenth, f"{stage}_mib")
            targets.append(Target(f"{algo}, {stage}, MiB more than a tenth", growth, high=budget))
        for stage in ("prepare", "train", "fit"):
            ratio = median(whole, f"{stage}_seconds") / median(few, f"{stage}_seconds")
            targets.append(Target(f"{algo}, {stage}, time of {MANY} over {FEW}", ratio, high=12))
    names = {"algo": ("Algo", ""), "rows": ("Rows", ","), "candidates": ("Candidates", "")}
    show(table, names | {key: (title, "") for key, (title, _) in FIGURES.items()})
    conclude("candidates-scale", runs, targets)


if __name__ == "__main__":
    main()
