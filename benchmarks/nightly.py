"""Thirty nights of docs/guide-nightly.md's script, in a shop whose true values are known.

    python -m benchmarks.nightly [--nights N] [--corrupt N]

The visitors drift, a new channel appears on the 9th, and one night's outcomes are damaged. One
server runs throughout, and follows the champion.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Mapping
from datetime import date, timedelta
from pathlib import Path

import click

from benchmarks.support.jobs import scratch
from benchmarks.support.reporting import (
    ROOT,
    Result,
    Target,
    benchmark_command,
    conclude,
    save,
    show,
)
from benchmarks.support.servers import Server, free_port
from offbeat import load_policy

EXAMPLE, CHAMPION, CACHE_BYTES = (
    ROOT / "examples" / "nightly",
    "models:/coupons@champion",
    8_000_000,
)
SHOP = runpy.run_path(str(EXAMPLE / "shop.py"))


def value_of(run: Path, day: date) -> float:
    with warnings.catch_warnings(action="ignore"):  # of a channel that it has never seen
        return SHOP["true_value"](day, load_policy(run).act)


def night(
    folder: Path, env: Mapping[str, str], day: date, champion: Path, is_corrupt: bool
) -> Result:
    def run(*command: object) -> subprocess.CompletedProcess[str]:
        words = list(map(str, command))
        return subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)

    run(sys.executable, "shop.py", day, env["PORT"]).check_returncode()
    outcomes = folder / "outcomes" / f"{day}.csv"
    if is_corrupt:
        content = outcomes.read_bytes()
        outcomes.write_bytes(content[: len(content) // 2] + bytes(range(256)) * 16)
    started, done = time.perf_counter(), run("bash", "night.sh", day)
    found = {"day": str(day), "status": done.returncode, "seconds": time.perf_counter() - started}
    found["cache"] = json.loads(run("offbeat", "cache", "list", "--json").stdout)["bytes"]
    found["champion"] = value_of(champion, day)
    if done.returncode:
        click.echo(done.stderr[-2000:], err=True)
        is_clear = outcomes.name in done.stderr.rpartition("Error:")[2]
        return found | {"is_clear": done.returncode == 2 and is_clear}
    promotion = json.loads((folder / "runs" / str(day) / "promotion.json").read_text())
    found |= {key: promotion[key] for key in ("promoted", "verdict", "test")}
    drift = done.stdout.partition("\nDrift")[2].partition("\nTrained")[0].splitlines()[1:]
    found["moved"] = " ".join(line.split()[0] for line in drift)
    return found | {"challenger": value_of(folder / "runs" / str(day), day)}


@benchmark_command(__doc__)
@click.option("--nights", default=30)
@click.option("--corrupt", default=14, help="The night whose outcomes are damaged.")
def main(nights: int, corrupt: int) -> None:
    runs: list[Result] = []
    with scratch() as folder:
        shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
        env = os.environ | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
            "OFFBEAT_CACHE": str(folder / "cache"),
            "MLFLOW_TRACKING_URI": f"sqlite:///{folder / 'mlflow.db'}",
            "CACHE_SIZE": str(CACHE_BYTES),
            "PORT": str(port := free_port()),
        }
        beginning = (
            "python shop.py history"
            " && offbeat train --config job.yaml --updates 50 --out runs/first"
            f" && offbeat promote runs/first --to {CHAMPION}"
        )
        subprocess.run(["bash", "-c", beginning], cwd=folder, env=env, check=True)
        serve = [sys.executable, "-m", "offbeat", "serve", CHAMPION, "--port", port]
        serve += ["--explore", 0.3, "--log", folder / "decisions.jsonl"]
        champion = first = folder / "runs" / "first"
        with Server(serve, port, "/health", env):
            for number in range(1, nights + 1):
                day = SHOP["FIRST_DAY"] + timedelta(number)
                runs.append(night(folder, env, day, champion, number == corrupt))
                champion = folder / "runs" / str(day) if runs[-1].get("promoted") else champion
                click.echo(runs[-1], err=True)
                save("nightly", runs)
        rise = value_of(champion, day) - value_of(first, day)
    columns = {name: (name.capitalize(), "") for name in ("day", "status", "test", "verdict")}
    columns |= {name: (name.capitalize(), ".3f") for name in ("champion", "challenger")}
    columns |= {"seconds": ("Seconds", ".0f"), "cache": ("Cache", ","), "moved": ("Moved", "")}
    show(runs, columns)
    failed = [number for number, run in enumerate(runs, 1) if run["status"]]
    worse = [run for run in runs if run.get("promoted") and run["challenger"] <= run["champion"]]
    clear = sum(run.get("is_clear", False) for run in runs[corrupt - 1 : corrupt])
    conclude(
        "nightly",
        runs,
        [
            Target("the last champion's gain on the first, on the last day", rise, low=0.01),
            Target("promotions of a policy that was no better", len(worse), high=0),
            Target("other nights that failed", len(set(failed) - {corrupt}), high=0),
            Target("corrupt nights that named their file", clear, low=corrupt <= nights),
            Target("the largest cache, bytes", max(run["cache"] for run in runs), high=CACHE_BYTES),
        ],
    )


if __name__ == "__main__":
    main()
