"""A policy behind HTTP, on Ray Serve."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from offbeat.core import plugins
from offbeat.errors import InputError, require_extra
from offbeat.policy.policy import Policy
from offbeat.runtime import privacy
from offbeat.runtime.startup import ray_session, start_ray

require_extra("serve", "fastapi", "uvicorn", "watchfiles", "aiohttp", "grpc")

import torch  # noqa: E402
from ray import serve  # noqa: E402
from starlette.requests import ClientDisconnect, Request  # noqa: E402
from starlette.responses import JSONResponse  # noqa: E402

from offbeat.deployment.requests import Query, Responder  # noqa: E402

MOST_BYTES = 8 << 20
_BATCH_REQUESTS, _BATCH_SECONDS = 64, 0.001


class _Server:
    def __init__(self, responder: Responder, most_bytes: int) -> None:
        torch.set_num_threads(1)  # a batch is too small to share out, and the proxy needs a core
        privacy.close_replica_port()
        self._responder, self._most_bytes = responder, most_bytes

    async def __call__(self, request: Request) -> JSONResponse:
        path = request.url.path.rstrip("/")
        if not (method := {"/act": "POST", "/health": "GET"}.get(path)):
            return _refusal(404, "The routes are POST /act and GET /health.")
        if request.method != method:
            return _refusal(405, f"{path} takes {method}.")
        if path == "/health":
            return JSONResponse({"status": "ok"})
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self._most_bytes:
                    return _refusal(413, f"The body is larger than {self._most_bytes:,} bytes.")
            answer = await self._answer(self._responder.parse(bytes(body)))
        except (InputError, ClientDisconnect) as error:
            return _refusal(400, str(error))
        return JSONResponse(answer, 422 if "error" in answer else 200)

    @serve.batch(max_batch_size=_BATCH_REQUESTS, batch_wait_timeout_s=_BATCH_SECONDS)
    async def _answer(self, queries: list[Query]) -> list[dict[str, Any]]:
        return self._responder.answer(queries)


def _refusal(status: int, cause: str) -> JSONResponse:
    return JSONResponse({"error": cause.encode(errors="replace").decode()}, status)


@contextmanager
def serving(
    policy: Policy,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    sample: bool = False,
    log: Path | None = None,
    most_bytes: int = MOST_BYTES,
) -> Iterator[str]:
    """Answers within the block, and gives its address. Port 0 takes any that is free."""
    log = log.expanduser().absolute() if log else None
    responder = Responder(policy, sample, log)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as listener:
            port = listener.getsockname()[1]
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    if log:
        _check_log(log)
    plugins.send_with_tasks(*policy.parts)
    quiet = {"log_level": "ERROR", "enable_access_log": False}
    logging.getLogger("ray.serve").disabled = True
    os.environ.update(privacy.SERVE_BY_ACTOR_CALLS)
    # Always a Ray of its own: Serve's address and routes are one setting for a whole cluster.
    with ray_session("local"):
        is_ours = start_ray("local")
        serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
        options: dict[str, Any] = {"ray_actor_options": {"num_cpus": 0}, "logging_config": quiet}
        server: Any = serve.deployment(max_ongoing_requests=4 * _BATCH_REQUESTS, **options)(_Server)
        try:
            serve.run(server.bind(responder, most_bytes))
            yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
        finally:
            serve.delete("default")  # it lets the requests that are under way finish
            if not is_ours:
                serve.shutdown()


def _check_log(file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a+b") as log:
            log.seek(0)
            first = log.readline(MOST_BYTES)
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}.") from None
    if first and b'"decision_id"' not in first:
        raise InputError(f"{file}: it exists, and is no log of decisions. Choose another --log.")
