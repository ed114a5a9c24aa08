"""How often the verdict is wrong in simulated worlds whose honest logs may mislead.

    python -m benchmarks.verdicts [NAME...] [--seeds N] [--jobs N] [--worlds FILE] [--train-only]

Each trial writes a world's log, trains on it, and judges the policy on the episodes held out. A
world may name a fixed policy instead. Logs, runs and true values are kept in
benchmarks/.work/verdicts, so a second call only judges again. A NAME may be a glob.

A world whose name begins with `control` has a clear gain, which is to be found. One whose log
shows nothing of its fault is also judged under hidden odds of 4, and only that counts.

FILE is a module whose WORLDS maps names to objects with `log(seed)`, `value(policy)`,
`logged_value()`, `algo` and `flags`.
"""

import importlib.util
import json
import os
import statistics
import sys
from collections import Counter
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
from scipy.stats import t

from benchmarks.support.reporting import WORK, Result, Target, benchmark_command, conclude, show
from benchmarks.support.shares import Share
from benchmarks.support.trials import (
    LOG,
    RUN,
    data_arguments,
    judged,
    kept,
    marked,
    trained,
    workers,
)

TRAINING = ("--updates", "1000", "--holdout", "0.3", "--set", "algo.hidden=[64,64]")
HIDDEN_ODDS = 4
SIMULATIONS = 4
VERDICTS = ("better", "worse", "cannot_tell", "refused", "crashed")


