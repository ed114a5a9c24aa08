"""Keeping a Ray that we start to this machine. Every private name of Ray's that we use is here.

Stock Ray listens on every interface, and its dashboard process asks the cloud metadata addresses
where it runs, even with usage statistics off. Neither has a public switch, so this adjusts Ray's
internals for the length of a start. It fails, and starts nothing, if those have moved. Their
meaning could also change unnoticed, so it starts only releases that have been checked.
"""

import ipaddress
import os
import secrets
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from offbeat.errors import InputError, TrainingError

NEWEST_CHECKED = (2, 61)
# Ray asks Google's metadata server about any device that might be a TPU.
NO_TPU_SEARCH = {"TPU": 0}
SERVE_BY_ACTOR_CALLS = {"RAY_SERVE_USE_GRPC_BY_DEFAULT": "0", "RAY_SERVE_PROXY_USE_GRPC": "0"}


@contextmanager
def loopback_only() -> Iterator[None]:
    """Whatever Ray starts or connects inside the block listens on loopback only."""
    from ray._private import ray_constants

    # gRPC would send Ray's metrics through the user's proxy. It connects late, so this stays set.
    direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy") or "localhost"  # noqa: SIM112
    if "127.0.0.1" not in direct.split(","):
        os.environ["no_grpc_proxy"] = f"{direct},127.0.0.1"  # noqa: SIM112
    # Despite its name, the variable works on Linux too. This process read it on import.
    with (
        _environment({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


@contextmanager
def private_start(token: str, *, dashboard: bool = False) -> Iterator[None]:
    """For starting nodes. `token` keeps the machine's other users out."""
    from ray._private import node, services

    _refuse_unchecked_release()
    environment = {
        "RAY_AUTH_TOKEN": token,
        "RAY_USAGE_STATS_ENABLED": "0",
        # Workers then find the user's own modules as this process does.
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
    }
    if not dashboard:  # nothing would show these reports, which take cores from the learners
        reports = ("RAY_enable_metrics_collection", "RAY_task_events_report_interval_ms")
        environment |= {name: os.environ.get(name, "0") for name in reports}
    start_dashboard = _without_metadata_requests(node.Node.start_api_server) if dashboard else _skip
    forget_token()
    with loopback_only(), _environment(environment), ExitStack() as patches:
        patches.enter_context(patch.object(node.Node, "start_api_server", start_dashboard))
        for unused in () if dashboard else ("start_monitor", "start_log_monitor"):
            patches.enter_context(patch.object(node.Node, unused, _skip))  # a second of start each
        if sys.platform == "linux":
            # A signal to our process group must leave Ray up until the checkpoint is written.
            # The kernel still ends these processes when this one dies.
            detached = partial(services.ConsolePopen, start_new_session=True)
            patches.enter_context(patch.object(services, "ConsolePopen", detached))
        yield


def close_replica_port() -> None:
    """In a Serve replica, which would take pickles from anyone, on every interface.

    That port is for calls by gRPC, and the proxy makes actor calls: see `SERVE_BY_ACTOR_CALLS`.
    """
    patch("ray.serve._private.replica.add_port_to_grpc_server", lambda server, address: 0).start()


def refuse_open_ports(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            for each in process.net_connections():
                if each.status == psutil.CONN_LISTEN and not _is_loopback(each.laddr.ip):
                    raise TrainingError(
                        f"Ray's {process.name()} listened on {each.laddr.ip}, port "
                        f"{each.laddr.port}, which other machines can reach, so Ray was stopped. "
                        "Pass --engine local, or join a cluster of your own with --address."
                    )


def forbid_stock_starts() -> None:
    """Ray Data's threads may outlive their Ray, and their next call would start a stock one."""
    from ray._private import auto_init_hook

    auto_init_hook.enable_auto_connect = False


def own_node() -> Any:
    """The node that this process started or joined."""
    from ray._private import worker

    return worker._global_node


@contextmanager
def signal_handlers_kept() -> Iterator[None]:
    """Ray's SIGTERM handlers would exit with the wrong status, or abort a clean-up after 3 s.

    That of its C++ core would also take ours with it when Ray stops.
    """
    with (
        patch("ray._private.utils.set_sigterm_handler", lambda handler: None),
        patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


def set_backpressure(context: Any, policy: type) -> None:
    """Add to what holds back the tasks of a Ray Data execution."""
    from ray.data._internal.execution import backpressure_policy as usual

    policies = [policy, *usual.ENABLED_BACKPRESSURE_POLICIES]
    context.set_config(usual.ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, policies)


def new_token() -> str:
    """The user's token, or a fresh one: Ray would otherwise write one to the home folder."""
    return os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)


def forget_token() -> None:
    """Ray keeps the first token it finds, which the next cluster would refuse."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


def _refuse_unchecked_release() -> None:
    import ray

    major, minor = NEWEST_CHECKED
    if tuple(map(int, ray.__version__.split(".")[:2])) > NEWEST_CHECKED:
        raise InputError(
            f"offbeat can keep Ray up to {major}.{minor} to this machine, and this is Ray "
            f"{ray.__version__}. Run pip install 'ray<{major}.{minor + 1}', pass --engine local, "
            "or join a cluster of your own with --address."
        )


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def _skip(*arguments: Any, **options: Any) -> None:
    pass


def _without_metadata_requests(start: Any) -> Any:
    """The dashboard makes none if its home holds a cluster file. Only it gets that home."""

    def start_in_own_home(node: Any, **options: Any) -> None:
        home = tempfile.mkdtemp(prefix="home-", dir=node.get_session_dir_path())
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with _environment({"HOME": home}):
            start(node, **options)

    return start_in_own_home


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the processes started inside the block; Ray's own changes stay."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
