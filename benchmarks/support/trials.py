"""Training and judging in long-lived worker processes, with logs and runs kept between calls."""

import json
import logging
import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

import offbeat
from benchmarks.support.jobs import scratch
from benchmarks.support.reporting import Result, show
from offbeat.cli import options
from offbeat.cli.train import job_settings, train
from offbeat.policy.written.names import policy_name

LOG, RUN = "log.parquet", "run"


@contextmanager
def workers(jobs: int) -> Iterator[ProcessPoolExecutor]:
    """Each has one thread. They share a cache of prepared logs, which goes when they do."""
    with scratch() as cache:
        os.environ |= {"OFFBEAT_CACHE": str(cache), "OMP_NUM_THREADS": "1"}
        pool = ProcessPoolExecutor(jobs, get_context("spawn"), logging.disable, (logging.WARNING,))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def kept(folder: Path, log: pa.Table, recipe: str, work: Callable[[], Result]) -> Result:
    """What `work` returns once the log is in `folder`. Another log or recipe has it redone."""
    record = folder / "truth.json"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f"{folder.name}.lock")):
        if record.exists():
            stored = json.loads(record.read_text())
            if stored.pop("recipe") == recipe and pq.read_table(folder / LOG).equals(log):
                return stored
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        pq.write_table(log, folder / LOG)
        result = work()
        record.write_text(json.dumps(result | {"recipe": recipe}))
        return result


def trained(folder: Path, *flags: object) -> Any:
    """The policy that `offbeat train` learns from the folder's log, given these flags."""
    quiet = ("--engine", "local", "--set", "mlflow.enabled=false", "--set", "cpus_per_learner=1")
    arguments = [folder / LOG, *flags, *quiet, "--out", folder / RUN]
    given = train.make_context("train", list(map(str, arguments))).params
    del given["as_json"]
    offbeat.Trainer(offbeat.Job(**job_settings("job.yaml", **given))).fit()
    return offbeat.load_policy(folder / RUN)


def data_arguments(flags: Sequence[str]) -> dict[str, Any]:
    """Data flags as the arguments of `offbeat.select`."""
    parser = click.command()(options.data_options(lambda **_: None))
    return options.take_data_options(parser.make_context("data", list(flags)).params)


def judged(policy: str | Path | Callable[..., Any], log: Path, **arguments: Any) -> Result:
    """The outcome of `offbeat.select`. A refusal or a crash is an outcome too."""
    started = time.perf_counter()
    try:
        outcome = offbeat.select(policy_name(policy), log, engine="local", **arguments)
    except offbeat.InputError as error:
        outcome = {"verdict": "refused", "reasons": [str(error)]}
    except Exception:
        outcome = {"verdict": "crashed", "reasons": [traceback.format_exc()]}
    return outcome | {"seconds": time.perf_counter() - started}


def marked(outcome: Result, true_gain: float, tolerance: float = 0) -> Result:
    """A true gain within `tolerance` of 0 counts as none, so that either claim is wrong."""
    claim = {"better": 1, "worse": -1}.get(outcome["verdict"])
    gain = outcome.get("gain")
    return outcome | {
        "true_gain": true_gain,
        "is_wrong": claim is not None and claim * true_gain <= tolerance,
        "is_covered": gain and holds(gain, true_gain, tolerance),
        "failed": [check["name"] for check in outcome.get("checks", ()) if not check["passed"]],
    }


def show_trials(runs: Sequence[Result]) -> None:
    """A line for each marked outcome."""
    columns = {
        "case": ("Case", ""),
        "seed": ("Seed", ""),
        "true_value": ("True value", ".3f"),
        "true_gain": ("True gain", "+.3f"),
        "said": ("Verdict", ""),
        "interval": ("Gain (95%)", ""),
        "checks": ("Checks that failed", ""),
        "seconds": ("Seconds", ".0f"),
    }
    rows = []
    for run in runs:
        gain = {k: "none" if v is None else f"{v:+.3f}" for k, v in run.get("gain", {}).items()}
        words = {
            "said": run["verdict"] + " (WRONG)" * run["is_wrong"],
            "interval": "{value} ({low} to {high})".format(**gain) if gain else "",
            "checks": ", ".join(run["failed"]),
        }
        rows.append(run | words)
    show(rows, columns)


def holds(interval: Result, truth: float, tolerance: float = 0) -> bool:
    """An end that is None is open."""
    low, high = interval["low"], interval["high"]
    return (low is None or low - tolerance <= truth) and (high is None or truth <= high + tolerance)
