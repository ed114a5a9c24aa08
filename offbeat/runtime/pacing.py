"""Keeping a Ray Data execution a fixed number of items ahead of a slow consumer.

Left to itself, Ray fills its object store. Under a memory limit it spins, holding the interpreter
lock, and lets a task through only every few seconds.
"""

import threading
import uuid
from typing import Any
from weakref import WeakValueDictionary

from offbeat.runtime.privacy import set_backpressure

_KEY, _NAP_SECONDS = "offbeat.pace", 0.1
# The context is sent to the workers, and so holds only a name.
_paces: WeakValueDictionary[str, "Pace"] = WeakValueDictionary()


class Pace:
    def __init__(self, context: Any, ahead: int) -> None:
        self._allowed, self._moved = ahead, threading.Condition()
        _paces[name := uuid.uuid4().hex] = self
        context.set_config(_KEY, name)
        set_backpressure(context, _Policy)

    def take(self) -> None:
        with self._moved:
            self._allowed += 1
            self._moved.notify()

    def allows(self, begun: int, seconds: float) -> bool:
        with self._moved:
            return self._moved.wait_for(lambda: begun < self._allowed, seconds)


class _Policy:
    """What Ray's `BackpressurePolicy` has."""

    name = "offbeat"

    def __init__(self, context: Any, *topology_and_resources: Any) -> None:
        self._pace = _paces[context.get_config(_KEY)]

    def can_add_input(self, operator: Any) -> bool:
        if not operator.input_dependencies:
            return True
        nap = 0 if operator.num_active_tasks() else _NAP_SECONDS
        return self._pace.allows(operator.metrics.num_tasks_submitted, nap)

    def max_task_output_bytes_to_read(self, operator: Any) -> None:
        return None
