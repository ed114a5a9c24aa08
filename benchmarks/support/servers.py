"""A server on loopback as a real process, for benchmarks and tests."""

import json
import os
import re
import socket
import subprocess
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from tempfile import TemporaryFile
from typing import Any, Self

import psutil

from offbeat.runtime.processes import end_processes, is_alive


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def ask(connection: HTTPConnection, path: str, body: Any = None) -> tuple[int, Any]:
    content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    method = "GET" if body is None else "POST"
    connection.request(method, path, content, {"Content-Type": "application/json"})
    response = connection.getresponse()
    is_json = "json" in response.headers.get("Content-Type", "")
    return response.status, (json.loads if is_json else bytes)(response.read().strip() or b"null")


class Server:
    """Creating one waits until the route `health` answers."""

    def __init__(
        self, command: list[Any], port: int, health: str, env: Any = None, cwd: Any = None
    ) -> None:
        self.port, self._log = port, TemporaryFile("w+")  # noqa: SIM115
        self.process = psutil.Popen(
            list(map(str, command)),
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        deadline = time.monotonic() + 180
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if self.ask(health)[0] == 200:
                    return
            time.sleep(0.2)
        self.__exit__()
        raise ChildProcessError(f"The server did not start:\n{self.output}")

    @property
    def output(self) -> str:
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def ask(self, path: str, body: Any = None) -> tuple[int, Any]:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            return ask(connection, path, body)

    def wait_for_version(self, version: str) -> None:
        deadline = time.monotonic() + 60
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            while time.monotonic() < deadline:
                connection.request("GET", "/health")
                with connection.getresponse() as response:
                    response.read()
                    # A replica may still have this version from the change before last.
                    taken = re.findall(r"Now serving \S+/(\d+)", self.output)[-1:] or [version]
                    if response.getheader("Model-Version") == version == taken[0]:
                        return
                time.sleep(0.02)
        raise TimeoutError(f"The server has not taken version {version}:\n{self.output}")

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def stop(self) -> tuple[int, list[psutil.Process]]:
        """By SIGTERM. Returns its exit status, and the processes that it left."""
        family = self.family()
        self.process.terminate()
        status = self.process.wait(30)
        left = list(filter(is_alive, family))
        end_processes(left)
        return status, left

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        end_processes(self.family())
        self.process.wait()
