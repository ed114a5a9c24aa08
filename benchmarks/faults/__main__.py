"""Seeded faults in real processes: no hang, nothing lost, and no process left.

    python -m benchmarks.faults [training] [preparing] [promoting] [serving] [--faults N] [--seed S]

Each part takes that many faults. Its module says what they are, and what has to hold after them.
"""

from collections import Counter
from importlib import import_module

import click

from benchmarks.support.jobs import scratch
from benchmarks.support.reporting import Result, Target, benchmark_command, conclude, save, show

PARTS = ("training", "preparing", "promoting", "serving")


@benchmark_command(__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--faults", default=50)
@click.option("--seed", default=0)
def main(parts: tuple[str, ...], faults: int, seed: int) -> None:
    runs: list[Result] = []
    for part in (parts := parts or PARTS):
        with scratch() as folder:
            for run in import_module(f"benchmarks.faults.{part}").inject(folder, seed, faults):
                runs.append(run | {"part": part})
                save("faults", runs)
                if run["hung"] or run["lost"]:
                    click.echo(runs[-1], err=True)
    kinds = Counter((run["part"], kind) for run in runs for kind in run["faults"])
    rows = [
        {"part": part, "kind": kind.replace("_", " "), "times": times}
        for (part, kind), times in sorted(kinds.items())
    ]
    show(rows, {"part": ("Part", ""), "kind": ("Fault", ""), "times": ("Times", "")})
    targets = [
        Target("faults injected", kinds.total(), low=faults * len(parts)),
        Target("hangs", sum(run["hung"] for run in runs), high=0),
        Target("losses and wrong results", sum(run["lost"] for run in runs), high=0),
        Target("processes left", sum(run.get("left_behind", 0) for run in runs), high=0),
    ]
    conclude("faults", runs, targets)


if __name__ == "__main__":
    main()
