"""offbeat export, predict and serve"""

import time
import warnings
from pathlib import Path
from typing import Any

import click
from click import option

import offbeat
from offbeat.cli.options import (
    COUNT,
    PORT,
    SEED,
    data_options,
    json_option,
    show,
    take_data_options,
)
from offbeat.core.uris import is_registered
from offbeat.errors import InputError

_explore = option(
    "--explore",
    type=click.FloatRange(0, 1),
    default=0.0,
    metavar="SHARE",
    help="Take this share of decisions at random, and give the propensities.",
)
_sample = option("--sample", is_flag=True, help="Sample actions, and give their propensities.")
_items = option("--action-features", "items", metavar="FILE", help="A newer table of the items.")


def _policy(run: str, items: str | None) -> Any:
    policy = offbeat.load_policy(run)
    if not items:
        return policy
    from offbeat.deployment.tables import with_items

    return with_items(policy, items)


def _axes(shape: list[int | None]) -> list[str]:
    return ["batch", *("places" if size is None else str(size) for size in shape[1:])]


def _refuse_both(sample: bool, explore: float) -> None:
    if sample and explore:
        raise InputError("Give --sample or --explore, and not both.")


@click.command()
@click.argument("run")
@option("--format", "kind", type=click.Choice(["onnx", "pt2"]), help="[default: by --out]")
@option("--out", required=True, metavar="FILE", help="A new file.")
@_items
@json_option
def export(run: str, kind: Any, out: str, items: str | None, as_json: bool) -> None:
    """Write the policy of RUN as a file that runs without offbeat."""
    from offbeat.policy.export import expectations

    kind = kind or ("pt2" if out.endswith(".pt2") else "onnx")
    metadata = offbeat.export_policy(_policy(run, items), kind, out)
    inputs = ", ".join(
        f"{name} {each['dtype']}[{', '.join(_axes(each['shape']))}]"
        for name, each in metadata["inputs"].items()
    )
    line = f"Wrote {out}, which acts as the policy does. It takes {inputs}."
    show(metadata | {"out": out}, [line, *expectations(metadata)], as_json)


@click.command()
@click.argument("run")
@click.argument("data", nargs=-1, required=True)
@option("--out", required=True, metavar="OUT", help="A new .parquet file, or a new folder.")
@option("--top", type=COUNT, metavar="K", help="Also list the best K actions, in order.")
@option("--scores", is_flag=True, help="Also give the scores of those, or of all.")
@_sample
@_explore
@option("--seed", type=SEED, metavar="S", help="For --sample and --explore.  [default: a new one]")
@data_options
@json_option
def predict(run: str, data: tuple[str, ...], out: str, as_json: bool, **flags: Any) -> None:
    """Add the action of RUN's policy to every row of the table DATA.

    RUN may also be always:ACTION, rule:SQL or python:MODULE:FUNCTION.
    The table is read with the run's data options, but for --where, and flags override them.
    """
    from offbeat.datasets.options import merged
    from offbeat.deployment import predicting
    from offbeat.policy.storage import folder_of
    from offbeat.policy.written import is_written
    from offbeat.training.config.remembered import data_options_of, stored_job

    if is_registered(run):  # once, so that its options and its weights are of one version
        run = str(folder_of(run))
    job = {} if is_written(run) else stored_job(run)
    remembered = data_options_of(job) if job else {}
    remembered.pop("where", None)  # it chose what to learn from, and may need the outcome
    remembered.pop("action_features", None)  # the policy holds that table
    reading = merged(remembered, take_data_options(flags))
    _refuse_both(flags["sample"], flags["explore"])
    result = predicting.predict(run, data, out, **flags, **reading)
    added = (
        f"columns {', '.join(more)}"
        if (more := result.get("columns"))
        else f"column {result['column']}"
    )
    line = f"Wrote {result['rows']:,} rows with the {added} to {out}."
    line += f" --where left out {result['dropped']:,}." if result["dropped"] else ""
    show(result, [line], as_json)


@click.command()
@click.argument("run")
@option("--host", default="127.0.0.1", show_default=True, help="Beyond loopback, give a --token.")
@option("--port", type=PORT, default=8000, show_default=True, help="0 takes a free one.")
@_sample
@_explore
@_items
@option("--log", type=Path, metavar="FILE", help="Append each decision, as JSON Lines.")
@option("--max-bytes", "most_bytes", type=COUNT, default=8 << 20, metavar="N", help="Of a body.")
@option("--token", envvar="OFFBEAT_TOKEN", show_envvar=True, help="Require this bearer token.")
@option(
    "--poll",
    type=click.FloatRange(0.01),
    default=1.0,
    metavar="SECONDS",
    help="Between looks at an alias.  [default: 1]",
)
@option("--replicas", type=COUNT, default=1, metavar="N", help="More than 1 run on Ray Serve.")
@option("--address", metavar="RAY", help="Run on this Ray cluster.")
@option(
    "--engine",
    type=click.Choice(["auto", "ray", "local"]),
    default="auto",
    help="Ray Serve, or this process alone.  [default: auto, by --replicas and --address]",
)
def serve(run: str, **options: Any) -> None:
    """Answer POST /act with the actions of RUN's policy, until stopped.

    Given models:/NAME@ALIAS, it takes each new champion without dropping a request.
    """
    _refuse_both(options["sample"], options["explore"])

    from offbeat.deployment.serving import serving

    with serving(run, **options) as address:
        _show_few_warnings()
        click.echo(f"Serving at {address}: POST /act, GET /health, GET /metrics")
        while True:
            time.sleep(3600)


def _show_few_warnings(most: int = 20) -> None:
    """Python would remember every unknown word that it has warned of, for as long as it runs."""
    shown = set[str]()

    def show_once(message: Warning | str, *where: Any) -> None:
        if len(shown) < most and str(message) not in shown:
            shown.add(str(message))
            click.echo(f"Warning: {message}", err=True)

    warnings.simplefilter("always", UserWarning)
    warnings.showwarning = show_once  # type: ignore[assignment]
