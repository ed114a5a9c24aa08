"""The one place that connects this process to Ray."""

import atexit
import logging
import os
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from offbeat.core import plugins
from offbeat.errors import InputError, SettingError, TrainingError, require_package, suggestion
from offbeat.runtime import privacy
from offbeat.runtime.processes import end_processes, node_pids, node_processes, start_reaper

_CONNECT_SECONDS = 10


@dataclass
class _Connection:
    is_ours: bool = False  # this module made it, and so may close it
    is_private: bool = False
    ends_with_sessions: bool = False
    sessions: list[dict[str, Any]] = field(default_factory=list)
    stall_seconds: float = 1800
    reaper: subprocess.Popen[bytes] | None = None
    executions: WeakSet[Generator[Any, None, None]] = field(default_factory=WeakSet)


_lock, _connection = threading.RLock(), _Connection()


def start_ray(address: str | None = None, **options: Any) -> bool:
    """Connect this process to Ray, unless it already is. True if this call connected it.

    With an `address`, or `RAY_ADDRESS`, it joins that cluster. Otherwise it starts a private one,
    which lasts until `stop_ray`, exit, or the end of the calling thread.
    `options` go to `ray.init`.
    """
    require_package("ray", "To work in this process with one learner, pass --engine local.")
    import ray

    plugins.send_with_tasks()
    with _lock:
        if ray.is_initialized():
            return False
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        quiet = {"address": None, "logging_level": logging.ERROR, "log_to_driver": False}
        options = quiet | (_connection.sessions[-1] if _connection.sessions else {}) | options
        of_session = options.pop("address")
        address = address or of_session or os.environ.get("RAY_ADDRESS") or "local"
        _connection.is_ours, _connection.is_private = True, address == "local"
        _check_runtime_env(options.get("runtime_env"))
        with privacy.signal_handlers_kept(), warnings.catch_warnings(action="ignore"):
            if _connection.is_private:
                resources = privacy.NO_TPU_SEARCH | options.pop("resources", {})
                with privacy.private_start(privacy.new_token()):
                    ray.init("local", include_dashboard=False, resources=resources, **options)
                if sys.platform == "linux":
                    _connection.reaper = start_reaper(node_pids(privacy.own_node()))
                try:
                    privacy.refuse_open_ports(node_processes(privacy.own_node()))
                except TrainingError:
                    stop_ray()
                    raise
            else:
                _join(address, options)
        atexit.unregister(stop_ray)
        atexit.register(stop_ray)
        return True


def stop_ray(only_private: bool = False) -> None:
    """Undo `start_ray`: end a private Ray and all its processes, or leave a joined one running."""
    with _lock:
        if not _connection.is_ours or (only_private and not _connection.is_private):
            return
        import ray

        for execution in list(_connection.executions):
            with suppress(ValueError):  # it is running, on a thread that will see Ray go
                execution.close()
        _connection.is_ours = False
        node = privacy.own_node() if _connection.is_private else None
        processes = node_processes(node) if node is not None else ()
        ray.shutdown()
        end_processes(processes)
        if reaper := _connection.reaper:
            _connection.reaper = None
            reaper.kill()
            reaper.communicate()
        privacy.forget_token()


def close_before_stopping(execution: Generator[Any, None, None]) -> None:
    """For a Ray Data execution, which may be left waiting for its consumer."""
    privacy.forbid_stock_starts()
    _connection.executions.add(execution)


@contextmanager
def ray_session(
    address: str | None = None, *, stall_seconds: float | None = None, **options: Any
) -> Iterator[None]:
    """Within the block, whatever first needs Ray starts it with these arguments.

    Ray stops when the last open block ends, unless it was running before the first began.
    """
    arguments, earlier_limit = {"address": address, **options}, stall_limit()
    with _lock:
        if not _connection.sessions:
            _connection.ends_with_sessions = not _connection.is_ours
        _connection.sessions.append(arguments)
        limit_stalls(stall_seconds or earlier_limit)
    try:
        yield
    finally:
        with _lock:
            limit_stalls(earlier_limit)
            _connection.sessions.remove(arguments)
            if not _connection.sessions and _connection.ends_with_sessions:
                stop_ray()


def live_nodes() -> dict[str, dict[str, float]]:
    """The resources of each node that Ray takes to be alive, by its id."""
    start_ray()
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def limit_stalls(seconds: float) -> None:
    """Set how long this process's data pipelines may go without progress."""
    _connection.stall_seconds = seconds


def stall_limit() -> float:
    return _connection.stall_seconds


def _join(address: str, options: dict[str, Any]) -> None:
    import ray

    if "://" in address:
        raise InputError(
            f"--address {address}: give the head node's HOST:PORT, or auto, and run offbeat on the "
            "cluster. From outside it, use `ray job submit`."
        )
    host, _, port = address.rpartition(":")
    try:
        if port.isdecimal():  # Ray itself would keep trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        is_here = host.startswith("127.") or host in ("localhost", "[::1]")
        with privacy.loopback_only() if is_here else nullcontext():
            ray.init(address, **options)
    except (OSError, OverflowError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from error


def _check_runtime_env(settings: dict[str, Any] | None) -> None:
    from ray.runtime_env import RuntimeEnv

    if unknown := sorted((settings or {}).keys() - RuntimeEnv.known_fields):
        hint = suggestion(unknown[0], sorted(RuntimeEnv.known_fields))
        raise SettingError(("runtime_env", unknown[0]), f"Ray has no such setting. {hint}")
    try:
        RuntimeEnv(**settings or {})
    except (TypeError, ValueError) as error:
        raise SettingError(("runtime_env",), str(error)) from None
