"""offbeat convert"""

import logging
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
@click.argument("out")
@engine_option
@data_options
@json_option
def convert(data: tuple[str, ...], out: str, as_json: bool, **flags: Any) -> None:
    """Prepare the log DATA into the new folder OUT, as plain Parquet."""
    from offbeat.datasets.inspection import describe_data, inspection_facts, labelled
    from offbeat.datasets.logs import open_log
    from offbeat.datasets.offline_data import OfflineData
    from offbeat.datasets.options import DataOptions
    from offbeat.datasets.storage.places import Place
    from offbeat.runtime.engines import Placement

    options, placement = (
        DataOptions(**take_data_options(flags)),
        Placement(flags["engine"] or "auto"),
    )
    store = open_log(data, options, out=Place.parse(out), placement=placement)
    log = OfflineData(out)
    if as_json:
        print_json(inspection_facts(log) | {"out": store.place.name})
        return
    click.echo("\n".join([*describe_data(log), labelled("Written to", store.place.name)]))
    for warning in log.warnings:
        logging.getLogger("offbeat").warning(warning)
