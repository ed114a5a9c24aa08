"""Calls in processes of their own, forked after the imports so that a kill falls in the work."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any

from benchmarks.support.reporting import Result
from offbeat.errors import OffbeatError

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["benchmarks.faults.preloaded"])
_PATIENCE_SECONDS = 180


class Child:
    """Creating one waits until the call begins."""

    def __init__(
        self, environment: Mapping[str, str], call: Callable[..., Any], *given: Any
    ) -> None:
        self._results, theirs = _context.Pipe(duplex=False)
        self.process = _context.Process(target=_run, args=[environment, call, given, theirs])
        self.process.start()
        theirs.close()
        self._results.recv()

    def killed_after(self, seconds: float) -> bool:
        """False if it had ended by then."""
        is_running = not self._results.poll(seconds)
        self.process.kill()
        self.process.join()
        return is_running

    def result(self) -> Any:
        """An error that offbeat has explained comes back as a value. Any other raises."""
        try:
            if not self._results.poll(_PATIENCE_SECONDS):
                raise TimeoutError
            return self._results.recv()
        finally:
            self.process.kill()
            self.process.join()


def _run(
    environment: Mapping[str, str], call: Callable[..., Any], given: Any, results: Any
) -> None:
    os.environ.update(environment)
    results.send(None)
    try:
        results.send(call(*given))
    except OffbeatError as error:
        results.send(error)
    sys.stderr.flush()


def in_turn(trial: Any, kinds: Sequence[str], dice: Random, faults: int) -> Iterator[Result]:
    """A fault is a method of `trial` that asserts what has to hold. One that missed gives False."""
    while faults:
        record = {"faults": [kind := dice.choice(kinds)], "hung": False, "lost": False}
        try:
            if getattr(trial, kind)() is False:
                continue
        except TimeoutError:
            record["hung"] = True
        except (AssertionError, EOFError) as error:
            record |= {"lost": True, "cause": repr(error)}
        faults -= 1
        yield record
