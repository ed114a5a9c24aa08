"""offbeat train"""

from pathlib import Path
from typing import Any

import click

from offbeat.cli.options import (
    COUNT,
    SEED,
    Command,
    data_options,
    engine_option,
    json_option,
    print_json,
    take_data_options,
)
from offbeat.errors import InputError, printable

_JOB_OPTIONS = (
    click.argument("data", nargs=-1),
    click.option(
        "--algo",
        metavar="NAME",
        help="bc, marwil, iql, cql, td3bc, awac, rebrac, bcq, or your own as module:Class.",
    ),
    click.option("--updates", type=COUNT, metavar="N", help="Gradient updates.  [default: 10000]"),
    click.option("--out", metavar="RUN", help="A new folder for the run.  [default: under runs/]"),
    click.option("--config", type=Path, metavar="FILE", help="A job file. Flags override it."),
    click.option(
        "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any job setting."
    ),
    click.option("--batch-size", type=COUNT, metavar="B", help="Rows an update.  [default: 256]"),
    click.option("--seed", type=SEED, metavar="S", help="Seeds the weights, noise and data order."),
    click.option(
        "--env", metavar="ID", help="A Gymnasium id: adds bounds, a time limit and a score."
    ),
    click.option(
        "--learners",
        type=int,
        metavar="N",
        help="Ray actors to train in; 0 trains in this process.",
    ),
    click.option("--gpus-per-learner", type=float, metavar="G", help="0, 1 or a fraction."),
    click.option(
        "--backend", type=click.Choice(["auto", "eager"]), help="eager turns the fast path off."
    ),
    click.option(
        "--resume", is_flag=True, default=None, help="Carry on in RUN, or start it if it is new."
    ),
    click.option(
        "--init-from", metavar="RUN", help="Start from an earlier run's weights and scalers."
    ),
    click.option(
        "--mix",
        multiple=True,
        metavar="LOG=WEIGHT",
        help="Train on this log too. DATA has weight 1.",
    ),
    click.option("--address", metavar="RAY", help="Join this Ray cluster, and start none."),
    click.option(
        "--updates-per-iteration",
        "dataset_num_iters_per_learner",
        type=COUNT,
        metavar="K",
        help="Updates between reports.  [default: 500]",
    ),
    click.option("--holdout", type=float, metavar="F", help="The share of episodes to set aside."),
    click.option(
        "--tensorboard", is_flag=True, default=None, help="Also write TensorBoard events."
    ),
    click.option(
        "--ui", type=click.Choice(["mlflow", "tensorboard"]), help="Serve it during the job."
    ),
    engine_option,
    data_options,
    json_option,
)


def job_options(command: Command) -> Command:
    for option in reversed(_JOB_OPTIONS):
        command = option(command)
    return command


@click.command()
@job_options
@click.option(
    "--profile", is_flag=True, default=None, help="Write a trace, and name the slowest stage."
)
@click.option("--register", metavar="NAME", help="Register the policy as an MLflow model.")
def train(as_json: bool, **flags: Any) -> None:
    """Train a policy on the log DATA: files, folders or globs."""
    settings = job_settings("job.yaml", **flags)

    from offbeat.training.config.job import Job
    from offbeat.training.hooks.releasing import ReleaseRay
    from offbeat.training.trainer import Trainer

    job = Job(**settings)
    result = Trainer(job, [ReleaseRay()], progress=True).fit()
    if as_json:
        print_json(result)
        return
    click.echo(
        f"Trained {job.algo.name} for {result['updates']:,} updates in {result['seconds']:.0f} s."
    )
    if result["return_mean"] is not None:
        if result["logged_return_mean"] is not None:
            click.echo(f"Logged return   {result['logged_return_mean']:,.1f}")
        scored = f"mean of {job.evaluation.episodes} episodes of {job.env}"
        click.echo(f"Learned return  {result['return_mean']:,.1f}  ({scored})")
    click.echo(f"Run folder      {result['out']}")
    click.echo(f"Report          {result['out']}/report.html")
    if result["mlflow_run_id"]:
        click.echo(f"MLflow run      {result['mlflow_run_id']} in {result['mlflow_tracking_uri']}")


def job_settings(
    stored_name: str,
    data: tuple[str, ...],
    config: Path | None,
    assignments: tuple[str, ...],
    mix: tuple[str, ...],
    **flags: Any,
) -> dict[str, Any]:
    """The job file's settings, overridden by the flags, and those by --set."""
    from offbeat.core.settings import flattened
    from offbeat.training.config.job_files import parse_assignment, read_yaml, with_overrides

    base, assigned = read_yaml(config) if config else {}, dict(map(parse_assignment, assignments))
    stored = Path(flags["out"] or "", stored_name).expanduser()
    if flags["resume"] and flags["out"] and not (config or data or mix) and stored.is_file():
        base = read_yaml(stored)
        if "memory_budget" in assigned and stored_name == "job.yaml":
            base["window_rows"] = None  # the stored number was settled for the old budget
    nested: dict[str, Any] = {
        "data": list(data) or None,
        "data.mix": list(map(_mixed_log, mix)) or None,
    }
    nested["tensorboard.enabled"] = flags.pop("tensorboard") or flags["ui"] == "tensorboard" or None
    nested["mlflow.register_as"] = flags.pop("register", None)
    given = flattened(take_data_options(flags), "data.") | nested | flags
    settings = with_overrides(base, {key: v for key, v in given.items() if v is not None})
    return with_overrides(settings, assigned)


def _mixed_log(text: str) -> dict[str, Any]:
    source, _, weight = text.rpartition("=")
    try:
        return {"source": source, "weight": float(weight)}
    except ValueError:
        raise InputError(f"--mix takes LOG=WEIGHT, not {printable(text)!r}.") from None
