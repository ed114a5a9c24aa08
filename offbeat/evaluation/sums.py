"""Sums over groups of episodes, from which estimates and their jackknife intervals are made.

They take the same memory however many episodes there are.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

LEVEL = 0.95


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    def is_finite(self) -> bool:
        return bool(np.isfinite([self.value, self.low, self.high]).all())


class LogSums:
    """A table of sums of `exp(log_weight) * value`, kept as logarithms so that none overflows."""

    def __init__(self, groups: int, steps: int) -> None:
        self._logs = np.full((2, groups, steps), -np.inf)  # of the positive terms, and the negative

    def add(
        self,
        group: np.ndarray,
        step: np.ndarray,
        log_weight: np.ndarray,
        value: np.ndarray | float = 1,
    ) -> None:
        with np.errstate(divide="ignore"):
            terms = log_weight + np.log(np.abs(value))
        cell = np.ravel_multi_index(
            (np.broadcast_to(value, terms.shape) < 0, group, step), self._logs.shape
        )
        cells, index = np.unique(cell[terms > -np.inf], return_inverse=True)
        terms, flat = terms[terms > -np.inf], self._logs.reshape(-1)
        largest = np.full(len(cells), -np.inf)
        np.maximum.at(largest, index, terms)
        found = largest + np.log(np.bincount(index, np.exp(terms - largest[index])))
        flat[cells] = np.logaddexp(flat[cells], found)

    @property
    def log_positive(self) -> np.ndarray:
        return np.asarray(self._logs[0])

    def over(self, log_unit: np.ndarray | float = 0) -> np.ndarray:
        """The sums, divided by `exp(log_unit)`."""
        with np.errstate(over="ignore", invalid="ignore"):
            positive, negative = np.exp(self._logs - log_unit)
            return np.asarray(positive - negative)


def leaving_out(statistic: Callable[..., np.ndarray], *tables: np.ndarray) -> np.ndarray:
    """The statistic of the tables' totals, and then of the totals without each group in turn."""
    with np.errstate(all="ignore"):
        totals = [np.concatenate([t.sum(0)[None], t.sum(0) - t]) for t in tables]
        return statistic(*totals)


def interval(values: np.ndarray, freedom: float, extra_variance: float = 0) -> Interval:
    """From what `leaving_out` gave."""
    groups = len(values) - 1
    with np.errstate(all="ignore"):
        variance = (groups - 1) * values[1:].var() + extra_variance
        reach = stdtrit(max(min(freedom, groups - 1), 1), (1 + LEVEL) / 2) * np.sqrt(variance)
        return Interval(float(values[0]), float(values[0] - reach), float(values[0] + reach))
