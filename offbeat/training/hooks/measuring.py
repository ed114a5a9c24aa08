"""The callbacks that add metrics to every iteration, or watch them."""

import logging
import time
from contextlib import suppress

import numpy as np
import psutil
import torch

from offbeat.errors import InputError
from offbeat.training.callbacks import Callback, TrainerView

logger = logging.getLogger(__name__)

_HELD_OUT_ROWS = 2048
_MIB = 1 << 20


class AssessHeldOut(Callback):
    """The losses, and the agreement with the logged actions, on one sample of the held-out rows."""

    def __init__(self) -> None:
        self._sample: dict[str, np.ndarray] = {}

    def after_setup(self, trainer: TrainerView) -> None:
        data, prelearner = trainer.data, trainer.engine.prelearner
        if data.held_out_transitions:
            with suppress(InputError):  # a transform may leave none of them
                [stream] = data.sample(1, prelearner=prelearner, held_out=True)
                self._sample = stream.peek(_HELD_OUT_ROWS)

    def after_updates(self, trainer: TrainerView, result: dict[str, float]) -> None:
        if self._sample:
            result |= {f"held_out/{k}": v for k, v in trainer.group.assess(self._sample).items()}


class MeasureSystem(Callback):
    """The driver's machine."""

    def __init__(self) -> None:
        self._busy, self._at = _busy_seconds(), time.monotonic()

    def after_updates(self, trainer: TrainerView, result: dict[str, float]) -> None:
        busy, now = _busy_seconds(), time.monotonic()
        capacity = max(now - self._at, 1e-9) * (psutil.cpu_count() or 1)
        percentage = 100 * (busy - self._busy) / capacity
        result["system/cpu_utilization_percentage"] = min(percentage, 100.0)
        result["system/system_memory_usage_percentage"] = float(psutil.virtual_memory().percent)
        result["system/driver_memory_megabytes"] = psutil.Process().memory_info().rss / _MIB
        if torch.cuda.is_initialized():
            result["system/gpu_memory_megabytes"] = torch.cuda.memory_reserved() / _MIB
        self._busy, self._at = busy, now


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.system + times.nice)


_SLACK = 0.1  # of the range
_UNTRAINED_OUTPUT = 0.5


class WatchValueRange(Callback):
    """Warns once if the mean Q or V is a return that no sequence of the logged rewards gives."""

    def __init__(self) -> None:
        self._has_warned = False

    def after_result(self, trainer: TrainerView, result: dict[str, float]) -> None:
        settings = trainer.job.prelearner
        if settings.transforms or settings.subclass or settings.module_use == "reward":
            return  # the rewards may no longer be the logged ones
        rewards, gamma = trainer.data.spec.statistics.reward, trainer.job.algo.gamma
        extremes = np.array([rewards.low, rewards.high])
        if scaler := trainer.engine.prelearner.scalers.reward:
            extremes = scaler.apply(extremes)
        counts = trainer.data.accounting
        if counts.terminated_episodes == counts.transitions:
            gamma = 0.0  # nothing is ever bootstrapped
        if self._has_warned or gamma == 1:
            return
        low, high = min(extremes.min(), 0) / (1 - gamma), max(extremes.max(), 0) / (1 - gamma)
        slack = _SLACK * (high - low) + _UNTRAINED_OUTPUT
        for name, noun in (("q_mean", "Q"), ("value_mean", "V")):
            if name in result and not low - slack <= result[name] <= high + slack:
                self._has_warned = True
                logger.warning(
                    "At update %s the mean %s is %.4g, outside the range that the rewards allow "
                    "(%.4g to %.4g, as scaled for training). The critic is probably diverging.",
                    *(f"{trainer.updates:,}", noun, result[name], low, high),
                )
                return
