"""A policy behind HTTP: in this process, or as replicas on Ray Serve."""

import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import uvicorn

from offbeat.core.uris import is_registered
from offbeat.deployment.decision_log import check_log
from offbeat.deployment.following import Champion
from offbeat.deployment.requests import Responder
from offbeat.deployment.service import READ_SECONDS, Service
from offbeat.errors import InputError, TrainingError
from offbeat.policy.policy import Policy, load_policy
from offbeat.runtime.engines import EngineName

logger = logging.getLogger(__name__)

MOST_BYTES = 8 << 20


@contextmanager
def serving(
    policy: Policy | str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    sample: bool = False,
    log: Path | None = None,
    most_bytes: int = MOST_BYTES,
    explore: float = 0,
    items: str | None = None,
    token: str | None = None,
    poll: float = 1,
    replicas: int = 1,
    address: str | None = None,
    engine: EngineName = "auto",
) -> Iterator[str]:
    """Answers within the block, and gives its address. Port 0 takes any that is free.

    An alias, models:/NAME@ALIAS, is looked up every `poll` seconds, and a new champion taken.
    Several `replicas`, a cluster's `address` or the `engine` "ray" put the server on Ray Serve.
    """
    log = log.expanduser().absolute() if log else None
    if token is not None and not token.strip():
        raise InputError("The token is empty. Give one, or leave the option out.")
    if engine == "local" and (replicas > 1 or address):
        raise InputError("--replicas and --address need Ray, so --engine cannot be local.")

    def responder_for(loaded: Policy, version: str | None = None) -> Responder:
        if items:
            from offbeat.deployment.tables import with_items

            loaded = with_items(loaded, items)
        return Responder(
            loaded.exploring(explore) if explore else loaded, sample, log, None, version
        )

    champion = None
    if isinstance(policy, Policy) or not is_registered(policy):
        responder = responder_for(policy if isinstance(policy, Policy) else load_policy(policy))
    else:
        responder = (champion := Champion(os.fspath(policy), responder_for)).responder
    with ExitStack() as stack:
        listener = stack.enter_context(_listener(host, port))
        bound, port = listener.getsockname()[:2]
        if not (token or ipaddress.ip_address(bound).is_loopback):
            logger.warning(
                "Anyone who can reach %s can use this server. Set OFFBEAT_TOKEN to guard it.",
                host,
            )
        if log:
            check_log(log)
        server: Any
        settings = responder, most_bytes, token and token.strip()
        if engine == "ray" or replicas > 1 or address:
            from offbeat.deployment.replicas import on_ray_serve

            listener.close()
            server = stack.enter_context(on_ray_serve(settings, host, port, replicas, address))
        else:
            stack.enter_context(embedded(server := Service(*settings), listener))
        if champion:
            stack.enter_context(champion.followed(server, poll))
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def embedded(application: Any, listener: socket.socket) -> Iterator[None]:
    """Uvicorn on a thread. At the end it lets the requests that are under way finish."""
    quiet: dict[str, Any] = {"log_config": None, "log_level": "error", "access_log": False}
    plain: dict[str, Any] = {"lifespan": "off", "ws": "none", "proxy_headers": False}
    # A client's pool keeps a connection for minutes, and would race a server that closed it sooner.
    waits = {"timeout_keep_alive": 620, "timeout_graceful_shutdown": READ_SECONDS + 1}
    server = uvicorn.Server(uvicorn.Config(application, **quiet, **plain, **waits))  # type: ignore[arg-type]

    def run() -> None:
        torch.set_num_threads(1)  # a batch is too small to share out
        server.run([listener])

    threads, thread = torch.get_num_threads(), threading.Thread(target=run, name="offbeat-server")
    thread.start()
    try:
        while not server.started:
            thread.join(0.01)
            if not thread.is_alive():
                raise TrainingError("The server has failed to start.")
        yield
    finally:
        server.should_exit = True
        thread.join()
        torch.set_num_threads(threads)


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which connections inherit
    return listener
