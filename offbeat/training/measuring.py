"""The callbacks that add metrics to every iteration."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import psutil
import torch

from offbeat.errors import InputError
from offbeat.training.callbacks import Callback

if TYPE_CHECKING:
    from offbeat.training.trainer import Trainer

_HELD_OUT_ROWS = 2048
_MIB = 1 << 20


class AssessHeldOut(Callback):
    """The losses, and the agreement with the logged actions, on one sample of the held-out rows."""

    def __init__(self) -> None:
        self._sample: dict[str, np.ndarray] = {}

    def after_setup(self, trainer: "Trainer") -> None:
        if trainer.data.held_out_transitions:
            with suppress(InputError):  # a transform may leave none of them
                [stream] = trainer.data.sample(
                    1, prelearner=trainer.engine.prelearner, held_out=True
                )
                self._sample = stream.peek(_HELD_OUT_ROWS)

    def after_updates(self, trainer: "Trainer", result: dict[str, float]) -> None:
        if self._sample:
            result |= {f"held_out/{k}": v for k, v in trainer.group.assess(self._sample).items()}


class MeasureSystem(Callback):
    """The driver's machine."""

    def __init__(self) -> None:
        self._busy, self._at = _busy_seconds(), time.monotonic()

    def after_updates(self, trainer: "Trainer", result: dict[str, float]) -> None:
        busy, now = _busy_seconds(), time.monotonic()
        capacity = max(now - self._at, 1e-9) * (psutil.cpu_count() or 1)
        result["system/cpu_utilization_percentage"] = min(
            100 * (busy - self._busy) / capacity, 100.0
        )
        result["system/system_memory_usage_percentage"] = float(psutil.virtual_memory().percent)
        result["system/driver_memory_megabytes"] = psutil.Process().memory_info().rss / _MIB
        if torch.cuda.is_initialized():
            result["system/gpu_memory_megabytes"] = torch.cuda.memory_reserved() / _MIB
        self._busy, self._at = busy, now


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.system + times.nice)
