"""Importance sampling and doubly robust estimators (Precup et al. 2000, Thomas and Brunskill 2016).

An episode that has terminated keeps its last weight, and earns nothing more.
"""

import numpy as np

from offbeat.evaluation.evidence import ReturnDefinition
from offbeat.evaluation.sums import LogSums, leaving_out

ESTIMATORS = ("is", "wis", "pdis", "wpdis", "dr", "wdr")


class ImportanceSums:
    def __init__(self, groups: int, yardstick: ReturnDefinition) -> None:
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
    ) -> None:
        """Rows of whole episodes. `log_ratio` is of the target's propensity to the logged one."""
        first = np.flatnonzero(step == 0)
        last = np.append(first[1:], len(step)) - 1
        log_weight = _running_sums(log_ratio, step)
        before = np.where(step == 0, 0, np.roll(log_weight, 1))
        self._weights.add(group, step, log_weight)
        self._rewards.add(group, step, log_weight, reward)
        self._q.add(group, step, log_weight, q)
        self._v.add(group, step, before, v)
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


def _running_sums(log_ratio: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Within each episode. Once a ratio is 0, the weight stays 0."""
    first, is_zero = np.arange(len(step)) - step, log_ratio == -np.inf
    finite = np.where(is_zero, 0, log_ratio)
    sums, zeros = np.cumsum(finite), np.cumsum(is_zero)
    within = sums - (sums - finite)[first]
    return np.where(zeros > (zeros - is_zero)[first], -np.inf, within)
