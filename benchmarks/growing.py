"""Adding a day to a prepared log, beside preparing that day alone and the whole log afresh.

    python -m benchmarks.growing [--days N] [--rows N] [--rounds N]

A day is a Parquet file of 17 observations and 6 actions. `continuing` makes one episode in a
hundred run over each midnight. Each time is of `OfflineData` with a holdout, in this process, so
no start-up hides the work.
"""

import os
import shutil
import statistics
import time
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.support import synthetic
from benchmarks.support.jobs import scratch
from benchmarks.support.reporting import Result, Target, benchmark_command, conclude, show
from offbeat import OfflineData


def write_day(file: Path, day: int, rows: int, is_continuing: bool) -> None:
    episodes = len(synthetic.seeds_for(rows))
    synthetic.write_log(file, range(day * episodes, (day + 1) * episodes))
    table = pq.read_table(file)
    episode = table["episode"].to_numpy()
    ids = (
        day * episodes
        + episode
        - is_continuing * (episode < np.ceil(episodes / 100)) * episodes // 100
    )
    pq.write_table(table.set_column(0, "episode", pa.array(ids)), file)


def seconds_for(source: Path, cache: Path) -> float:
    os.environ["OFFBEAT_CACHE"] = str(cache)
    started = time.perf_counter()
    OfflineData(source, holdout=0.2, engine="local")
    return time.perf_counter() - started


def measured(days: int, rows: int, rounds: int, is_continuing: bool) -> Result:
    """Each round adds one more day to the same store."""
    times: dict[str, list[float]] = {"added": [], "alone": []}
    with scratch() as folder:
        (log := folder / "log").mkdir()
        for day in range(days + rounds):
            write_day(file := log / f"{day:03d}.parquet", day, rows, is_continuing)
            if day == days - 1:
                whole = seconds_for(log, folder / "cache")
            elif day >= days:
                times["alone"].append(seconds_for(file, folder / "alone"))
                times["added"].append(seconds_for(log, folder / "cache"))
                shutil.rmtree(folder / "alone")
    ratios = np.divide(times["added"], times["alone"]).tolist()
    found = {name: statistics.median(each) for name, each in times.items()}
    found |= {"first_ratio": ratios[0], "ratio": statistics.median(ratios), "whole": whole}
    return found | {"log": "continuing" if is_continuing else "separate", "rows": rows}


@benchmark_command(__doc__)
@click.option("--days", default=30)
@click.option("--rows", multiple=True, type=int, default=(6000, 200_000), help="A day's. Repeats.")
@click.option("--rounds", default=5)
def main(days: int, rows: tuple[int, ...], rounds: int) -> None:
    runs = [measured(days, each, rounds, False) for each in rows]
    runs.append(measured(days, rows[-1], rounds, True))
    columns = {"log": ("Episodes", ""), "rows": ("Rows a day", ",")}
    columns |= {"whole": ("Afresh, s", ".2f"), "alone": ("A day alone, s", ".3f")}
    columns |= {"added": ("Added, s", ".3f"), "first_ratio": ("First time", ".2f")}
    show(runs, columns | {"ratio": ("Median ratio", ".2f")})
    names = (f"adding over alone, {run['log']}, {run['rows']:,} rows" for run in runs)
    conclude(
        "growing", runs, [Target(n, r["ratio"], high=2) for n, r in zip(names, runs, strict=True)]
    )


if __name__ == "__main__":
    main()
