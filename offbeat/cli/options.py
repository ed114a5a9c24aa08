"""Flags that several commands share."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

from offbeat.errors import InputError, printable

Command = TypeVar("Command", bound=Callable[..., Any])

SEED = click.IntRange(0, 2**62)
COUNT = click.IntRange(min=1)
PORT = click.IntRange(0, 65535)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
engine_option = click.option(
    "--engine",
    type=click.Choice(["auto", "ray", "local"]),
    help="Ray Data, or this process alone.  [default: auto, by the log's size]",
)

_DATA_OPTIONS = {
    "columns": click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="ROLE=NAME[,NAME...]",
        help="Say which columns play a role; names may be globs. Roles: obs action reward next_obs "
        "terminated truncated done start episode step time propensity log_propensity mask "
        "next_mask weight.",
    ),
    "categorical": click.option(
        "--categorical",
        metavar="NAME[,NAME...]",
        help="Observation columns whose numbers are labels.",
    ),
    "time_limit": click.option(
        "--time-limit", type=COUNT, metavar="N", help="The step at which episodes were cut off."
    ),
    "episode_end": click.option(
        "--episode-end",
        type=click.Choice(["terminated", "truncated"]),
        help="What an end without a flag is, short of the time limit.  [default: truncated]",
    ),
    "one_step": click.option(
        "--one-step", is_flag=True, default=None, help="Each row is a whole episode."
    ),
    "action_space": click.option(
        "--action-space",
        type=click.Choice(["discrete", "continuous"]),
        help="By default integers and text are discrete, and floats continuous.",
    ),
    "normalized_actions": click.option(
        "--normalized-actions", is_flag=True, default=None, help="Actions were logged in [-1, 1]."
    ),
    "on_bad_rows": click.option(
        "--on-bad-rows",
        type=click.Choice(["error", "drop-episode"]),
        help="Stop at a bad row, or leave out its episode.  [default: error]",
    ),
}


def data_options(command: Command) -> Command:
    for option in reversed(_DATA_OPTIONS.values()):
        command = option(command)
    return command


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
