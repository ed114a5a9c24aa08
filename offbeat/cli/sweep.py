"""offbeat sweep"""

import sys
from typing import Any

import click

from offbeat.cli.evaluate import NOT_BETTER, outcome_lines
from offbeat.cli.options import print_json
from offbeat.cli.train import job_options, job_settings
from offbeat.errors import listing


@click.command()
@job_options
@click.option(
    "--require-better", is_flag=True, help="Select, and exit with 3 unless it is `better`."
)
def sweep(as_json: bool, require_better: bool, **flags: Any) -> None:
    """Train many variants of a job on the log DATA, then maybe select and export the best.

    The file given by --config holds a job's settings, and says under `sweep` what to vary.
    """
    if require_better:
        flags["assignments"] += ("select.require_better=true",)
    settings = job_settings("sweep.yaml", **flags)

    from offbeat.workflows.sweep import Sweep

    result = Sweep(**settings).run()
    if as_json:
        print_json(result)
    else:
        for member in result["members"]:
            varied = listing((f"{key}={value}" for key, value in member["settings"].items()), 30)
            score = (
                "" if member["return_mean"] is None else f"  return {member['return_mean']:,.1f}"
            )
            click.echo(f"{member['name']:<12}{member['status']:<10}{varied}{score}")
        if "selection" in result:
            click.echo("\n".join(outcome_lines(result["selection"])))
        if result.get("exported"):
            click.echo(f"Exported to {result['exported']}")
        click.echo(f"Report      {result['out']}/report.html")
    if result.get("refused"):
        sys.exit(NOT_BETTER)
