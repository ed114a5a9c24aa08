"""offbeat inspect, convert, record and join"""

import logging
from pathlib import Path
from shlex import quote
from typing import Any

import click
from click import option

from offbeat.cli import options
from offbeat.cli.options import COUNT, SEED, print_json, show, take_data_options
from offbeat.errors import InputError, listing

_reading = options.together(options.engine_option, options.data_options, options.json_option)


@click.command()
@click.argument("data", nargs=-1, required=True)
@option("--env", metavar="ID", help="A Gymnasium id: adds action bounds and a time limit.")
@option("--save", type=Path, metavar="FILE", help="Write what was understood as a new job file.")
@option("--against", metavar="RUN", help="Name the columns that have moved since it was trained.")
@_reading
def inspect(data: tuple[str, ...], env: str | None, as_json: bool, **flags: Any) -> None:
    """Check the log DATA, and show what is understood of it."""
    from offbeat.datasets.inspection import inspection_facts, inspection_lines
    from offbeat.datasets.offline_data import OfflineData
    from offbeat.datasets.storage.places import absolute_name

    engine: Any = flags["engine"] or "auto"
    reading = take_data_options(flags)
    if flags["against"]:
        from offbeat.workflows.drifting import drift, drift_lines

        log, moved = drift(list(data), flags["against"], env, reading | {"engine": engine})
    else:
        log = OfflineData(list(data), env=env, engine=engine, **reading)
    facts, lines = inspection_facts(log), list(inspection_lines(log))
    if flags["against"]:
        facts["drift"] = moved
        lines += ["", *drift_lines(moved)]
    if flags["save"]:
        units = {name: True for name in ("normalized_actions", "raw_actions") if name in reading}
        is_store = log.members[0].store.place.name in data
        sources = [absolute_name(data[0])] if is_store else list(facts["sources"])
        job = {"data": {"source": sources, **facts["options"], **units}}
        if "holdout_after" in reading:
            job["data"]["holdout_after"] = reading["holdout_after"]
        _save(job | ({"env": env} if env else {}), flags["save"])
        lines.append(
            f"Saved. To train: offbeat train --config {quote(str(flags['save']))} --algo NAME"
        )
    show(facts, lines, as_json)


def _save(job: dict[str, Any], file: Path) -> None:
    import yaml

    try:
        with file.expanduser().open("x", encoding="utf-8") as text:
            yaml.safe_dump(job, text, sort_keys=False, allow_unicode=True, default_flow_style=None)
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}.") from None


@click.command()
@click.argument("data", nargs=-1, required=True)
@click.argument("out")
@_reading
def convert(data: tuple[str, ...], out: str, as_json: bool, **flags: Any) -> None:
    """Prepare the log DATA into the new folder OUT, as plain Parquet."""
    from offbeat.datasets.inspection import describe_data, inspection_facts, labelled
    from offbeat.datasets.logs import open_log
    from offbeat.datasets.offline_data import OfflineData
    from offbeat.datasets.options import DataOptions
    from offbeat.datasets.storage.places import Place
    from offbeat.runtime.engines import Placement

    reading = DataOptions(**take_data_options(flags))
    if reading.holdout_after is not None:
        raise InputError("A store holds every row. Give --holdout-after to train or evaluate.")
    placement = Placement(flags["engine"] or "auto")
    store = open_log(data, reading, out=Place.parse(out), placement=placement)
    log = OfflineData(out)
    if as_json:
        print_json(inspection_facts(log) | {"out": store.place.name})
        return
    click.echo("\n".join([*describe_data(log), labelled("Written to", store.place.name)]))
    for warning in log.warnings:
        logging.getLogger("offbeat").warning(warning)


@click.command()
@option("--env", required=True, metavar="ID", help="The Gymnasium environment to run in.")
@option("--policy", metavar="POLICY", help="A run, or such as rule:SQL.  [default: uniform]")
@option("--episodes", type=COUNT, metavar="N", required=True)
@option("--out", required=True, metavar="DATA", help="A new .parquet file, or a new folder.")
@option("--seed", type=SEED, metavar="S", default=0, help="Episode i starts from seed S + i.")
@option("--sample", is_flag=True, help="Sample the policy's actions, and log their propensities.")
@options.json_option
def record(
    env: str, policy: str | None, episodes: int, out: str, seed: int, sample: bool, as_json: bool
) -> None:
    """Record a log from an environment."""
    from offbeat.core.environments import EnvFacts
    from offbeat.evaluation import recording
    from offbeat.evaluation.rollouts import controller_for, random_controller
    from offbeat.policy.policy import NO_DENSITY, load_policy
    from offbeat.policy.written import is_written

    facts = EnvFacts.read(env)
    if policy is None:
        controller = random_controller(facts, seed)
    elif is_written(policy):
        controller = controller_for(policy, facts, sample=sample, seed=seed)
    else:
        loaded = load_policy(policy)
        controller = controller_for(loaded, facts, sample=sample, seed=seed)
        if sample and not loaded.has_density:
            click.echo(f"Warning: propensities are left out: {NO_DENSITY}.", err=True)
    result = recording.record(facts, controller, out, episodes=episodes, seed=seed)
    details = f"{result['rows']:,} rows, mean return {result['return_mean']:,.1f}"
    show(result, [f"Recorded {episodes:,} episodes ({details}) to {out}."], as_json)


@click.command()
@click.argument("decisions")
@click.argument("outcomes", nargs=-1, required=True)
@option("--out", required=True, metavar="DATA", help="A new .parquet file, or a new folder.")
@option("--on", default="decision_id", metavar="NAME[,NAME...]", show_default=True, help="The key.")
@option(
    "--missing",
    multiple=True,
    metavar="NAME=VALUE|empty",
    help="What a decision with no outcome gets. Repeats.  [default: it is an error]",
)
@option(
    "--sum", "summed", multiple=True, metavar="NAME", help="Add up a decision's outcomes in it."
)
@option("--last", is_flag=True, help="Of a decision's several outcomes, take the last.")
@option("--like", metavar="RUN", help="Name the server's columns as that run's log does.")
@option("--encoding", metavar="NAME", help="Of the outcomes, such as cp1251.")
@options.json_option
def join(decisions: str, outcomes: tuple[str, ...], out: str, as_json: bool, **flags: Any) -> None:
    """Add the columns of OUTCOMES to a server's DECISIONS, which gives a log to train on."""
    from offbeat.deployment import outcomes as joining

    given = flags.pop("missing")
    named = [each for each in given if each != "empty"]
    missing = dict(options.pairs(named, "--missing takes NAME=VALUE or empty")) if given else None
    result = joining.join([decisions], outcomes, out, missing=missing, **flags)
    line = f"Wrote {result['rows']:,} decisions with {listing(result['columns'])} to {out}."
    if result["without_outcome"]:
        line += f" {result['without_outcome']:,} have no outcome."
    show(result, [line], as_json)
