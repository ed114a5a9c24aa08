"""The server as replicas on Ray Serve."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from offbeat.core import plugins
from offbeat.deployment.requests import Responder
from offbeat.deployment.service import Service
from offbeat.errors import InputError, require_extra
from offbeat.runtime import privacy
from offbeat.runtime.startup import ray_session, start_ray

require_extra("serve", "fastapi", "watchfiles", "aiohttp", "grpc")

import ray  # noqa: E402
import torch  # noqa: E402
from ray import serve  # noqa: E402
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy  # noqa: E402
from starlette.requests import Request  # noqa: E402
from starlette.responses import Response  # noqa: E402

_REPORT_SECONDS, _LOST_SECONDS = 0.5, 60
_REQUESTS_A_REPLICA = 4096  # at once, of which most may be waiting for their bodies
_Settings = tuple[Responder, int, str | None]  # of a `Service`


class _Board:
    """An actor, where replicas find the champion and leave their metrics."""

    def __init__(self) -> None:
        self._responder: Any = None
        self._number, self._is_stale = 0, False
        self._figures: dict[str, tuple[float, Any]] = {}

    def switch(self, responder: bytes) -> None:
        self._responder, self._number = responder, self._number + 1

    def note_stale(self, is_stale: bool) -> None:
        self._is_stale = is_stale

    def exchange(self, replica: str, figures: Any, number: int) -> tuple[int, bytes | None, bool]:
        self._figures[replica] = time.monotonic(), figures
        return self._number, self._responder if number != self._number else None, self._is_stale

    def figures(self) -> dict[str, Any]:
        since = time.monotonic() - _LOST_SECONDS
        return {name: figures for name, (at, figures) in self._figures.items() if at > since}


class _Switch:
    def __init__(self, board: Any) -> None:
        self._board = board

    def switch(self, responder: Responder) -> None:
        plugins.send_with_tasks(*responder.policy.parts)
        ray.get(self._board.switch.remote(ray.cloudpickle.dumps(responder)))

    def note_stale(self, is_stale: bool) -> None:
        self._board.note_stale.remote(is_stale)


class _SharedService(Service):
    def __init__(self, settings: _Settings, board: Any) -> None:
        super().__init__(*settings)
        self._board, self._number = board, 0
        self._name = serve.get_replica_context().replica_id.unique_id

    async def exchange(self) -> None:
        report = self._name, self.metrics.collect(), self._number
        number, responder, is_stale = await self._board.exchange.remote(*report)
        if number > self._number:
            self._number = number
            self.switch(ray.cloudpickle.loads(responder))
        self.note_stale(is_stale)

    async def figures(self) -> Mapping[str, Any]:
        return await self._board.figures.remote() | {self._name: self.metrics.collect()}


class _Replica:
    async def __init__(self, settings: _Settings, board: Any) -> None:  # type: ignore[misc]
        torch.set_num_threads(1)  # a batch is too small to share out, and the proxy needs a core
        privacy.close_replica_port()
        self._service = _SharedService(settings, board)
        await self._service.exchange()  # one that replaces a lost replica starts on the champion
        self._reporting = asyncio.create_task(self._report())

    async def __call__(self, request: Request) -> Response:
        status, body, kind, more = await self._service.reply(request.scope, request.receive)
        headers = {name.decode(): value.decode() for name, value in more}
        return Response(body, status, headers | {"content-type": kind.decode()})

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            with suppress(ray.exceptions.RayError):
                await self._service.exchange()


@contextmanager
def on_ray_serve(
    settings: _Settings, host: str, port: int, replicas: int, address: str | None
) -> Iterator[_Switch]:
    """Without an `address`, on a Ray of its own: Serve's routes are a whole cluster's."""
    plugins.send_with_tasks(*settings[0].policy.parts)
    quiet = {"log_level": "ERROR", "enable_access_log": False}
    logging.getLogger("ray.serve").disabled = True
    os.environ.update(privacy.SERVE_BY_ACTOR_CALLS)
    joining: dict[str, Any] = {"runtime_env": {"env_vars": privacy.SERVE_BY_ACTOR_CALLS}}
    with ray_session(address or "local", **joining if address else {}):
        is_ours = start_ray(address or "local") and not address
        if address and serve.status().proxies:
            raise InputError(
                f"Ray Serve already runs on the cluster at {address}, and its address and routes "
                "are one setting for the whole of it. Stop it, or leave out --address."
            )
        serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        board = ray.remote(num_cpus=0, scheduling_strategy=here)(_Board).remote()
        deployment: Any = serve.deployment(
            num_replicas=replicas,
            max_ongoing_requests=_REQUESTS_A_REPLICA,
            ray_actor_options={"num_cpus": 0},
            logging_config=quiet,
        )(_Replica)
        try:
            serve.run(deployment.bind(settings, board))
            yield _Switch(board)
        finally:
            serve.delete("default")  # it lets the requests that are under way finish
            if not is_ours:
                serve.shutdown()
