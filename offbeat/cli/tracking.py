"""offbeat ui, sync and tensorboard"""

import time
from pathlib import Path

import click
from click import option

from offbeat.cli.options import PORT
from offbeat.errors import InputError, TrainingError


@click.command()
@click.argument("run", required=False)
@option("--tensorboard", is_flag=True, help="Open TensorBoard, and not MLflow.")
@option("--port", type=PORT, help="[default: 5000 or 6006, or else a free one]")
def ui(run: str | None, tensorboard: bool, port: int | None) -> None:
    """Serve MLflow's or TensorBoard's pages on loopback, until stopped."""
    from offbeat.tracking.run_files import Link, RunFiles
    from offbeat.tracking.tracker import tracking_uri
    from offbeat.tracking.ui import mlflow_ui, tensorboard_ui

    files = RunFiles.existing(run) if run else None
    link = files.link() if files else Link()
    uri = page = ""
    if tensorboard:
        if files:
            from offbeat.tracking.sinks.tensorboard_events import Sink

            for each in files.members() if files.is_sweep else [files]:
                if not each.tensorboard.exists():
                    Sink(each.path, ["*"], "updates").send(is_running=False)
        pages = tensorboard_ui(files.path if files else Path(), port)
    else:
        uri = tracking_uri(link.tracking_uri)
        if uri.startswith("sqlite:///") and not Path(uri.removeprefix("sqlite:///")).exists():
            raise InputError(f"There is no MLflow store at {uri}. Name a run, or train one here.")
        pages = mlflow_ui(uri, port)
        if link.run_id:
            page = f"/#/experiments/{link.experiment_id}/runs/{link.run_id}"
    with pages as address:
        click.echo(f"Open {address}{page}")
        while not uri.startswith("http"):
            time.sleep(3600)


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@option("--tracking-uri", "uri", metavar="URI", help="[default: the environment's, or the run's]")
@option("--register", metavar="NAME", help="Also register the policy's model under this name.")
def sync(runs: tuple[str, ...], uri: str | None, register: str | None) -> None:
    """Send MLflow whatever it lacks of these runs or sweeps."""
    from offbeat.core.uris import public_uri
    from offbeat.tracking.run_files import RunFiles
    from offbeat.tracking.sinks.mlflow_run import Sink
    from offbeat.tracking.tracker import tracking_uri

    for given in list(map(RunFiles.existing, runs)):
        if register and not given.policy.is_dir():
            raise InputError(f"{given.path}: it holds no policy to register.")
        store = tracking_uri(uri, given)
        for files in [given, *(given.members() if given.is_sweep else ())]:
            try:
                Sink(files.path.absolute(), store, register).send(files.is_running)
            except TrainingError as error:
                raise TrainingError(f"MLflow at {public_uri(store)}: {error}") from error
            link = files.link()
            if files.result_file.exists():
                files.write_json(files.result_file, files.result() | link.entries())
            version = f", {register} version {link.registered[register]}" if register else ""
            click.echo(f"{files.path} is run {link.run_id} in {link.tracking_uri}{version}")


@click.command()
@click.argument("progress", type=Path)
@option("--out", type=Path, metavar="DIR", help="[default: tensorboard/, beside the file]")
@option("--tag", "tags", multiple=True, metavar="GLOB", help="Columns to take.  [default: all]")
@option("--step", metavar="TAG", help="The column of steps.  [default: updates, or the like]")
@option("--follow", is_flag=True, help="Go on as the file grows, until stopped.")
def tensorboard(
    progress: Path, out: Path | None, tags: tuple[str, ...], step: str | None, follow: bool
) -> None:
    """Write TensorBoard events from PROGRESS: a run, or any tab-separated progress.txt."""
    from offbeat.tracking.run_files import RunFiles
    from offbeat.tracking.sinks.tensorboard_events import Sink, import_progress

    file = progress / "progress.txt" if progress.is_dir() else progress
    out = out or file.with_name("tensorboard")
    try:
        added = import_progress(file, out, tags or ("*",), step, follow)
        if out == RunFiles(progress).tensorboard:
            Sink(progress, [], "updates").send(is_running=False)  # the scalars logged by hand
    except OSError as error:
        raise InputError(f"{error.filename or out}: {error.strerror or error}.") from None
    click.echo(f"Wrote {added:,} new points to {out}.")
