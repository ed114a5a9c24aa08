"""offbeat's one-step learners and their peers, on the same logs and the same fresh rows.

A peer's setting is the best of its grid on the tuning seeds, by the true score. offbeat keeps its
defaults. What a peer chose is kept, under a digest of its script, its setting and the data.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import stats

from benchmarks import peers
from benchmarks.support.jobs import scratch
from benchmarks.support.reporting import WORK, Result, show

ALGOS = ("regression", "dr", "tree")
TUNING_SEEDS = (100, 101, 102)
KEPT = WORK / "peer-choices"


@dataclass(frozen=True)
class Fresh:
    rows: pa.Table
    score: Callable[[np.ndarray], float]  # of the position that is chosen in each row


@dataclass(frozen=True)
class Case:
    log: pa.Table
    fresh: Mapping[str, Fresh]  # by the name of the measure
    roles: Mapping[str, Any]
    flags: Sequence[str] = ()


@dataclass(frozen=True)
class Peer:
    library: str
    settings: Sequence[Result]


def grid(**axes: Any) -> list[Result]:
    """Every combination. What is not a list is fixed."""
    lists = [each if isinstance(each, list) else [each] for each in axes.values()]
    return [dict(zip(axes, values, strict=True)) for values in product(*lists)]


def write(case: Case, folder: Path) -> str:
    """Returns a digest of the files."""
    folder.mkdir()
    digest = hashlib.sha256(json.dumps(case.roles).encode())
    for name, table in ({"log": case.log} | {k: v.rows for k, v in case.fresh.items()}).items():
        pq.write_table(table, folder / f"{name}.parquet")
        digest.update((folder / f"{name}.parquet").read_bytes())
    return digest.hexdigest()


def peer_scores(
    library: str, settings: Sequence[Result], cases: Mapping[int, Case]
) -> list[Result]:
    scripts = [Path(peers.__file__).with_name(f"{n}.py") for n in (f"choose_{library}", "choosing")]
    recipe = [peers.REQUIREMENTS[library], *(script.read_text() for script in scripts)]
    KEPT.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    files, missing = [], {}
    with scratch() as folder:
        for seed, case in cases.items():
            data = write(case, folder / str(seed))
            for setting in settings:
                key = hashlib.sha256(json.dumps([recipe, data, setting]).encode()).hexdigest()
                files.append((seed, setting, file := KEPT / f"{key}.json"))
                if not file.exists():
                    missing.setdefault(str(folder / str(seed)), {})[str(file)] = setting
        if missing:
            task = {"runs": missing, "roles": case.roles, "fresh": list(case.fresh)}
            peers.run_peer(library, task, "choose")
    runs = []
    for seed, setting, file in files:
        kept = json.loads(file.read_text())
        for (measure, fresh), chosen in zip(cases[seed].fresh.items(), kept["chosen"], strict=True):
            run = {"measure": measure, "seed": seed, "score": fresh.score(np.array(chosen))}
            runs.append(run | {"setting": setting, "version": kept["version"]})
    return runs


def peer_runs(peer: Peer, make: Callable[[int], Case], seeds: Sequence[int]) -> list[Result]:
    tried = peer_scores(peer.library, peer.settings, {seed: make(seed) for seed in TUNING_SEEDS})

    def tuned(measure: str, setting: Result) -> float:
        return mean([r for r in tried if (r["measure"], r["setting"]) == (measure, setting)])

    runs = []
    for measure in make(seeds[0]).fresh:
        best = max(peer.settings, key=partial(tuned, measure))
        found = peer_scores(peer.library, [best], {seed: make(seed) for seed in seeds})
        runs += [r | {"tuned": tuned(measure, best)} for r in found if r["measure"] == measure]
    return runs


def offbeat_runs(algo: str, case: Case, seed: int) -> list[Result]:
    from benchmarks.support.trials import LOG, trained

    roles = case.roles | {"obs": ",".join(case.roles["obs"])}
    columns = [f"--column={role}={names}" for role, names in roles.items()]
    with scratch() as folder:
        os.environ["OFFBEAT_CACHE"] = str(folder / "cache")
        pq.write_table(case.log, folder / LOG)
        started = time.perf_counter()
        policy = trained(
            folder, "--algo", algo, "--seed", seed, "--one-step", *columns, *case.flags
        )
        run = {"seed": seed, "seconds": time.perf_counter() - started}
    return [
        run | {"measure": measure, "score": fresh.score(positions(policy, fresh.rows, case.roles))}
        for measure, fresh in case.fresh.items()
    ]


def positions(policy: Any, rows: pa.Table, roles: Mapping[str, Any]) -> np.ndarray:
    frame = rows.select(roles["obs"]).to_pandas()
    if "candidates" not in roles:
        return np.asarray(policy.act(frame))
    offers = rows[roles["candidates"]].to_pylist()
    ids = [[item[roles["action"]] for item in offer] for offer in offers]
    chosen = policy.act(frame, candidates=offers)
    return np.array([row.index(each) for row, each in zip(ids, chosen, strict=True)])


def contest(
    make: Callable[[int], Case], rivals: Mapping[str, Peer], names: Sequence[str], seeds: range
) -> list[Result]:
    """A name that is no rival's is one of offbeat's algorithms."""
    make, runs = cache(make), []
    for name in names or [*rivals, *ALGOS]:
        click.echo(f"Running {name}", err=True)
        if name in rivals:
            found = peer_runs(rivals[name], make, seeds)
        else:
            found = [run for seed in seeds for run in offbeat_runs(name, make(seed), seed)]
        runs += [run | {"name": name, "is_peer": name in rivals} for run in found]
    return runs


def mean(runs: Sequence[Result], key: str = "score") -> float:
    return float(np.mean([run[key] for run in runs]))


def spread(values: Sequence[float], form: str = ".3f") -> str:
    """The mean and the standard deviation."""
    deviation = f" ± {np.std(values, ddof=1):{form}}" if len(values) > 1 else ""
    return f"{np.mean(values):{form}}{deviation}"


def paired(ours: Sequence[Result], theirs: Sequence[Result]) -> Result:
    """The mean difference seed by seed, with Student's 95% interval."""
    gaps = np.array([a["score"] - b["score"] for a, b in zip(ours, theirs, strict=True)])
    half = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps) if len(gaps) > 1 else np.inf
    lead = float(gaps.mean())
    return {"lead": lead, "interval": f"{lead - half:+.3f} to {lead + half:+.3f}"}


