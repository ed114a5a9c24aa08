"""offbeat inspect"""

from typing import Any

import click

from offbeat.cli.options import (
    data_options,
    engine_option,
    json_option,
    print_json,
    take_data_options,
)


@click.command()
@click.argument("data", nargs=-1, required=True)
@click.option("--env", metavar="ID", help="A Gymnasium id: adds action bounds and a time limit.")
@engine_option
@data_options
@json_option
def inspect(data: tuple[str, ...], env: str | None, as_json: bool, **flags: Any) -> None:
    """Check the log DATA, and show what is understood of it."""
    from offbeat.datasets.inspection import inspection_facts, inspection_lines
    from offbeat.datasets.offline_data import OfflineData

    log = OfflineData(
        list(data), env=env, engine=flags["engine"] or "auto", **take_data_options(flags)
    )
    if as_json:
        print_json(inspection_facts(log))
    else:
        click.echo("\n".join(inspection_lines(log)))
