"""Updates a second through the whole pipeline, beside the peers on the same rows and cores.

    python -m benchmarks.speed [--rounds N] [--only LIBRARY/ALGO]...

The log has 1M rows, 17 observations and 6 actions; batch 256, 2x256 networks, float32. The cases
run in turn. offbeat runs its real command with checkpoints and MLflow; no-kernels is the same
without a C compiler. busy is IQL beside a process that never sleeps, images is discrete CQL on
stacks of four 84 x 84 frames, and short is a job of ten updates. Peers are installed under
benchmarks/.work on first use, which is also where
speed.json, speed.png and an MLflow run (in mlflow.db) go.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click
import yaml

from benchmarks.learner import updates_per_second
from benchmarks.parallel import costs
from benchmarks.peers import REQUIREMENTS, install, run_peer
from benchmarks.support import arithmetic, synthetic
from benchmarks.support.jobs import offbeat, scratch, steady_rates
from benchmarks.support.measuring import measure
from benchmarks.support.publishing import publish
from benchmarks.support.reporting import (
    ROOT,
    WORK,
    Result,
    Target,
    benchmark_command,
    conclude,
    median_and_range,
    save,
    show,
)
from offbeat.algos import ALGORITHMS
from offbeat.algos.registry import to_settings
from offbeat.tracking.run_files import RunFiles

PEER_SECONDS, MEMBERS = 8, 8
UPDATES = {"iql": 4000, "bc": 15_000, "td3bc": 5000, "cql": 360, "sweep": 500}
UPDATES |= {"busy": 1500, "images": 60, "short": 10}
ALGO_OF = {"sweep": "iql", "busy": "iql", "short": "iql", "images": "cql"}
FRAMES = 4
OURS = ("offbeat", "no-kernels")
CASES = [  # we run next to the closest peers, since a shared machine's speed drifts
    *(f"{library}/iql" for library in ("torchrl", "d3rlpy", "offbeat", "jax", "no-kernels")),
    *("offbeat/busy", "d3rlpy/busy", "offbeat/short", "offbeat/images", "d3rlpy/images"),
    *("rllib/iql", "offbeat/sweep"),
    *(f"{library}/bc" for library in ("d3rlpy", "offbeat", "jax", "rllib")),
    *(f"{library}/{algo}" for algo in ("td3bc", "cql") for library in ("offbeat", "d3rlpy")),
]


def ours(
    folder: Path, algo: str, kernels: bool, seed: int, *flags: str, checkout: Path = ROOT
) -> Result:
    """With nothing prepared. The rate is the wall clock's, from the second iteration on."""
    is_sweep, updates = algo == "sweep", UPDATES[algo]
    each = {"cql": 30, "sweep": 50, "busy": 250, "images": 5}.get(algo, 500)
    settings = {"algo": ALGO_OF.get(algo, algo), "kernels": kernels, "holdout": 0}
    if algo == "images":
        settings["prelearner"] = {"history": FRAMES, "n_step": 1}
    settings["mlflow"] = {"tracking_uri": f"sqlite:///{folder / 'mlflow.db'}"}
    if is_sweep:
        settings["sweep"] = {"grid": {"seed": list(range(MEMBERS))}}
    if each < 500:  # short iterations only for the clock's sake
        settings["checkpoint"] = {"every": 500 // each}
    with scratch() as own:
        (own / "job.yaml").write_text(yaml.safe_dump(settings))
        measured = offbeat(
            own,
            *(
                "sweep" if is_sweep else "train",
                folder / ("frames.npz" if algo == "images" else "log.parquet"),
                "--config",
                own / "job.yaml",
            ),
            *("--updates", updates, "--updates-per-iteration", each, "--seed", seed),
            *("--out", own / "run", *flags),
            watch_memory=True,
            checkout=checkout,
        )
        # The last member's clock would also hold the others' closing.
        run = RunFiles(own / "run").members()[0].path if is_sweep else own / "run"
        result = _bare_start(folder) if algo == "short" else steady_rates(run, after=2 * each)
        if is_sweep:
            result["updates_per_second"] *= MEMBERS
        first = json.loads((run / "result.json").read_text())["first_update_at"]
    return result | _common(measured, first)


def _bare_start(folder: Path) -> Result:
    script = "import sys, torch, pyarrow.parquet as pq; pq.read_table(sys.argv[1])"
    return {"bare_seconds": measure([sys.executable, "-c", script, folder / "log.parquet"]).seconds}


@contextmanager
def busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def theirs(folder: Path, library: str, algo: str, seed: int) -> Result:
    task = {
        "algo": to_settings(ALGORITHMS[ALGO_OF.get(algo, algo)]()),
        "data": folder / ("rllib.parquet" if library == "rllib" else "log.npz"),
        "batch_size": 256,
        "seed": seed,
        "seconds": PEER_SECONDS,
        "materialize": True,
    }
    if algo == "images":
        task |= {"data": folder / "frames.npz", "history": FRAMES}
    result, measured = run_peer(library, task, watch_memory=True)
    return result | _common(measured, result["first_update_at"])


def _common(measured, first_update_at: float) -> Result:
    return {
        "first_update": first_update_at - measured.started_at,
        "job_seconds": measured.seconds,
        "peak_mib": measured.peak_bytes / 2**20,
    }


def summary(case: str, runs: list[Result]) -> Result:
    forms = {"updates_per_second": ",.1f", "first_update": ".1f", "job_seconds": ".0f"}
    forms |= {"peak_mib": ",.0f", "share": ".0%", "best_share": ".0%", "data_wait_share": ".1%"}
    own = [run for run in runs if run["case"] == case]
    return {key: own[0][key] for key in ("case", "gflop") if key in own[0]} | {
        key: median_and_range([run[key] for run in own], form)
        for key, form in forms.items()
        if key in own[0]
    }


def judge(runs: list[Result]) -> list[Target]:
    def median(case: str, key: str = "updates_per_second") -> float | None:
        found = [run[key] for run in runs if run["case"] == case and key in run]
        return statistics.median(found) if found else None

    over = {"rllib/iql": 10, "d3rlpy/iql": 3.5, "torchrl/iql": 1, "jax/iql": 1, "rllib/bc": 6}
    over |= {"d3rlpy/bc": 6, "d3rlpy/td3bc": 3, "d3rlpy/cql": 1.7}
    over |= {"jax/bc": 1, "d3rlpy/busy": 2.5, "d3rlpy/images": 1.5}
    targets = []
    for peer, wanted in over.items():
        case = f"offbeat/{peer.partition('/')[2]}"
        if (rate := median(case)) and (other := median(peer)):
            targets.append(Target(f"{case} over {peer}", rate / other, low=wanted))
    for case, wanted in (("offbeat/iql", 0.72), ("offbeat/sweep", 0.75)):
        if share := median(case, "share"):
            targets.append(Target(f"{case}, share of torch's matrix rate", share, low=wanted))
    if rate := median("offbeat/iql"):
        alone, waiting = median("offbeat/iql", "alone"), median("offbeat/iql", "data_wait_share")
        targets.append(Target("the pipeline over the learner alone", rate / alone, low=0.95))
        targets.append(Target("share of the time spent waiting for data", waiting, high=0.05))
    if rate and (beside := median("offbeat/busy")):
        targets.append(Target("IQL beside a busy process, over alone", beside / rate, low=0.45))
    for key, most in (("first_update", 1), ("peak_mib", 1.5)) if rate else ():
        if other := median("d3rlpy/iql", key):
            ratio = median("offbeat/iql", key) / other
            targets.append(Target(f"{key} over d3rlpy's", ratio, high=most))
    if bare := median("offbeat/short", "bare_seconds"):
        ratio = median("offbeat/short", "job_seconds") / bare
        targets.append(Target("ten updates, over importing torch and reading", ratio, high=3))
    if rate and median("rllib/iql"):
        first, rows = "first_update", "prelearned_rows_per_second"
        ratios = {
            key: median("offbeat/iql", key) / median("rllib/iql", key) for key in (first, rows)
        }
        targets.append(Target("time to the first update over RLlib's", ratios[first], high=0.2))
        targets.append(Target("pre-learned rows/s over RLlib's", ratios[rows], low=100))
    return targets


@benchmark_command(__doc__)
@click.option("--rounds", default=3)
@click.option("--rows", default=1_000_000)
@click.option("--only", multiple=True, type=click.Choice(CASES))
@click.option("--add", is_flag=True, help="Keep the runs that speed.json already has.")
@click.option("--engine", type=click.Choice(["auto", "ray", "local"]), default="auto")
def main(rounds: int, rows: int, only: tuple[str, ...], add: bool, engine: str) -> None:
    runs = json.loads((WORK / "speed.json").read_text())["runs"] if add else []
    cases = [case for case in CASES if case in only or not only]
    for library in {case.partition("/")[0] for case in cases} & REQUIREMENTS.keys():
        install(library)
    with scratch() as folder:
        seeds = synthetic.seeds_for(rows)
        synthetic.write_log(folder / "log.parquet", seeds)
        synthetic.write_arrays(folder / "log.npz", seeds)
        synthetic.write_frames(folder / "frames.npz")
        synthetic.write_rllib_log(folder / "rllib.parquet", seeds)
        offbeat(folder, "convert", folder / "log.parquet", folder / "store")
        for seed, case in ((seed, case) for seed in range(rounds) for case in cases):
            (library, algo), before = case.split("/"), arithmetic.matrix_rates()
            with busy_neighbour() if algo == "busy" else nullcontext():
                if library in OURS:
                    run = ours(folder, algo, library == "offbeat", seed, "--engine", engine)
                else:
                    run = theirs(folder, library, algo, seed)
            run |= {k: (before[k] + after) / 2 for k, after in arithmetic.matrix_rates().items()}
            run |= {"case": case, "at": time.time()}
            if algo not in ("images", "short"):
                run["gflop"] = arithmetic.gflop(algo)
                achieved = run["updates_per_second"] * run["gflop"]
                run["share"] = achieved / run["matrix_rate"]
                run["best_share"] = achieved / run["best_matrix_rate"]
            if case == "offbeat/iql":
                run["alone"] = statistics.fmean(updates_per_second("iql", 256, 2))
                run |= {
                    k: v for k, v in costs(folder / "store", "iql").items() if "prelearned" in k
                }
            runs.append(run)
            save("speed", runs)
    columns = {
        "case": ("Case", ""),
        "updates_per_second": ("Updates/s", ""),
        "gflop": ("GFLOP", ".3f"),
        "share": ("Of torch's matrix rate", ""),
        "best_share": ("Of the best", ""),
        "first_update": ("First update, s", ""),
        "job_seconds": ("Job, s", ""),
        "peak_mib": ("Peak MiB", ""),
    }
    show([summary(case, runs) for case in CASES if any(r["case"] == case for r in runs)], columns)
    for key in ("matrix_rate", "best_matrix_rate"):
        click.echo(f"{key}: {median_and_range(run[key] for run in runs)} GFLOP/s")
    publish(runs, targets := judge(runs))
    conclude("speed", runs, targets)


if __name__ == "__main__":
    main()
