"""offbeat train and offbeat sweep"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from click import option

from offbeat.cli import options
from offbeat.cli.evaluate import NOT_BETTER, outcome_lines
from offbeat.cli.head_start import head_start
from offbeat.cli.options import COUNT, SEED, show, switch, together
from offbeat.errors import InputError, listing, printable

job_options = together(
    click.argument("data", nargs=-1),
    option(
        "--algo",
        metavar="NAME",
        help="auto, which tries several and chooses; bc, flowbc, dt, marwil, iql, ifql, fql, cql, "
        "bcq, spibb, awac, td3bc, td3awr, rebrac; for one-step logs regression, dr, tree; or your "
        "own as module:Class.  [default: auto]",
    ),
    option(
        "--updates",
        type=COUNT,
        metavar="N",
        help="Gradient updates.  [default: 10000; auto plans its own]",
    ),
    option("--out", metavar="RUN", help="A new folder for the run.  [default: under runs/]"),
    option("--config", type=Path, metavar="FILE", help="A job file. Flags override it."),
    option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any job setting."),
    option("--batch-size", type=COUNT, metavar="B", help="Rows an update.  [default: 256]"),
    option("--seed", type=SEED, metavar="S", help="Seeds the weights, noise and data order."),
    option("--env", metavar="ID", help="A Gymnasium id: adds bounds, a time limit and a score."),
    option(
        "--learners",
        type=int,
        metavar="N",
        help="Ray actors to train in; 0 trains in this process.",
    ),
    option("--gpus-per-learner", type=float, metavar="G", help="0, 1 or a fraction."),
    option(
        "--backend", type=click.Choice(["auto", "eager"]), help="eager turns the fast path off."
    ),
    switch("--resume", "Carry on in RUN, or start it if it is new."),
    option("--init-from", metavar="RUN", help="Start from an earlier run's weights and scalers."),
    option(
        "--mix",
        multiple=True,
        metavar="LOG=WEIGHT",
        help="Train on this log too. DATA has weight 1.",
    ),
    option("--address", metavar="RAY", help="Join this Ray cluster, and start none."),
    option(
        "--updates-per-iteration",
        "dataset_num_iters_per_learner",
        type=COUNT,
        metavar="K",
        help="Updates between reports.  [default: 500]",
    ),
    option(
        "--holdout", type=float, metavar="F", help="The share of episodes or groups to set aside."
    ),
    switch("--tensorboard", "Also write TensorBoard events."),
    option("--ui", type=click.Choice(["mlflow", "tensorboard"]), help="Serve it during the job."),
    options.engine_option,
    options.data_options,
    options.json_option,
)


@click.command()
@job_options
@switch("--profile", "Write a trace, and name the slowest stage.")
@option("--register", metavar="NAME", help="Register the policy as an MLflow model.")
def train(as_json: bool, **flags: Any) -> None:
    """Train a policy on the log DATA: files, folders or globs."""
    settings = job_settings("job.yaml", **flags)
    with head_start(settings):
        from offbeat.training.config.job import Job
        from offbeat.training.hooks.releasing import ReleaseRay
        from offbeat.training.trainer import Trainer

        job = Job(**settings)
        result = Trainer(job, [ReleaseRay()], progress=True).fit()
    show(result, _run_lines(result, job.env, job.evaluation.episodes), as_json)


def _run_lines(result: dict[str, Any], env: str | None, episodes: int) -> Iterator[str]:
    name, updates, seconds = result["algorithm"], result["updates"], result["seconds"]
    if result["stopped_by"] == "fitted":
        yield f"Fitted {name} to {result['metrics']['num_rows_trained']:,} rows in {seconds:.0f} s."
    else:
        yield f"Trained {name} for {updates:,} updates in {seconds:.0f} s."
    if "chosen_because" in result:
        yield result["chosen_because"]
    if "policy_text" in result:
        yield from ("", *result["policy_text"].splitlines(), "")
    if (learned := result["return_mean"]) is not None:
        if result["logged_return_mean"] is not None:
            yield f"Logged return   {result['logged_return_mean']:,.1f}"
        yield f"Learned return  {learned:,.1f}  (mean of {episodes} episodes of {env})"
    yield f"Run folder      {result['out']}"
    yield f"Report          {result['out']}/report.html"
    if result["mlflow_run_id"]:
        yield f"MLflow run      {result['mlflow_run_id']} in {result['mlflow_tracking_uri']}"


def job_settings(
    stored_name: str,
    data: tuple[str, ...],
    config: Path | None,
    assignments: tuple[str, ...],
    mix: tuple[str, ...],
    **flags: Any,
) -> dict[str, Any]:
    """The job file's settings, overridden by the flags, and those by --set."""
    from offbeat.datasets.options import merged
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
    reading = options.take_data_options(flags)
    if "holdout_after" in reading:
        base.pop("holdout_after", None)  # which would outrank data.holdout_after
    _refuse_clash(base.get("algo"), flags["algo"], config or stored)
    settings = with_overrides(
        base, {key: v for key, v in (nested | flags).items() if v is not None}
    )
    stored_data = settings["data"] if isinstance(settings.get("data"), dict) else {}
    both = merged(stored_data, reading)
    return with_overrides(settings, {f"data.{name}": both[name] for name in reading} | assigned)


