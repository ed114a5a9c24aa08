"""offbeat export, predict and serve"""

import time
from pathlib import Path
from typing import Any

import click
from click import option

import offbeat
from offbeat.cli.options import COUNT, PORT, data_options, json_option, show, take_data_options


@click.command()
@click.argument("run")
@option("--format", "kind", type=click.Choice(["onnx", "pt2"]), help="[default: by --out]")
@option("--out", required=True, metavar="FILE", help="A new file.")
@json_option
def export(run: str, kind: Any, out: str, as_json: bool) -> None:
    """Write the policy of RUN as a file that runs without offbeat."""
    from offbeat.policy.export import expectations

    kind = kind or ("pt2" if out.endswith(".pt2") else "onnx")
    metadata = offbeat.export_policy(offbeat.load_policy(run), kind, out)
    inputs = ", ".join(
        f"{name} {each['dtype']}[{', '.join(map(str, ['batch', *each['shape'][1:]]))}]"
        for name, each in metadata["inputs"].items()
    )
    line = f"Wrote {out}, which acts as the policy does. It takes {inputs}."
    show(metadata | {"out": out}, [line, *expectations(metadata)], as_json)


@click.command()
@click.argument("run")
@click.argument("data", nargs=-1, required=True)
@option("--out", required=True, metavar="OUT", help="A new .parquet file, or a new folder.")
@data_options
@json_option
def predict(run: str, data: tuple[str, ...], out: str, as_json: bool, **flags: Any) -> None:
    """Add the action of RUN's policy to every row of the table DATA.

    RUN may also be always:ACTION, rule:SQL or python:MODULE:FUNCTION.
    The table is read with the run's data options, but for --where, and flags override them.
    """
    from offbeat.datasets.options import merged
    from offbeat.deployment import predicting
    from offbeat.policy.written import is_written
    from offbeat.training.config.remembered import data_options_of, stored_job

    job = {} if is_written(run) else stored_job(run)
    remembered = data_options_of(job) if job else {}
    remembered.pop("where", None)  # it chose what to learn from, and may need the outcome
    result = predicting.predict(run, data, out, **merged(remembered, take_data_options(flags)))
    line = f"Wrote {result['rows']:,} rows with the column {result['column']} to {out}."
    line += f" --where left out {result['dropped']:,}." if result["dropped"] else ""
    show(result, [line], as_json)


@click.command()
@click.argument("run")
@option("--host", default="127.0.0.1", show_default=True, help="There is no authentication.")
@option("--port", type=PORT, default=8000, show_default=True, help="0 takes a free one.")
@option("--sample", is_flag=True, help="Sample actions, and give their propensities.")
@option("--log", type=Path, metavar="FILE", help="Append each decision, as JSON Lines.")
@option("--max-bytes", "most_bytes", type=COUNT, default=8 << 20, metavar="N", help="Of a body.")
def serve(run: str, **options: Any) -> None:
    """Answer POST /act with the actions of RUN's policy, until stopped."""
    policy = offbeat.load_policy(run)

    from offbeat.deployment.serving import serving

    with serving(policy, **options) as address:
        click.echo(f"Serving at {address}: POST /act, GET /health")
        while True:
            time.sleep(3600)
