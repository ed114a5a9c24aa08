"""All that is to be tried on a GPU, in under eight minutes, with no Ray, no MLflow and no network.

    python -m benchmarks.gpu [--out FILE] [--seconds S]

It runs the GPU tests, a whole job from a Parquet file, the same job stopped and resumed, and the
learner benchmark. A part that fails is recorded, and the others still run. Without a GPU all of it
runs on the CPU, where a stand-in replays what a CUDA graph would.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

import click
import numpy as np
import torch

from benchmarks import learner
from benchmarks.support import synthetic
from benchmarks.support.harness import RunningJob
from benchmarks.support.jobs import scratch
from benchmarks.support.reporting import ROOT, WORK, Result, Target, benchmark_command, machine
from offbeat import load_policy

HAS_GPU = torch.cuda.is_available()
ROWS, UPDATES, MEMBERS = 100_000, 3000, 32
SOLVED = 0.8  # of the way from the log's return to the best possible, which is 0
_TEST_SECONDS = 270


def tests(folder: Path) -> tuple[Result, list[Target]]:
    report = folder / "tests.xml"
    command = [sys.executable, "-m", "pytest", "tests/gpu", "--noconftest", f"--junitxml={report}"]
    env = os.environ | {"OFFBEAT_GPU_TESTS": "1"}
    subprocess.run([*command, "-q"], cwd=ROOT, env=env, timeout=_TEST_SECONDS, check=False)
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = {
        case.get("name"): each.get("message")
        for case in cases
        for each in (*case.iter("failure"), *case.iter("error"))
    }
    passed = sum(case.find("skipped") is None for case in cases) - len(failed)
    targets = [Target("tests that failed", len(failed), high=0), Target("passed", passed, low=1)]
    return {"passed": passed, "failed": failed}, targets


def _job(folder: Path, name: str) -> RunningJob:
    settings = ("mlflow.enabled=false", "algo.gamma=0", "algo.relative_advantage=true")
    return RunningJob(
        *(folder / "log.parquet", "--algo", "iql", "--updates", UPDATES, "--resume"),
        *("--engine", "local", "--updates-per-iteration", 100, "--gpus-per-learner", int(HAS_GPU)),
        *(f"--set={each}" for each in (*settings, "algo.hidden=[64,64]", "algo.actor_lr=0.003")),
        out=folder / name,
        env={"OFFBEAT_CACHE": str(folder / "cache"), "PYTHONPATH": os.pathsep.join(sys.path)},
    )


def _finished(folder: Path, name: str) -> tuple[Result, Target]:
    with _job(folder, name) as job:
        if job.wait(120):
            raise ChildProcessError(job.output)
    score = synthetic.score(load_policy(job.out).act)
    found = {key: job.result[key] for key in ("weights_sha256", "logged_return_mean", "seconds")}
    warnings = [line for line in job.output.splitlines() if line.startswith("Warning")]
    share = 1 - score / found["logged_return_mean"]
    target = Target(f"the {name} job's share of the possible gain", share, low=SOLVED)
    return found | {"return": score, "warnings": warnings}, target


def whole_job(folder: Path) -> tuple[Result, list[Target]]:
    synthetic.write_log(folder / "log.parquet", synthetic.seeds_for(ROWS))
    found, target = _finished(folder, "whole")
    return found, [target]


def resumed_job(folder: Path) -> tuple[Result, list[Target]]:
    with _job(folder, "resumed") as job:
        job.wait_until(job.rows, 120, pause=0.002)
        job.process.send_signal(signal.SIGTERM)
        if job.wait(60) != 128 + signal.SIGTERM:
            raise ChildProcessError(job.output)
    stopped_at = job.result["updates"]
    found, target = _finished(folder, "resumed")
    obs = np.random.default_rng(0).standard_normal((1000, synthetic.OBSERVATIONS), np.float32)
    actions = [load_policy(folder / name).act(obs) for name in ("whole", "resumed")]
    gap = float(np.abs(np.subtract(*actions)).mean())
    # Some of a GPU's sums are in no fixed order.
    agrees = Target("its actions' gap from the whole job's", gap, high=0.02 * HAS_GPU)
    early = Target("updates before the stop", stopped_at, high=UPDATES - 1)
    return found | {"stopped_at": stopped_at, "gap": gap}, [target, agrees, early]


def rates(seconds: float) -> tuple[Result, list[Target]]:
    found, sweep = {}, {"members": MEMBERS if HAS_GPU else 2}
    cases = [(name, options) for name in ("bc", "iql") for options in learner.variants()]
    for name, options in (*cases, ("iql", learner.variants()[0] | sweep)):
        label = " ".join([name, *(f"{key}={value}" for key, value in options.items())])
        found[label] = statistics.median(learner.updates_per_second(name, 256, seconds, **options))
    alone = max(
        v for label, v in found.items() if label.startswith("iql") and "members" not in label
    )
    targets = [
        Target("IQL updates a second", alone, low=5000),
        Target("member-updates a second in a sweep", found[label], low=50_000),
    ]
    return found, targets if HAS_GPU else []


@benchmark_command(__doc__)
@click.option("--out", type=Path, default=WORK / "gpu.json")
@click.option("--seconds", default=0.5, help="For each of a rate's three rounds.")
def main(out: Path, seconds: float) -> None:
    device = torch.cuda.get_device_name() if HAS_GPU else machine()
    record: Result = {"device": device, "has_gpu": HAS_GPU, "torch": torch.__version__}
    parts: dict[str, Callable[[Path], tuple[Result, list[Target]]]] = {
        "tests": tests,
        "job": whole_job,
        "resume": resumed_job,
        "learner": lambda _: rates(seconds),
    }
    targets: list[Target] = []
    with scratch() as folder:
        for name, part in parts.items():
            started = time.perf_counter()
            try:
                found, own = part(folder)
            except Exception:
                found, own = (
                    {"error": traceback.format_exc()},
                    [Target(f"{name}: errors", 1, high=0)],
                )
                click.echo(found["error"], err=True)
            targets += own
            record[name] = found | {"part_seconds": time.perf_counter() - started}
            record["targets"] = [vars(each) | {"met": each.met} for each in targets]
            out.write_text(json.dumps(record, indent=1) + "\n")
    click.echo("\n".join([f"On {device}. The figures are in {out}.", *map(str, targets)]))
    sys.exit(not all(each.met for each in targets))


if __name__ == "__main__":
    main()
