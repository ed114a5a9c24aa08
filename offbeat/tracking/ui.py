"""MLflow's or TensorBoard's pages, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryFile

from offbeat.core.uris import public_uri
from offbeat.errors import InputError, TrainingError, require_extra
from offbeat.runtime.processes import start_reaper
from offbeat.tracking.tracker import PRIVATE

_HOST = "127.0.0.1"
_START_SECONDS = 120
Pages = AbstractContextManager[str]  # gives their address


def mlflow_ui(tracking_uri: str, port: int | None = None, wait: bool = True) -> Pages:
    """A store that is a server has its own pages."""
    if tracking_uri.startswith(("http://", "https://")):
        return nullcontext(public_uri(tracking_uri))
    command = ["mlflow", "server", "--workers", "1", "--no-serve-artifacts"]
    # In the environment, because other users can read a command line.
    return _serving(command, port, 5000, wait, {"MLFLOW_BACKEND_STORE_URI": tracking_uri})


def tensorboard_ui(folder: Path, port: int | None = None, wait: bool = True) -> Pages:
    require_extra("tensorboard", "tensorboard")
    command = ["tensorboard.main", "--logdir", str(folder.absolute()), "--load_fast", "false"]
    return _serving(command, port, 6006, wait, {})


@contextmanager
def _serving(
    command: list[str], wanted: int | None, usual: int, wait: bool, environment: dict[str, str]
) -> Iterator[str]:
    port = _free_port(wanted, usual)
    with TemporaryFile("w+") as log:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", *command, "--host", _HOST, "--port", str(port)],
            env=os.environ | PRIVATE | environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        reaper = start_reaper([server.pid])
        try:
            deadline = time.monotonic() + _START_SECONDS
            while wait and not _is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise TrainingError(f"The server did not start: {log.read()[-1000:]}")
                time.sleep(0.2)
            yield f"http://{_HOST}:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
            reaper.communicate()


def _free_port(wanted: int | None, usual: int) -> int:
    for port in (usual, 0) if wanted is None else (wanted,):
        with suppress(OSError), socket.create_server((_HOST, port)) as listener:
            return int(listener.getsockname()[1])
    raise InputError(f"--port {wanted}: it is in use, or not allowed.")


def _is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection((_HOST, port), 1):
        return True
    return False
