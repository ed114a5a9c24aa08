"""Importance sampling and doubly robust estimators (Precup et al. 2000, Thomas and Brunskill 2016).

They and the jackknife intervals are made from sums over groups of episodes, which take the same
memory however many episodes there are.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from offbeat.evaluation.design.returns import ReturnDefinition

LEVEL = 0.95
ESTIMATORS = ("is", "wis", "pdis", "wpdis", "dr", "wdr")


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    def widened(self, below: float, above: float) -> "Interval":
        return Interval(self.value, self.low - below, self.high + above)

    def within(self, low: float, high: float) -> "Interval":
        return Interval(*np.clip([self.value, self.low, self.high], low, high).tolist())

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


def interval(
    values: np.ndarray, freedom: float, extra_variance: float = 0, level: float = LEVEL
) -> Interval:
    """From what `leaving_out` gave."""
    groups = len(values) - 1
    with np.errstate(all="ignore"):
        squares = np.square(values[1:] - values[1:].mean())
        variance = (own := (groups - 1) * squares.mean()) + extra_variance
        # A variance that rests on a few large terms has as few degrees of freedom (Satterthwaite).
        steady = 2 * groups * (variance / own * squares.mean()) ** 2 / squares.var()
        freedom = max(np.nanmin([freedom, groups - 1, steady]), 1)
        reach = stdtrit(freedom, (1 + level) / 2) * np.sqrt(variance)
        return Interval(float(values[0]), float(values[0] - reach), float(values[0] + reach))


def interval_of_mean(
    values: np.ndarray, units: np.ndarray, extra_variance: float = 0, level: float = LEVEL
) -> Interval:
    unit = np.unique(units, return_inverse=True)[1]
    means = leaving_out(np.divide, np.bincount(unit, values), np.bincount(unit))
    return interval(means, np.inf, extra_variance, level)


class ImportanceSums:
    """An episode that has terminated keeps its last weight, and earns nothing more.

    One that is cut off leaves its weight to those that go on, by `log_stand_ins` for each step.
    """

    def __init__(
        self, groups: int, yardstick: ReturnDefinition, log_stand_ins: np.ndarray | None = None
    ) -> None:
        self._stand_ins = np.zeros(yardstick.horizon) if log_stand_ins is None else log_stand_ins
        self._discounts = yardstick.gamma ** np.arange(yardstick.horizon)
        self._weights, self._ended, self._rewards, self._q, self._v = (
            LogSums(groups, yardstick.horizon) for _ in range(5)
        )
        self._final, self._squares, self._returns = (LogSums(groups, 1) for _ in range(3))

    def add(
        self,
        group: np.ndarray,
        step: np.ndarray,
        log_ratio: np.ndarray,
        reward: np.ndarray,
        q: np.ndarray,
        v: np.ndarray,
        is_cut: np.ndarray | None = None,
    ) -> None:
        """Rows of whole episodes. `log_ratio` is of the target's propensity to the logged one."""
        first = np.flatnonzero(step == 0)
        last = np.append(first[1:], len(step)) - 1
        own = running_sums(log_ratio, step)
        log_weight = own + self._stand_ins[step]
        before = np.where(step == 0, 0, np.roll(own, 1)) + self._stand_ins[step]
        self._weights.add(group, step, log_weight)
        self._rewards.add(group, step, log_weight, reward)
        self._q.add(group, step, log_weight, q)
        self._v.add(group, step, before, v)
        if is_cut is not None:
            log_weight = np.where(is_cut, -np.inf, log_weight)
        self._ended.add(group[last], step[last], log_weight[last])
        returns = np.add.reduceat(self._discounts[step] * reward, first)
        of_episode = group[last], np.zeros(len(last), int)
        self._final.add(*of_episode, log_weight[last])
        self._squares.add(*of_episode, 2 * log_weight[last])
        self._returns.add(*of_episode, log_weight[last], returns)

    @property
    def effective_size(self) -> float:
        total, squares = (
            np.logaddexp.reduce(s.log_positive, None) for s in (self._final, self._squares)
        )
        return float(np.exp(2 * total - squares)) if total > -np.inf else 0.0

    def mean_weight(self, counts: np.ndarray) -> np.ndarray:
        return leaving_out(np.divide, self._final.over()[: len(counts), 0], counts)

    def estimates(self, counts: np.ndarray) -> dict[str, np.ndarray]:
        """`counts` has the episodes of each group that has any. See `leaving_out`."""
        used, discounts = slice(len(counts)), self._discounts
        ended = np.logaddexp.accumulate(self._ended.log_positive[used], axis=1)
        log_norms = self._weights.log_positive[used].copy()
        log_norms[:, 1:] = np.logaddexp(log_norms[:, 1:], ended[:, :-1])
        unit = np.nan_to_num(log_norms.max(0), neginf=0)
        norms, unit_before = np.exp(log_norms - unit), np.append(0, unit[:-1])
        norms_before = np.column_stack([counts, norms[:, :-1]])
        rewards, q = (each.over(unit)[used] for each in (self._rewards, self._q))
        v = self._v.over(unit_before)[used]

        def per_episode(table: np.ndarray, log_unit: np.ndarray) -> np.ndarray:
            with np.errstate(over="ignore", invalid="ignore"):
                return leaving_out(np.divide, table @ (discounts * np.exp(log_unit)), counts)

        def weighted(table: np.ndarray, norms: np.ndarray) -> np.ndarray:
            return leaving_out(lambda a, b: (a / b) @ discounts, table, norms)

        returns, final = (each.over(unit[-1])[used, 0] for each in (self._returns, self._final))
        return {
            "is": leaving_out(np.divide, self._returns.over()[used, 0], counts),
            "wis": leaving_out(np.divide, returns, final),
            "pdis": per_episode(rewards, unit),
            "wpdis": weighted(rewards, norms),
            "dr": per_episode(rewards - q, unit) + per_episode(v, unit_before),
            "wdr": weighted(rewards - q, norms) + weighted(v, norms_before),
        }


def running_sums(log_ratio: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Within each episode. Once a ratio is 0, the weight stays 0."""
    first, is_zero = np.arange(len(step)) - step, log_ratio == -np.inf
    finite = np.where(is_zero, 0, log_ratio)
    sums, zeros = np.cumsum(finite), np.cumsum(is_zero)
    within = sums - (sums - finite)[first]
    return np.where(zeros > (zeros - is_zero)[first], -np.inf, within)