def standings(runs: Sequence[Result]) -> dict[str, dict[str, Result]]:
    """A row for each measure and contestant. Each of offbeat's is set against the best peer."""
    groups: dict[str, dict[str, list[Result]]] = {}
    for run in runs:
        groups.setdefault(run["measure"], {}).setdefault(run["name"], []).append(run)
    table: dict[str, dict[str, Result]] = {measure: {} for measure in groups}
    for measure, named in groups.items():
        best = max((each for each in named.values() if each[0]["is_peer"]), key=mean, default=None)
        for name, each in named.items():
            row = each[0] | {"score": mean(each), "spread": spread([r["score"] for r in each])}
            if not row["is_peer"]:
                row["seconds"] = mean(each, "seconds")
                row |= (paired(each, best) | {"best": best[0]["name"]}) if best else {}
            table[measure][name] = row
    return table


def show_standings(table: Mapping[str, Mapping[str, Result]]) -> None:
    rows = [row for named in table.values() for row in named.values()]
    columns = {
        "measure": ("Measure", ""),
        "name": ("Contestant", ""),
        "spread": ("Mean ± deviation", ""),
        "tuned": ("On the tuning seeds", ".3f"),
        "best": ("Best peer", ""),
        "lead": ("Lead", "+.3f"),
        "interval": ("95%", ""),
        "seconds": ("Seconds", ".1f"),
    }
    show(rows, columns)
    for row in rows:
        if row["is_peer"]:
            click.echo("{measure}, {name} {version}: {setting}".format(**row))
