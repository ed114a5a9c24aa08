"""offbeat cache list and prune"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import click
from click import option

from offbeat.cli.options import json_option, show
from offbeat.errors import InputError, listing, printable


@click.group()
def cache() -> None:
    """List or prune the prepared logs in OFFBEAT_CACHE."""


@cache.command("list")
@json_option
def list_entries(as_json: bool) -> None:
    """Show each prepared log, with the least recently used first."""
    from offbeat.datasets.cache import cache_root
    from offbeat.datasets.pruning import entries, total_size

    found = entries()
    shown = [entry.facts() for entry in found if entry.kind != "split"]
    result = {"cache": cache_root().name, "bytes": total_size(found), "entries": shown}
    show(result, _lines(result), as_json)


def _lines(result: dict[str, Any]) -> Iterator[str]:
    if result["entries"]:
        yield f"{'Entry':<10}{'Size':>10}  {'Last used':<18}{'Files':>6}{'Rows':>14}  Log"
    for entry in result["entries"]:
        used = "in use" if entry["in_use"] else f"{datetime.fromtimestamp(entry['used_at']):%F %R}"
        counts = (
            f"{entry['files'] or '':>6}{format(entry['rows'], ',') if entry['rows'] else '':>14}"
        )
        log = listing(entry["sources"], 2, 200) or f"({entry['kind']})"
        name, size = entry["name"].lstrip(".")[:8], _size(entry["bytes"])
        yield f"{name:<10}{size:>10}  {used:<18}{counts}  {log}"
    is_shared = sum(entry["bytes"] for entry in result["entries"]) > result["bytes"]
    shared = " The entries of a log that has grown share their shards." * is_shared
    yield f"{result['cache']} holds {_size(result['bytes'])}.{shared}"


@cache.command()
@option("--older-than", metavar="TIME", help="Remove what has not been used for so long: 7d.")
@option("--max-size", metavar="SIZE", help="Remove the least recently used, down to this: 20GB.")
@option("--dry-run", is_flag=True, help="Only say what would go.")
@json_option
def prune(older_than: str | None, max_size: str | None, dry_run: bool, as_json: bool) -> None:
    """Remove prepared logs by age and size, and whatever killed jobs have left.

    What a running job uses is never removed.
    """
    from pydantic import ByteSize, TypeAdapter, ValidationError

    from offbeat.datasets import pruning
    from offbeat.datasets.options import seconds_in

    try:
        most = None if max_size is None else TypeAdapter(ByteSize).validate_python(max_size)
        seconds = None if older_than is None else seconds_in(older_than)
    except ValidationError:
        raise InputError(
            f"--max-size {printable(str(max_size))}: write one such as 20GB."
        ) from None
    except ValueError as error:
        raise InputError(f"--older-than: {error}") from None
    removed, left = pruning.prune(seconds, most, dry_run)
    size = pruning.total_size(left)
    names = [entry.place.basename for entry in removed if entry.kind != "split"]
    result = {"removed": names, "freed": pruning.total_size(removed + left) - size, "bytes": size}
    line = (
        f"{'Would remove' if dry_run else 'Removed'} {len(names):,} "
        f"{'entry' if len(names) == 1 else 'entries'}, which frees {_size(result['freed'])} "
        f"and leaves {_size(size)}."
    )
    if most is not None and size > most:
        line += " That is over --max-size, since running jobs use it."
    show(result, [line], as_json)


def _size(count: Any) -> str:
    from pydantic import ByteSize

    return ByteSize(count).human_readable(decimal=True, separator=" ")
