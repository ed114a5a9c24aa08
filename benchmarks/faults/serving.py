"""Faults in a server that follows an alias and logs its decisions, while clients keep asking.

The clients may fail only while the disk is full or the server is dead. Every answer has to be in
the log, in a whole line, with the version whose action it is.
"""

import json
import os
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.faults.children import in_turn
from benchmarks.learner import random_episodes
from benchmarks.support.registry import registered
from benchmarks.support.reporting import Result
from benchmarks.support.servers import Server, ask, free_port
from offbeat import TorchLearner
from offbeat.algos import BC

FAULTS = ("half_sent_bodies", "garbage", "huge_values", "hang_up", "fill_the_disk", "move_the_log")
FAULTS += ("new_champion", "lose_the_alias", "damaged_champion", "freeze", "kill")
OBS, HEAD = [0.5] * 17, b"POST /act HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n"


class Trial:
    def __init__(self, folder: Path, dice: Random, stack: ExitStack) -> None:
        policies = [TorchLearner(BC(), random_episodes()[0], seed=n).policy() for n in range(3)]
        self._expected = {str(n): each.act(OBS) for n, each in enumerate(policies, 1)}
        self._registry, self._store = registered(folder, "m", policies)
        source = self._registry.get_model_version("m", "3").source.removeprefix("file://")
        next(Path(source).rglob("weights.safetensors")).write_bytes(b"damaged")
        self._dice, self._stack, self._version = dice, stack, "1"
        self._log, self._port = folder / "decisions.jsonl", free_port()
        self._answers: list[dict] = []
        self._failures, self._is_excused, ended = list[object](), False, threading.Event()
        self._start()
        for _ in range(3):
            (client := threading.Thread(target=self._ask_until, args=[ended])).start()
            stack.callback(client.join)
        stack.callback(ended.set)

    def half_sent_bodies(self) -> None:
        with ExitStack() as connections:
            for _ in range(300):
                connections.enter_context(self._connection()).sendall(HEAD + b"{")
            self._check()

    def garbage(self) -> None:
        for start in (b"", HEAD) * 10:
            with self._connection() as connection:
                connection.sendall(start + self._dice.randbytes(99))
        self._check()

    def huge_values(self) -> None:
        for value, status in ((3e38, 422), ("x" * 5_000_000, 400)):
            assert self._server.ask("/act", {"obs": [value, *OBS[1:]]})[0] == status
        self._check()

    def hang_up(self) -> None:
        for _ in range(20):
            with self._connection() as connection:
                connection.sendall(HEAD + json.dumps({"obs": [0] * 17}).encode().ljust(99))
        self._check()

    def fill_the_disk(self) -> None:
        with self._excused():
            most = self._log.stat().st_size + self._dice.randrange(5000)
            self._server.process.rlimit(resource.RLIMIT_FSIZE, (most, -1))
            self._until(lambda: self._server.ask("/health")[0] == 503)
            self._server.process.rlimit(resource.RLIMIT_FSIZE, (-1, -1))
            assert self._server.ask("/health")[0] == 200
        self._check()

    def move_the_log(self) -> None:
        self._log.rename(self._log.with_name(f"{time.monotonic_ns()}.jsonl"))
        self._check()

    def new_champion(self) -> None:
        self._version = "2" if self._version == "1" else "1"
        self._registry.set_registered_model_alias("m", "champion", self._version)
        self._server.wait_for_version(self._version)
        self._check()

    def lose_the_alias(self) -> None:
        self._registry.delete_registered_model_alias("m", "champion")
        self._outlast_staleness()

    def damaged_champion(self) -> None:
        self._registry.set_registered_model_alias("m", "champion", "3")
        self._outlast_staleness()

    def freeze(self) -> None:
        self._server.process.suspend()
        time.sleep(self._dice.uniform(0.2, 1))
        self._server.process.resume()
        self._check()

    def kill(self) -> None:
        with self._excused():
            self._server.process.kill()
            self._server.process.wait()
            self._start()
        self._check()

    def _outlast_staleness(self) -> None:
        self._until(lambda: b"offbeat_model_stale 1" in self._server.ask("/metrics")[1])
        self._check()
        self._registry.set_registered_model_alias("m", "champion", self._version)
        self._until(lambda: b"offbeat_model_stale 0" in self._server.ask("/metrics")[1])

    def _start(self) -> None:
        command = [sys.executable, "-m", "offbeat", "serve", "models:/m@champion", "--poll", 0.05]
        command += ["--port", self._port, "--log", self._log]
        environment = os.environ | {"MLFLOW_TRACKING_URI": self._store}
        self._server = Server(command, self._port, "/health", environment)
        self._stack.callback(lambda server=self._server: server.__exit__())

    def _connection(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self._port), 60)

    def _ask_until(self, ended: threading.Event) -> None:
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=60)) as connection:
            while not ended.wait(0.02):
                is_excused, status = self._is_excused, None
                with suppress(OSError, HTTPException):
                    status, answer = ask(connection, "/act", {"obs": OBS})
                if status == 200:
                    self._answers.append(answer)
                    continue
                connection.close()
                if not (is_excused or self._is_excused) or status not in (None, 503):
                    self._failures.append(status)

    @contextmanager
    def _excused(self) -> Iterator[None]:
        self._is_excused = True
        try:
            yield
        finally:
            self._is_excused = False

    def _until(self, holds: Callable[[], object]) -> None:
        deadline = time.monotonic() + 60
        while not holds():
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.02)

    def _check(self) -> None:
        count = len(self._answers)
        self._until(lambda: len(self._answers) > count + 10)
        answers, failures, self._failures = list(self._answers), self._failures, []
        assert not failures, failures
        texts = (file.read_text() for file in self._log.parent.glob("*.jsonl"))
        lines = [line for text in texts for line in text.split("\n")[:-1]]  # one may be under way
        logged = {row["decision_id"]: row["model_version"] for row in map(json.loads, lines)}
        versions = [logged.get(answer["decision_id"]) for answer in answers]
        assert None not in versions
        expected = [self._expected[version] for version in versions]
        assert np.allclose([answer["action"] for answer in answers], expected, atol=1e-5)


def inject(folder: Path, seed: int, faults: int) -> Iterator[Result]:
    with ExitStack() as stack:
        yield from in_turn(Trial(folder, dice := Random(seed), stack), FAULTS, dice, faults)
