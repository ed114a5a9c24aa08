"""The entry point: commands, messages and exit statuses."""

import logging
import signal
import sys
from pathlib import Path
from types import FrameType

import click

from offbeat import __version__
from offbeat.cli.cache import cache
from offbeat.cli.evaluate import evaluate, promote, select
from offbeat.cli.explain import explain
from offbeat.cli.logs import convert, inspect, join, record
from offbeat.cli.shipping import export, predict, serve
from offbeat.cli.tracking import sync, tensorboard, ui
from offbeat.cli.train import sweep, train
from offbeat.errors import InputError, OffbeatError


@click.group(
    commands=[
        *(inspect, convert, record, join, cache, train, sweep, evaluate, select, explain),
        *(promote, export, predict, serve, ui, sync, tensorboard),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="offbeat")
def cli() -> None:
    """Offline reinforcement learning: logged decisions in, a policy out."""


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time: a progress bar replaces the stream while it runs.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def main() -> None:
    sys.path.append(str(Path.cwd()))  # for the user's own modules; last, so that it shadows nothing
    logger = logging.getLogger("offbeat")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(logging.INFO)
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt  # a waiting Ray call turns any other into an error of its own

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    try:
        cli(prog_name="offbeat")
    except SystemExit as ending:
        sys.exit(128 + received[0] if received else ending.code)
    except OffbeatError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
