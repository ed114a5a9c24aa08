"""Noticing a critic that has left what is possible."""

import logging
from typing import TYPE_CHECKING

import numpy as np

from offbeat.training.callbacks import Callback

if TYPE_CHECKING:
    from offbeat.training.trainer import Trainer

logger = logging.getLogger(__name__)

_SLACK = 0.1  # of the range
_UNTRAINED_OUTPUT = 0.5


class WatchValueRange(Callback):
    """Warns once if the mean Q or V is a return that no sequence of the logged rewards gives."""

    def __init__(self) -> None:
        self._has_warned = False

    def after_result(self, trainer: "Trainer", result: dict[str, float]) -> None:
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