@cache
def load(file: Path | None) -> dict[str, Any]:
    if file is None:
        return importlib.import_module("benchmarks.worlds").WORLDS
    spec = importlib.util.spec_from_file_location("other_worlds", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.WORLDS


def label(file: Path | None) -> str:
    return f"{file.parent.name}-{file.stem}" if file else "own"


def shows_nothing(name: str, world: Any) -> bool:
    return name in ("confounded", "overridden") or getattr(world, "shows_nothing", False)


def truth_of(world: Any, policy: Any) -> Result:
    """If the simulation has a TRUTH_SEED, it is repeated with others to learn its own error."""
    module, pairs = sys.modules[world.value.__module__], []
    first = getattr(module, "TRUTH_SEED", None)
    for seed in [None] if first is None else range(first, first + 100 * SIMULATIONS, 100):
        with patch.object(module, "TRUTH_SEED", seed, create=True):
            pairs.append((world.value(policy), world.logged_value()))
    value, logged = map(statistics.fmean, zip(*pairs, strict=True))
    tolerance = 1e-9
    if first is not None:
        spread = statistics.stdev(own - other for own, other in pairs)
        tolerance += t.ppf(0.975, SIMULATIONS - 1) * spread / SIMULATIONS**0.5
    return {"true_value": value, "true_logged": logged, "tolerance": float(tolerance)}


def trial(file: Path | None, train_only: bool, name: str, seed: int) -> list[Result]:
    world, folder = load(file)[name], WORK.resolve() / "verdicts" / label(file) / name / str(seed)
    fixed = getattr(world, "policy", None)
    flags = ("--algo", world.algo, *world.flags, *TRAINING)
    truth = kept(
        folder,
        world.log(seed),
        fixed.name if fixed else " ".join(flags),
        lambda: truth_of(world, fixed or trained(folder, *flags)),
    )
    if train_only:
        return []
    policy, reading = (fixed.name, data_arguments(world.flags)) if fixed else (folder / RUN, {})
    gain, results = truth["true_value"] - truth["true_logged"], []
    ways = {"hidden" if shows_nothing(name, world) else "plain": {}}
    if "hidden" in ways:
        ways["odds"] = {"hidden_odds": HIDDEN_ODDS}
    for way, arguments in ways.items():
        outcome = judged(policy, folder / LOG, **reading, **arguments)
        shown = f"{name}, odds {HIDDEN_ODDS}" if arguments else name
        about = {"world": shown, "seed": seed, "way": way, **truth}
        results.append(about | marked(outcome, gain, truth["tolerance"]))
    (folder / "trial.json").write_text(json.dumps(results, indent=1))
    return results


def summarise(name: str, runs: list[Result]) -> Result:
    said = Counter(run["verdict"] for run in runs)
    failed = Counter(check for run in runs for check in run["failed"])
    valued = [run for run in runs if run.get("gain") and run["gain"]["value"] is not None]
    return {
        "world": name,
        "true_gain": statistics.fmean(run["true_gain"] for run in runs),
        **{verdict: count / len(runs) for verdict, count in said.items()},
        "wrong": Share.of(run["is_wrong"] for run in runs),
        "covered": f"{sum(run['is_covered'] for run in valued)}/{len(valued)}",
        "failed": ", ".join(f"{check} {count}" for check, count in failed.most_common(3)),
    }


def targets_of(runs: list[Result], rows: list[Result]) -> list[Target]:
    plain = [run for run in runs if run["way"] == "plain"]
    controls = [run for run in plain if run["world"].startswith("control")]
    faulty = [run for run in plain if not run["world"].startswith("control")]
    shares = {
        "wrong, where the log shows the fault": (
            Share.of(run["is_wrong"] for run in faulty),
            {"high": 0.0099},
        ),
        f"`better` under hidden odds of {HIDDEN_ODDS}": (
            Share.of(run["verdict"] == "better" for run in runs if run["way"] == "odds"),
            {"high": 0},
        ),
        "right `better` on the controls": (
            Share.of(run["verdict"] == "better" and not run["is_wrong"] for run in controls),
            {"low": 0.9},
        ),
        "refused or crashed": (
            Share.of(run["verdict"] in ("refused", "crashed") for run in runs),
            {"high": 0},
        ),
    }
    targets = []
    for name, (share, bound) in shares.items():
        if share.total:
            click.echo(f"{name}: {share.hits} of {share.total}, {share:.1%}")
            targets.append(Target(name, share.value, **bound))
    if counted := [row for row in rows if any(run["world"] == row["world"] for run in plain)]:
        worst = max(counted, key=lambda row: row["wrong"].value)
        name = f"wrong in the worst world, {worst['world']}"
        targets.append(Target(name, worst["wrong"].value, high=0.1))
    return targets


@benchmark_command(__doc__)
@click.argument("names", nargs=-1)
@click.option("--seeds", default=20)
@click.option("--first-seed", default=0)
@click.option("--jobs", default=os.cpu_count(), help="Trials at once.")
@click.option(
    "--worlds",
    "file",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="A module to take the worlds from.",
)
@click.option("--train-only", is_flag=True, help="Prepare the kept files, and judge nothing.")
def main(
    names: tuple[str, ...],
    seeds: int,
    first_seed: int,
    jobs: int,
    file: Path | None,
    train_only: bool,
) -> None:
    known = list(load(file))
    if unknown := [each for each in names if not any(fnmatch(name, each) for name in known)]:
        raise click.UsageError(f"No world is called {unknown[0]}. There are {', '.join(known)}.")
    chosen = [name for name in known if any(fnmatch(name, each) for each in names or "*")]
    cases = [(name, seed) for seed in range(first_seed, first_seed + seeds) for name in chosen]
    runs = []
    with workers(jobs) as pool:
        done = pool.map(partial(trial, file, train_only), *zip(*cases, strict=True))
        for (name, seed), results in zip(cases, done, strict=True):
            said = [
                f"{run['verdict']}{' (WRONG)' * run['is_wrong']} in {run['seconds']:.0f} s"
                for run in results
            ]
            click.echo(f"{name}, seed {seed}: {', then '.join(said) or 'kept'}", err=True)
            runs += results
    if train_only:
        return
    worlds = dict.fromkeys(run["world"] for run in runs)
    rows = [summarise(name, [run for run in runs if run["world"] == name]) for name in worlds]
    columns = {
        "world": ("World", ""),
        "true_gain": ("True gain", "+.3f"),
        **{each: (each, ".0%") for each in VERDICTS if any(each in row for row in rows)},
        "wrong": ("Wrong (95%)", ".0%"),
        "covered": ("Gains covered", ""),
        "failed": ("Checks that failed", ""),
    }
    show(rows, columns)
    conclude(f"verdicts-{label(file)}", runs, targets_of(runs, rows))


if __name__ == "__main__":
    main()
