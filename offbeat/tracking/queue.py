"""The background queue for MLflow and TensorBoard, as a job sees it.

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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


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
        message: dict[str, Any] = {
            "sink": sink,
            "folder": str(folder.absolute()),
            "options": options,
        }
        message |= {"is_running": is_running, "ticket": self._tickets}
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
