"""The routes, which the embedded server and Ray Serve's replicas share."""

import asyncio
import hmac
import json
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from offbeat.deployment import decision_log, metrics
from offbeat.deployment.decision_log import LogFailure
from offbeat.deployment.requests import Query, Responder
from offbeat.errors import InputError

logger = logging.getLogger(__name__)

READ_SECONDS = 10  # for a whole body
_METHODS = {"/act": "POST", "/health": "GET", "/metrics": "GET"}
_LONGEST_CAUSE = 1000
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
_Waiting = list[tuple[Query, asyncio.Future[Any]]]


class Reply(NamedTuple):
    status: int
    body: bytes
    content_type: bytes = b"application/json"
    headers: tuple[tuple[bytes, bytes], ...] = ()


class Service:
    """An ASGI application. A request is answered by the policy that was served when it was read."""

    def __init__(self, responder: Responder, most_bytes: int, token: str | None) -> None:
        self._most_bytes, self._token = most_bytes, token and token.encode()
        self.metrics = metrics.Metrics()
        self._requests = cache(self.metrics.requests.labels)
        self._waiting: dict[Responder, _Waiting] = {}
        self._failure: LogFailure | None = None
        self._responder = responder
        self.metrics.model.labels(responder.version).set(1)

    def switch(self, responder: Responder) -> None:
        """From any thread."""
        self._responder = responder
        self.metrics.model.clear()
        self.metrics.model.labels(responder.version).set(1)
        self.metrics.changes.inc()

    def note_stale(self, is_stale: bool) -> None:
        self.metrics.is_stale.set(is_stale)

    async def __call__(self, scope: Any, receive: Receive, send: Any) -> None:
        status, body, content_type, more = await self.reply(scope, receive)
        headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *more]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def reply(self, scope: Mapping[str, Any], receive: Receive) -> Reply:
        path = scope["path"].rstrip("/")
        if not (method := _METHODS.get(path)):
            return _refusal(404, "The routes are POST /act, GET /health and GET /metrics.")
        if scope["method"] != method:
            return _refusal(405, f"{path} takes {method}.")
        if path == "/health":
            return self._health()
        started = time.perf_counter()
        if self._token and not _has_token(scope, self._token):
            reply = _refusal(401, "This needs the header Authorization: Bearer TOKEN.")
            reply = reply._replace(headers=((b"www-authenticate", b"Bearer"),))
        elif path == "/metrics":
            return Reply(200, metrics.exposition(await self.figures()), metrics.CONTENT_TYPE)
        else:
            reply = await self._act(receive)
        self._requests(reply.status).inc()
        self.metrics.seconds.observe(time.perf_counter() - started)
        return reply

    async def figures(self) -> Mapping[str, Any]:
        return {"": self.metrics.collect()}

    def _health(self) -> Reply:
        # A load balancer sends no decisions while this fails, so only this can see it recover.
        if failure := self._failure:
            with suppress(LogFailure):
                decision_log.append(failure.file, b" " * failure.size, only_trying=True)
                self._note(None)
        if self._failure:
            return Reply(503, _encoded({"status": "unhealthy", "error": str(self._failure)}))
        return Reply(200, b'{"status":"ok"}', headers=_version(self._responder))

    async def _act(self, receive: Receive) -> Reply:
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(READ_SECONDS):
                while more:
                    message = await receive()
                    body += message.get("body", b"")
                    if len(body) > self._most_bytes:
                        return _refusal(413, f"The body is larger than {self._most_bytes:,} bytes.")
                    more = message.get("more_body", False)
        except TimeoutError:
            reply = _refusal(408, f"The body did not arrive within {READ_SECONDS} seconds.")
            return reply._replace(headers=((b"connection", b"close"),))
        if message["type"] != "http.request":
            return _refusal(400, "The client has left.")
        responder = self._responder
        try:
            query = responder.parse(bytes(body))
        except InputError as error:
            return _refusal(400, str(error))
        if responder.gains_by_batching(query):
            answer = await self._in_a_batch(responder, query)
        else:
            [answer] = self._answers(responder, [query])
        if isinstance(answer, LogFailure):
            return _refusal(503, str(answer))
        if "error" in answer:
            return _refusal(422, answer["error"])
        self.metrics.decisions.inc(len(query.numbers))
        if query.unknown:
            self.metrics.unknown.inc(sum(map(len, query.unknown.values())))
        return Reply(200, _encoded(answer), headers=_version(responder))

    def _in_a_batch(self, responder: Responder, query: Query) -> asyncio.Future[Any]:
        """With the requests that arrived in the same turn of the loop. None waits for a clock."""
        loop = asyncio.get_running_loop()
        if responder not in self._waiting:
            self._waiting[responder] = []
            loop.call_soon(self._answer_batch, responder)
        self._waiting[responder].append((query, answer := loop.create_future()))
        return answer

    def _answer_batch(self, responder: Responder) -> None:
        waiting = [pair for pair in self._waiting.pop(responder) if not pair[1].cancelled()]
        try:
            answers = self._answers(responder, [query for query, _ in waiting]) if waiting else []
        except Exception as error:  # or they would wait for ever
            for _, future in waiting:
                future.set_exception(error)
            return
        for (_, future), answer in zip(waiting, answers, strict=True):
            future.set_result(answer)

    def _answers(self, responder: Responder, queries: list[Query]) -> list[Any]:
        try:
            answers = responder.answer(queries)
        except LogFailure as failure:
            self._note(failure)
            return [failure] * len(queries)
        if self._failure and any("error" not in each for each in answers):
            self._note(None)
        return answers

    def _note(self, failure: LogFailure | None) -> None:
        if failure and not self._failure:
            logger.warning("%s: %s Requests get 503 until it can.", failure.file, failure)
        self._failure = failure
        self.metrics.is_logging.set(not failure)


def _has_token(scope: Mapping[str, Any], token: bytes) -> bool:
    given = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
    scheme, _, secret = given.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(secret.strip(), token)


def _version(responder: Responder) -> tuple[tuple[bytes, bytes], ...]:
    return ((b"model-version", responder.version.encode()),)


_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _encoded(answer: Any) -> bytes:
    return _encoder.encode(answer).encode(errors="replace")


def _refusal(status: int, cause: str) -> Reply:
    short = cause if len(cause) <= _LONGEST_CAUSE else cause[: _LONGEST_CAUSE - 3] + "..."
    return Reply(status, _encoded({"error": short}))
