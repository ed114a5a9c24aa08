"""A shop's 10,000 recommendations with item features, whose 40 or so clicks can settle nothing.

    python -m benchmarks.decisions.open_bandit [--algo NAME]

Each of the Open Bandit Dataset's two logs of the campaign "all" is trained on, with the same table
of items, and judged on the 30% of its rows that are held out.
"""

import json
from pathlib import Path

import click

from benchmarks.decisions.arguments import seed_options
from benchmarks.support.jobs import offbeat, public_data, scratch
from benchmarks.support.reporting import Result, Target, benchmark_command, conclude, show

ROLES = ("obs=position,user_feature_*", "action=item_id", "reward=click")
COLUMNS = {
    "log": ("Log", ""),
    "seed": ("Seed", ""),
    "verdict": ("Verdict", ""),
    "interval": ("Gain (95%)", ""),
    "advice": ("What would settle it", ""),
    "seconds": ("Training, s", ".0f"),
}


def trial(log: Path, algo: str, seed: int) -> Result:
    with scratch() as folder:
        run = folder / "run"
        trained = offbeat(
            folder,
            *("train", log, "--one-step", *(f"--column={role}" for role in ROLES)),
            *("--column", "propensity=propensity_score", "--categorical", "position"),
            *("--action-features", log.with_name("random_item_context.csv")),
            *("--algo", algo, "--holdout", 0.3, "--seed", seed, "--out", run),
        )
        outcome = json.loads(offbeat(folder, "evaluate", run, "--data", log).output)
    gain = {k: "none" if v is None else f"{v:+.4f}" for k, v in outcome["gain"].items()}
    return outcome | {
        "log": log.name,
        "seed": seed,
        "seconds": trained.seconds,
        "interval": "{value} ({low} to {high})".format(**gain),
        "advice": " ".join(outcome["would_settle"]),
    }


@benchmark_command(__doc__)
@click.option("--algo", default="regression")
@seed_options
def main(algo: str, seeds: int, first_seed: int) -> None:
    logs = [public_data() / "open-bandit-all" / name for name in ("random.csv", "bts.csv")]
    runs = [trial(log, algo, first_seed + n) for log in logs for n in range(seeds)]
    show(runs, COLUMNS)
    told = sum(run["verdict"] == "cannot_tell" and bool(run["advice"]) for run in runs)
    target = Target("runs with cannot_tell and what would settle it", told, low=len(runs))
    conclude("open_bandit", runs, [target])


if __name__ == "__main__":
    main()
