"""Running offbeat's real command line, and reading its rates back."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.support.measuring import Measured, measure
from benchmarks.support.reporting import ROOT, WORK, Result
from offbeat.tracking.run_files import ProgressFile


@contextmanager
def scratch() -> Iterator[Path]:
    WORK.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=WORK) as folder:
        yield Path(folder)


def public_data() -> Path:
    folder = Path(os.environ.get("OFFBEAT_DATA") or ROOT.parent / "shared" / "data")
    if not folder.is_dir():
        click.echo("Skipped: the public data sets are absent. Point OFFBEAT_DATA at them.")
        sys.exit(0)
    return folder.absolute()


def checkout_of(commit: str, folder: Path) -> Path:
    subprocess.run(["git", "clone", "-q", ROOT, folder / "earlier"], check=True)
    subprocess.run(["git", "-C", folder / "earlier", "checkout", "-q", commit], check=True)
    return folder / "earlier"


def offbeat(
    folder: Path, *arguments: object, watch_memory: bool = False, checkout: Path = ROOT
) -> Measured:
    """Its cache and MLflow store are in `folder`, and it starts a private Ray."""
    click.echo(f"offbeat {' '.join(map(str, arguments))}", err=True)
    env = os.environ | {
        "OFFBEAT_CACHE": str(folder / "cache"),
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder / 'mlflow.db'}",
        "PYTHONPATH": str(checkout),
        "RAY_ADDRESS": "local",
    }
    command = [sys.executable, "-P", "-m", "offbeat", *arguments, "--json"]
    return measure(command, env, watch_memory, cwd=checkout)  # Ray's workers import from there too


def steady_rates(run: Path, after: int = 0) -> Result:
    """By the wall clock from the first iteration's end, so checkpoints and stalls count in full."""
    rows = ProgressFile(run / "progress.txt").rows()
    first, *later = [row for row in rows if int(row["updates"]) >= after]
    seconds = float(later[-1]["seconds"]) - float(first["seconds"])
    waited, updates = 0.0, int(first["updates"])
    for row in later:
        taken = (int(row["updates"]) - updates) / float(row["updates_per_second"])
        waited, updates = waited + taken * float(row["data_wait_share"]), int(row["updates"])
    return {
        "updates_per_second": (updates - int(first["updates"])) / seconds,
        "rows_per_second": sum(int(row["num_rows_trained"]) for row in later) / seconds,
        "data_wait_share": waited / seconds,
        "setup_seconds": json.loads((run / "result.json").read_text())["setup_seconds"],
    }
