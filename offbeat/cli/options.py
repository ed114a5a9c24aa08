"""Flags that several commands share."""

import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click
from click import option

from offbeat.errors import InputError, printable

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]

SEED = click.IntRange(0, 2**62)
COUNT = click.IntRange(min=1)
PORT = click.IntRange(0, 65535)


def together(*options: Decorator) -> Decorator:
    """One decorator for several options, which --help lists in this order."""

    def add_options(command: Command) -> Command:
        for each in reversed(options):
            command = each(command)
        return command

    return add_options


def switch(flag: str, help: str) -> Decorator:
    """Left out, it is None and not False, so that it overrides no setting."""
    return option(flag, is_flag=True, default=None, help=help)


json_option = option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
engine_option = option(
    "--engine",
    type=click.Choice(["auto", "ray", "local"]),
    help="Ray Data, or this process alone.  [default: auto, by the log's size]",
)

_DATA_OPTIONS = {
    "columns": option(
        "--column",
        "columns",
        multiple=True,
        metavar="ROLE=NAME[,NAME...]",
        help="Say which columns play a role; names may be globs. Roles: obs action reward next_obs "
        "terminated truncated done start episode step time propensity log_propensity mask "
        "next_mask weight.",
    ),
    "categorical": option(
        "--categorical",
        metavar="NAME[,NAME...]",
        help="Observation columns whose numbers are labels.",
    ),
    "time_limit": option(
        "--time-limit", type=COUNT, metavar="N", help="The step at which episodes were cut off."
    ),
    "episode_end": option(
        "--episode-end",
        type=click.Choice(["terminated", "truncated"]),
        help="What an end without a flag is, short of the time limit.  [default: truncated]",
    ),
    "one_step": switch("--one-step", "Each row is a whole episode."),
    "action_space": option(
        "--action-space",
        type=click.Choice(["discrete", "continuous"]),
        help="By default integers and text are discrete, and floats continuous.",
    ),
    "normalized_actions": switch("--normalized-actions", "Actions were logged in [-1, 1]."),
    "on_bad_rows": option(
        "--on-bad-rows",
        type=click.Choice(["error", "drop-episode"]),
        help="Stop at a bad row, or leave out its episode.  [default: error]",
    ),
}
data_options = together(*_DATA_OPTIONS.values())


def take_data_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the data flags from `flags`, and return those given as `DataOptions` arguments."""
    options = {name: flags.pop(name) for name in _DATA_OPTIONS}
    columns: dict[str, str] = {}
    for text in options["columns"]:
        role, equals, names = (part.strip() for part in text.partition("="))
        if not equals:
            raise InputError(f"--column takes ROLE=NAME, not {printable(text)!r}.")
        columns[role] = f"{columns[role]},{names}" if role in columns else names
    options["columns"] = columns or None
    return {name: value for name, value in options.items() if value is not None}


def print_json(result: Any) -> None:
    click.echo(json.dumps(result, indent=2))


def show(result: Any, lines: Iterable[str], as_json: bool) -> None:
    """A command's result, or the lines that tell people of it."""
    if as_json:
        print_json(result)
    else:
        click.echo("\n".join(lines))
