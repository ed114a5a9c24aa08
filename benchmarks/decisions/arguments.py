"""The options that these benchmarks share."""

import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

import click

jobs_option = click.option(
    "--jobs",
    required=True,
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="The folder of the scripts that make the logs and know the true values.",
)
only_option = click.option(
    "--only", multiple=True, metavar="NAME", help="A peer or an algorithm. It repeats."
)


def seed_options(command: Any) -> Any:
    seeds = click.option("--seeds", type=click.IntRange(1), default=5)
    return seeds(click.option("--first-seed", default=0)(command))


def load(file: Path) -> ModuleType:
    """A new copy of the script at each call."""
    if not file.is_file():
        raise click.UsageError(f"--jobs has no {file.name}.")
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
