"""offbeat explain"""

from typing import Any

import click
from click import option

from offbeat.cli import options


@click.command(
    epilog="A POLICY is a run, a checkpoint, always:ACTION, rule:SQL or python:MODULE:FUNCTION."
)
@click.argument("policy")
@option("--data", multiple=True, required=True, metavar="DATA", help="The log to explain it on.")
@option(
    "--depth",
    type=click.IntRange(1, 8),
    default=3,
    show_default=True,
    metavar="N",
    help="The most questions that the tree asks of a row.",
)
@option(
    "--report",
    type=click.Path(dir_okay=False, writable=True),
    metavar="FILE",
    help="Write the explanation to this HTML page.",
)
@option("--seed", type=options.SEED, default=0, metavar="S", help="Of the sample of rows.")
@option("--env", metavar="ID", help="A Gymnasium id: adds action bounds and a time limit.")
@options.engine_option
@options.data_options
@options.json_option
def explain(policy: str, data: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Imitate POLICY with a small tree, and show where it departs from the log and what it heeds.

    The tree is also printed as a rule, which `offbeat evaluate` takes.
    """
    from offbeat.tracking.explained import Explained
    from offbeat.tracking.terminal import explanation_lines
    from offbeat.workflows import explanation

    reading = options.take_data_options(flags)
    given = {name: value for name, value in flags.items() if value is not None}
    outcome = explanation.explain(policy, list(data), **reading, **given)
    options.show(outcome, explanation_lines(Explained(outcome)), as_json)
