"""Worlds that change while they are logged. The truth is that of the log's last moment."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from benchmarks.worlds.one_step import Cases, OneStep, coin, timed
from benchmarks.worlds.parts import Columns, always, only


def dated(cases: Cases, columns: Columns) -> Columns:
    return columns | timed(cases)


def shuffled(cases: Cases, columns: Columns) -> Columns:
    return only(dated(cases, columns), cases.random.permutation(len(cases.x)))


def fading(effect: Callable[[np.ndarray], np.ndarray]) -> OneStep:
    return OneStep(lambda c, action: effect(c.era) * action, policy=always(1), export=dated)


REVERSAL = fading(lambda era: np.where(era < 0.7, 0.6, -0.4))

WORLDS = {
    "drift": replace(REVERSAL, policy=None),
    "drift_unsorted": replace(REVERSAL, export=shuffled),
    "drift_gradual": fading(lambda era: 0.9 - 1.25 * era),
    "drift_late": fading(lambda era: np.where(era < 0.9, 0.4, -0.6)),
    # Action 1 only costs, but was rolled out while business grew.
    "rollout_in_a_boom": OneStep(
        lambda c, action: 2.5 * c.era - 0.2 * action,
        coin(lambda c: 0.1 + 0.8 * c.when),
        always(1),
        has_propensities=False,
        export=dated,
    ),
}
