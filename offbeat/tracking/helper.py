"""The process behind the background queue. It reads messages on stdin, and ends when that does."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

_SINKS = {"mlflow": "mlflow_run", "tensorboard": "tensorboard_events"}
_SHORTEST_PAUSE_SECONDS = 5
_PAUSE_FACTOR = 200  # a running job's sink works for at most this small a part of the time

_importing = threading.Lock()


class _Sender(threading.Thread):
    """One a sink, so that a silent server holds up nothing else. Messages are merged."""

    def __init__(self, sink: str, answers: TextIO) -> None:
        super().__init__(daemon=True)
        self._name_of_sink, self._answers = sink, answers
        self._pending: dict[str, dict[str, Any]] = {}
        self._sinks: dict[str, Any] = {}
        self._changed, self._rest_until = threading.Condition(), 0.0
        self.start()

    def put(self, message: dict[str, Any]) -> None:
        with self._changed:
            self._pending[message["folder"]] = message
            self._changed.notify()

    def run(self) -> None:
        self._attempt(self._module)
        while True:
            messages, worked = self._take(), 0.0
            for message in messages:
                is_new, started = message["folder"] not in self._sinks, time.thread_time()
                error = self._attempt(self._send, message)
                worked += 0 if is_new else time.thread_time() - started
                self._answers.write(json.dumps(message | {"options": None, "error": error}) + "\n")
                if error and message["is_running"]:
                    with self._changed:
                        self._pending.setdefault(message["folder"], message)
            pause = max(_SHORTEST_PAUSE_SECONDS, _PAUSE_FACTOR * min(worked, 0.3))
            self._rest_until = time.monotonic() + pause

    def _take(self) -> list[dict[str, Any]]:
        """A job's end, and its beginning, are sent without a pause."""
        with self._changed:
            while True:
                rest = self._rest_until - time.monotonic()
                due = [
                    folder
                    for folder, message in self._pending.items()
                    if rest <= 0 or not message["is_running"] or folder not in self._sinks
                ]
                if due:
                    return [self._pending.pop(folder) for folder in due]
                self._changed.wait(rest if self._pending else None)

    def _module(self) -> Any:
        with _importing:
            return import_module(f"offbeat.tracking.sinks.{_SINKS[self._name_of_sink]}")

    def _send(self, message: dict[str, Any]) -> None:
        folder = message["folder"]
        if not self._sinks.setdefault(folder, None):
            self._sinks[folder] = self._module().Sink(Path(folder), **message["options"])
        self._sinks[folder].send(message["is_running"])

    @staticmethod
    def _attempt(work: Callable[..., object], *arguments: Any) -> str | None:
        try:
            work(*arguments)
        except Exception as error:
            return str(error).strip().partition("\n")[0][:300] or type(error).__name__
        return None


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints must not be taken for an answer
    senders = {sink: _Sender(sink, answers) for sink in sys.argv[1:]}
    for message in map(json.loads, sys.stdin):
        if message["sink"] not in senders:
            senders[message["sink"]] = _Sender(message["sink"], answers)
        senders[message["sink"]].put(message)
    os._exit(0)


if __name__ == "__main__":
    main()
