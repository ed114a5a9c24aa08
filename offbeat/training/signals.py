"""Stopping cleanly on SIGINT and SIGTERM."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

PATIENCE_SECONDS = 7  # for the learners to reach a point where they can be saved
EXIT_SECONDS = 14
_ECHO_SECONDS = 0.2  # a wrapper such as `timeout` passes on a signal that its whole group got


class Stopped(SystemExit):
    """A signal stopped the job. Uncaught, it exits with 128 + the signal's number."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


class SignalGuard:
    """The first signal ends the block with `Stopped`, but never in the middle of `deferred` work.

    A second signal exits at once, as does clean-up that outlasts `EXIT_SECONDS`.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._received_at, self._depth = 0.0, 0
        self._raised = self._overdue = False
        self._timers: list[threading.Timer] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {n: signal.signal(n, self._handle) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        except KeyboardInterrupt as error:
            raise self.explained(error) from None
        finally:
            for timer in self._timers:
                timer.cancel()
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._stop()

    def explained(self, error: BaseException) -> BaseException:
        if isinstance(error, KeyboardInterrupt) and self._received is not None:
            return Stopped(self._received)
        return error

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._overdue:
            self._overdue = False
            self._stop()
            return
        if self._received is not None:
            if time.monotonic() - self._received_at > _ECHO_SECONDS:
                os._exit(128 + number)
            return
        self._received, self._received_at = number, time.monotonic()
        self._timers = [
            threading.Timer(PATIENCE_SECONDS, self._lose_patience, [number]),
            threading.Timer(EXIT_SECONDS, os._exit, [128 + number]),
        ]
        for timer in self._timers:
            timer.daemon = True
            timer.start()
        if not self._depth:
            self._stop()

    def _stop(self) -> None:
        if self._received is not None and not self._raised:
            self._raised = True
            raise KeyboardInterrupt  # a waiting Ray call turns any other into an error of its own

    def _lose_patience(self, number: int) -> None:
        if not self._raised:
            self._overdue = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)
