"""The background queue for MLflow and TensorBoard: the job's end of it, and the helper's.

What is to be sent lies in the run's folder, and a helper process does the sending. So nothing is
lost if that fails, and neither its imports nor its requests hold the learner's interpreter lock.
"""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

logger = logging.getLogger(__name__)

_SINKS = {"mlflow": "mlflow_run", "tensorboard": "tensorboard_events"}
_SHORTEST_PAUSE_SECONDS = 5
_PAUSE_FACTOR = 200  # a running job's sink works for at most this small a part of the time

_importing = threading.Lock()


class Queue:
    def __init__(self, sinks: set[str]) -> None:
        self._helper = subprocess.Popen(
            [sys.executable, "-P", "-m", "offbeat.tracking.helper", *sorted(sinks)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must leave it up for the final status
            text=True,
        )
        self.users = self._tickets = 0
        self._answers: dict[tuple[str, str], dict[str, Any]] = {}
        self._changed = threading.Condition()
        self._is_up, self._stalled = True, set[str]()
        threading.Thread(target=self._listen, name="offbeat-tracking", daemon=True).start()

    def post(self, sink: str, folder: Path, options: dict[str, Any], is_running: bool) -> int:
        """Have `sink` catch up with the folder soon. It never waits."""
        self._tickets += 1
        what = {"sink": sink, "folder": str(folder.absolute()), "options": options}
        message = {**what, "is_running": is_running, "ticket": self._tickets}
        assert self._helper.stdin is not None
        with suppress(OSError):
            print(json.dumps(message), file=self._helper.stdin, flush=True)
        return self._tickets

    def wait(self, sink: str, folder: Path, ticket: int, until: float) -> str | None:
        """Why the sink has not dealt with the ticket by that time, or None if it has."""
        key = sink, str(folder.absolute())

        def is_answered() -> bool:
            return bool(self._answers.get(key, {}).get("ticket", 0) >= ticket)

        with self._changed:
            # The members of a sweep do not each wait out the same silent server.
            seconds = 0 if sink in self._stalled else max(until - time.monotonic(), 0)
            self._changed.wait_for(lambda: is_answered() or not self._is_up, seconds)
            if is_answered():
                error: str | None = self._answers[key]["error"]
                return error
            self._stalled.add(sink)
            return "no answer in time" if self._is_up else "the process that sends it died"

    def close(self) -> None:
        self._helper.kill()
        self._helper.wait()
        with suppress(OSError):
            self._helper.stdin.close()  # type: ignore[union-attr]

    def _listen(self) -> None:
        assert self._helper.stdout is not None
        with self._helper.stdout as answers, suppress(ValueError):
            for answer in map(json.loads, answers):
                with self._changed:
                    self._answers[answer["sink"], answer["folder"]] = answer
                    self._stalled.discard(answer["sink"])
                    self._changed.notify_all()
        with self._changed:
            self._is_up = False
            self._changed.notify_all()


_shared: list[Queue] = []


@contextmanager
def background_queue(sinks: set[str]) -> Iterator[Queue]:
    """Jobs that run in one process at one time share a helper, which imports `sinks` at once."""
    if not _shared:
        _shared.append(Queue(sinks))
    queue = _shared[0]
    queue.users += 1
    try:
        yield queue
    finally:
        queue.users -= 1
        if not queue.users:
            _shared.pop().close()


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
    """The helper process. It reads messages on stdin, and ends when that does."""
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
