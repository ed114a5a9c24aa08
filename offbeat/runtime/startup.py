"""The one place that starts or joins Ray.

Stock `ray.init` listens on every interface, and its dashboard process asks the cloud metadata
addresses where it runs even with usage statistics off. A private start does neither.
"""

import atexit
import logging
import os
import secrets
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from offbeat.errors import InputError

_EXIT_WAIT_SECONDS = 5

_lock = threading.RLock()
_started: list[psutil.Process] | None = None  # None unless the connection is ours to close
_sessions: list[dict[str, Any]] = []
_stop_with_sessions = False


def start_ray(address: str | None = None, **options: Any) -> bool:
    """Connect this process to Ray, unless it already is. True if this call connected it.

    With an `address`, or `RAY_ADDRESS`, it joins that cluster. Otherwise it starts a private one,
    which lasts until `stop_ray` or exit. `options` go to `ray.init`.
    """
    global _started
    import ray

    with _lock:
        if ray.is_initialized():
            return False
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        quiet = {"address": None, "logging_level": logging.ERROR, "log_to_driver": False}
        options = quiet | (_sessions[-1] if _sessions else {}) | options
        of_session = options.pop("address")
        address = address or of_session or os.environ.get("RAY_ADDRESS") or "local"
        with _signal_handlers_kept(), warnings.catch_warnings(action="ignore"):
            _started = _start_private(options) if address == "local" else _join(address, options)
        atexit.unregister(stop_ray)
        atexit.register(stop_ray)
        return True


def stop_ray() -> None:
    """Undo `start_ray`: end a private Ray and all its processes, or leave a joined one running."""
    global _started
    with _lock:
        if _started is None:
            return
        import ray

        processes, _started = list(_started), None
        for process in processes[:]:
            with suppress(psutil.Error):
                processes += process.children(recursive=True)
        ray.shutdown()
        # Workers and agents notice by themselves that their node has gone, but only after a while.
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        _wait_until_ended(processes)
        _forget_token()


@contextmanager
def ray_session(address: str | None = None, **options: Any) -> Iterator[None]:
    """Within the block, whatever first needs Ray starts it with these arguments.

    Ray stops when the last open block ends, unless it was running before the first began.
    """
    global _stop_with_sessions
    arguments = {"address": address, **options}
    with _lock:
        if not _sessions:
            _stop_with_sessions = _started is None
        _sessions.append(arguments)
    try:
        yield
    finally:
        with _lock:
            _sessions.remove(arguments)
            if not _sessions and _stop_with_sessions:
                stop_ray()


def _start_private(options: dict[str, Any]) -> list[psutil.Process]:
    import ray
    from ray._private import node, ray_constants

    environment = {
        # Despite the name, this keeps every listener on loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Keeps the machine's other users out, without Ray writing a token to the home folder.
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        # Workers then find the user's own modules as this process does.
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
    }
    _forget_token()
    with (
        _environment(environment),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # Ray read it on import
        patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None),
    ):
        # Ray asks Google's metadata server about any device that might be a TPU.
        resources = {"TPU": 0, **options.pop("resources", {})}
        ray.init("local", include_dashboard=False, resources=resources, **options)
    groups = ray._private.worker.global_worker.node.all_processes.values()
    return [psutil.Process(member.process.pid) for group in groups for member in group]


def _join(address: str, options: dict[str, Any]) -> list[psutil.Process]:
    import ray

    try:
        ray.init(address, **options)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from error
    return []


def _forget_token() -> None:
    """Ray keeps the first token it finds, which the next cluster would refuse."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


def _wait_until_ended(processes: list[psutil.Process]) -> None:
    def running(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            # An orphan stays a zombie until init collects it, which in a container may be never.
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    for _ in range(_EXIT_WAIT_SECONDS * 20):
        if not any(map(running, processes)):
            return
        psutil.wait_procs(processes, timeout=0.05)


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    """Set variables for the processes started inside the block; Ray's own changes stay."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def _signal_handlers_kept() -> Iterator[None]:
    """`ray.init` replaces the SIGTERM handler with one that exits with the wrong status."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
