"""How far a cause that the log does not show could move a policy's value.

The cause may change the odds of each logged action by a factor of at most L (Tan 2006). The lowest
mean outcome is then c E[Y] + (1 - c) times the mean of Y's lowest 1 / (1 + L) share, where
c = b + (1 - b) / L and b is the propensity (Dorn and Guo 2021). Over several steps, Y is each
step's Bellman target, and the cause is taken to be drawn afresh at each.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq

from offbeat.core.spaces import Continuous
from offbeat.evaluation.arms import Arm, Weighing

STRONGEST = 100.0
_STRATA, _STRATUM_ROWS = 10, 200


class HiddenCause:
    """Errors are pooled over rows of similar Q. Pooling can only make the bounds wider."""

    def __init__(self, weighing: Weighing) -> None:
        self._arm, rows = weighing.arm, weighing.arm.rows
        is_continuous = isinstance(self._arm.evidence.data.spec.actions, Continuous)
        untaken = 1 if is_continuous else -np.expm1(rows["log_propensity"].clip(max=0))
        self._exposure = weighing.visits * rows["ratio"] * untaken * ~rows["follows_log"]
        exposed = np.flatnonzero(self._exposure)
        count = int(np.clip(len(exposed) // _STRATUM_ROWS, 1, _STRATA))
        strata = np.array_split(exposed[np.argsort(rows["q"][exposed], kind="stable")], count)
        self._strata = [each[np.argsort(rows["error"][each])] for each in strata if len(each)]

    def margins(self, odds: float, side: int) -> np.ndarray:
        """For each episode, its part of how far the value could lie to that side: -1 or 1."""
        rows, tail = np.zeros(len(self._exposure)), 1 / (1 + odds)
        for stratum in self._strata:
            ordered = stratum[::-side]
            errors, exposure = side * self._arm.rows["error"][ordered], self._exposure[ordered]
            mass = np.cumsum(exposure)
            edge = errors[np.searchsorted(mass, tail * mass[-1])]
            rows[ordered] = exposure * (edge + (errors - edge).clip(0) / tail - errors)
        return self._arm.totals(rows * (1 - 1 / odds))


def tipping_point(room: Callable[[float], float]) -> float | None:
    """The odds at which `room`, which falls as they grow, comes to 0, if any do."""
    return None if room(STRONGEST) > 0 else float(brentq(room, 1, STRONGEST, rtol=1e-3))


def observed_odds(arm: Arm) -> float | None:
    """For comparison: the factor by which the observations change the odds, in 9 rows of 10."""
    if not arm.support.choices or arm.support.propensities.source == "rule":
        return None
    chance = arm.chance.clip(1e-4, 1 - 1e-4)
    usual = np.bincount(arm.rows["action"], minlength=arm.support.choices) / len(chance)
    usual = usual[arm.rows["own_action"]].clip(1e-4, 1 - 1e-4)
    return float(
        np.exp(np.quantile(np.abs(np.log(chance / (1 - chance) * (1 - usual) / usual)), 0.9))
    )
