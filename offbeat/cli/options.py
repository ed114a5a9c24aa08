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


def _choice(flag: str, words: str, help: str) -> Decorator:
    return option(flag, type=click.Choice(words.split()), help=help)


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
        "next_mask weight candidates group. a.b is a field of the column a; -a is a with its sign "
        "changed.",
    ),
    "categorical": option(
        "--categorical",
        metavar="NAME[,NAME...]",
        help="Columns whose numbers are labels: of the observation, the action or candidates.",
    ),
    "action_features": option(
        "--action-features",
        metavar="FILE",
        help="A table of the items' features, with their ids in a column named like the action.",
    ),
    "ignore_features": option(
        "--ignore-features",
        multiple=True,
        metavar="NAME[,NAME...]",
        help="Features of candidates to leave out; names may be globs.",
    ),
    "first_position": _choice(
        "--first-position", "0 1", "Where an action is a place in its list: what the first is."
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
    "derive": option(
        "--derive", multiple=True, metavar="NAME=SQL", help="Make a column from a row's own."
    ),
    "where": option("--where", multiple=True, metavar="SQL", help="Keep the rows where it holds."),
    "shift": option(
        "--shift",
        multiple=True,
        metavar="NAME=ROWS",
        help="Take a column from so many rows later in its episode, or earlier if negative.",
    ),
    "on_missing": option(
        "--on-missing",
        multiple=True,
        metavar="error|fill|NAME=RULE",
        help="For missing observations. A rule is median, last or a number.  [default: error]",
    ),
    "max_gap": option("--max-gap", metavar="TIME", help="A longer pause ends an episode: 15min."),
    "episode_per_file": option(
        "--episode-per-file/--no-episode-per-file",
        default=None,
        help="Whether episodes end with their files.",
    ),
    "axes": option(
        "--axes",
        metavar="step|episode,step|step,env",
        help="What the first axes of stored arrays are.",
    ),
    "names": option("--names", metavar="A,B,...", help="The columns of text with no header."),
    "encoding": option("--encoding", metavar="NAME", help="Of text files, such as cp1251."),
    "last_row": _choice(
        "--last-row", "step observation", "Whether a row with an end flag has a real action."
    ),
    "end_flags": _choice(
        "--end-flags", "all last", "Whether all end flags count, or only on an id's last row."
    ),
    "chain": _choice(
        "--chain",
        "keep split rejoin",
        "Where a next observation is not the next row's: go on, end the episode, or reorder.",
    ),
    "reset_rows": _choice(
        "--reset-rows", "keep drop", "For the row after an end, if it only resets the environment."
    ),
    "zero_rows": _choice(
        "--zero-rows", "keep drop", "For rows of zeros that end a file or episode."
    ),
    "spikes": _choice("--spikes", "keep clip", "For values far from all others.  [default: clip]"),
    "raw_actions": switch("--raw-actions", "Actions were logged in the environment's units."),
    "keep": option(
        "--keep",
        multiple=True,
        metavar="NAME[,NAME...]",
        help="Carry side columns into the prepared store, for a verdict. Training ignores them.",
    ),
    "holdout_after": option(
        "--holdout-after",
        metavar="TIME",
        help="Hold out the rows from this date, or this number in the time column, on.",
    ),
}
data_options = together(*_DATA_OPTIONS.values())


def take_data_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the data flags from `flags`, and return those given as `DataOptions` arguments."""
    options = {name: flags.pop(name) for name in _DATA_OPTIONS}
    columns: dict[str, str] = {}
    for role, names in pairs(options["columns"], "--column takes ROLE=NAME"):
        columns[role] = f"{columns[role]},{names}" if role in columns else names
    options["columns"] = columns
    derived = pairs(options["derive"], "--derive takes NAME=SQL")
    options["derive"] = dict(derived)
    if len(options["derive"]) < len(derived):
        raise InputError("--derive is given twice for one name. Give each column its own.")
    options["shift"] = dict(pairs(options["shift"], "--shift takes NAME=ROWS"))
    for name in ("keep", "ignore_features"):
        options[name] = ",".join(options[name]) or None
    words = options["on_missing"]
    rules = [word for word in words if word not in ("error", "fill")]
    rule_of = dict(pairs(rules, "--on-missing takes error, fill or NAME=RULE"))
    options["on_missing"] = rule_of or (words and words[-1])
    return {name: value for name, value in options.items() if value not in (None, (), {})}


def pairs(texts: Iterable[str], usage: str) -> list[tuple[str, str]]:
    found = []
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise InputError(f"{usage}, not {printable(text)!r}.")
        found.append((name, value))
    return found


def print_json(result: Any) -> None:
    click.echo(json.dumps(result, indent=2))


def show(result: Any, lines: Iterable[str], as_json: bool) -> None:
    """A command's result, or the lines that tell people of it."""
    if as_json:
        print_json(result)
    else:
        click.echo("\n".join(lines))
