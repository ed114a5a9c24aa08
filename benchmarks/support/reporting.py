"""A benchmark's results: on screen, as JSON, and held against their targets."""

import json
import platform
import re
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import psutil
from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).parents[2]
WORK = ROOT / "benchmarks" / ".work"

Result = dict[str, Any]


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    low: float | None = None
    high: float | None = None

    @property
    def met(self) -> bool:
        above = self.low is None or self.value >= self.low
        return above and (self.high is None or self.value <= self.high)

    def __str__(self) -> str:
        bound = f"at most {self.high:.4g}" if self.low is None else f"at least {self.low:.4g}"
        return f"{'met   ' if self.met else 'MISSED'}  {self.name}: {self.value:.4g} ({bound})"


def benchmark_command(doc: str) -> Any:
    """A command whose help is the module's docstring, with its line breaks kept."""
    return click.command(
        help=doc.replace("\n\n", "\n\n\b\n"), context_settings={"show_default": True}
    )


def median_and_range(values: Iterable[float], form: str = ",.0f") -> str:
    ordered = sorted(values)
    return f"{statistics.median(ordered):{form}} ({ordered[0]:{form}} to {ordered[-1]:{form}})"


def machine() -> str:
    model = platform.processor() or platform.machine()
    with suppress(OSError):
        found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        model = found[1] if found else model
    return f"{psutil.cpu_count()} cores of {model}"


def save(name: str, runs: Sequence[Result], targets: Sequence[Target] = ()) -> None:
    judged = [vars(target) | {"met": target.met} for target in targets]
    WORK.mkdir(exist_ok=True)
    content = {"machine": machine(), "runs": runs, "targets": judged}
    (WORK / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def show(rows: Sequence[Result], columns: Mapping[str, tuple[str, str]]) -> None:
    """`columns` maps a key of the rows to its title and format."""
    table = Table(*(title for title, _ in columns.values()), box=None)
    for row in rows:
        table.add_row(
            *(format(row[key], form) if key in row else "" for key, (_, form) in columns.items())
        )
    Console(width=160, markup=False).print(table)


def conclude(name: str, runs: Sequence[Result], targets: Sequence[Target]) -> None:
    """Exit with status 1 if a target is missed."""
    save(name, runs, targets)
    click.echo("\n".join([f"On {machine()}.", *map(str, targets)]))
    sys.exit(not all(target.met for target in targets))