def _refuse_clash(stored: Any, name: str | None, file: Path) -> None:
    if not (name and isinstance(stored, dict)) or stored.get("name") in (None, name):
        return
    from offbeat.algos.registry import setting_names

    if foreign := sorted(stored.keys() - setting_names(name) - {"name", "preset"}):
        raise InputError(
            f"--algo {printable(name)} clashes with {file}, which is written for {stored['name']} "
            f"and sets {listing(f'algo.{key}' for key in foreign)}. {printable(name)} has no such "
            f"setting. Take that out of the file, or pass --set 'algo={{name: {printable(name)}}}' "
            "in place of --algo."
        )


def _mixed_log(text: str) -> dict[str, Any]:
    source, _, weight = text.rpartition("=")
    try:
        return {"source": source, "weight": float(weight)}
    except ValueError:
        raise InputError(f"--mix takes LOG=WEIGHT, not {printable(text)!r}.") from None


@click.command()
@job_options
@option("--require-better", is_flag=True, help="Select, and exit with 3 unless it is `better`.")
def sweep(as_json: bool, require_better: bool, **flags: Any) -> None:
    """Train many variants of a job on the log DATA, then maybe select and export the best.

    The file given by --config holds a job's settings, and says under `sweep` what to vary.
    """
    if require_better:
        flags["assignments"] += ("select.require_better=true",)
    settings = job_settings("sweep.yaml", **flags)

    from offbeat.workflows.sweep import Sweep

    result = Sweep(**settings).run()
    show(result, _sweep_lines(result), as_json)
    if result.get("refused"):
        sys.exit(NOT_BETTER)


def _sweep_lines(result: dict[str, Any]) -> Iterator[str]:
    for member in result["members"]:
        varied = listing((f"{key}={value}" for key, value in member["settings"].items()), 30)
        score = "" if member["return_mean"] is None else f"  return {member['return_mean']:,.1f}"
        yield f"{member['name']:<11} {member['status']:<10}{varied}{score}"
    if groups := result.get("groups"):
        from offbeat.tracking.summary import Span

        yield f"\nMean {groups[0]['measure']} over the seeds, with its 95% interval:"
        for group in groups:
            varied = listing((f"{key}={value}" for key, value in group["settings"].items()), 30)
            seeds = f"{len(group['scores'])} seed{'s' * (len(group['scores']) != 1)}"
            lost = f" (no score: {listing(group['unscored'])})" * bool(group["unscored"])
            yield f"  {Span.of(group)!s:<28}{seeds:<10}{varied}{lost}".rstrip()
        yield ""
    if "selection" in result:
        yield from outcome_lines(result["selection"])
    if result.get("exported"):
        yield f"Exported to {result['exported']}"
    yield f"Report      {result['out']}/report.html"
