"""One pass over the scored episodes: all that the estimators find, before any is judged."""

from collections.abc import Callable

import numpy as np

from offbeat.algos.estimators.folds import FOLDS
from offbeat.errors import TrainingError, WorkerLost
from offbeat.evaluation.evidence import Columns, Evidence
from offbeat.evaluation.fitting import BehaviourModel, ModelRows
from offbeat.evaluation.importance import ImportanceSums, Interval, interval, leaving_out
from offbeat.evaluation.values import FittedValues, RowValues


class Findings:
    """FQE is fitted unless `values` are given. `weigh` adds importance sampling.

    Its propensities are the rows' own or, unless they are `logged`, those of the `behaviour` model.
    """

    def __init__(
        self,
        evidence: Evidence,
        rows: ModelRows,
        *,
        updates: int | None,
        seed: int,
        behaviour: BehaviourModel | None = None,
        weigh: bool = False,
        logged: bool = True,
        values: Callable[[Columns], RowValues] | None = None,
    ) -> None:
        definition, survey = evidence.yardstick, evidence.survey
        self._definition, self._survey = definition, survey
        self._behaviour, self._logged, groups = behaviour, logged, survey.groups
        self.importance = (
            ImportanceSums(groups, definition, survey.log_stand_ins) if weigh else None
        )
        self._sums = np.zeros((3, groups))  # episodes, start values and Bellman errors
        self._steps = np.zeros((3, groups, definition.horizon))  # rows, rewards and terminations
        self._copies, self._squared_returns = np.zeros(FOLDS), 0.0
        self._unsupported, self.episodes, self.rows = np.zeros(2), 0, 0
        self.values = values
        try:
            self.values = values or FittedValues(evidence, rows, updates, seed)
        except WorkerLost:
            raise
        except TrainingError:
            pass  # it diverged, which the other estimators survive
        for episodes in evidence.episodes(rows.scored, with_cut=True):
            self._add(episodes)

    @property
    def counts(self) -> np.ndarray:
        return self._sums[0]

    @property
    def logged_returns(self) -> np.ndarray:
        """Each step's mean reward, times the Kaplan-Meier share of episodes that get that far."""

        def mean_return(rows: np.ndarray, rewards: np.ndarray, ends: np.ndarray) -> np.ndarray:
            rows = np.maximum(rows, 1)
            going = np.cumprod(1 - ends / rows, axis=1)[:, :-1]
            means = rewards / rows
            return np.asarray(means[:, 0] + (going * means[:, 1:]).sum(axis=1))

        return leaving_out(mean_return, *self._steps)

    @property
    def return_std(self) -> float:
        mean_square = self._squared_returns / self.episodes
        return float(np.sqrt(max(mean_square - self.logged_returns[0] ** 2, 0)))

    @property
    def fqe(self) -> np.ndarray:
        """The mean start value. Leaving a group out also takes away its pull on the fit."""
        errors = self._means(self._sums[2])
        return np.asarray(self._means(self._sums[1]) + errors - errors[0])

    @property
    def errors_left(self) -> Interval:
        """What the Bellman errors that are left add up to."""
        return interval(self._means(self._sums[2]), self.episodes)

    @property
    def variance_between_copies(self) -> float:
        """Of their mean. It stands for errors that more rows in the same places would hide."""
        return float((self._copies / self.episodes).var(ddof=1)) / FOLDS

    @property
    def unsupported_share(self) -> float:
        """Of all steps or, if that is higher, of the first ones, on which everything depends."""
        return float(max(self._unsupported / (self.rows, self.episodes)))

    def _means(self, sums: np.ndarray) -> np.ndarray:
        return leaving_out(np.divide, sums, self.counts)

    def _add(self, rows: Columns) -> None:
        starts, step, (groups, horizon) = rows["starts"], rows["step"], self._steps.shape[1:]
        group = self._survey.groups_of(rows, self.episodes)
        discounted = self._definition.gamma**step * rows["raw_reward"]
        q = v = errors = np.zeros(len(step))
        if self.values:
            values = self.values(rows)
            q, v, errors = values.q, values.v, values.weighted_error
            self._copies += values.every_copys_v[starts].sum(0)
        for sums, terms in zip(self._sums, (starts, v * starts, errors), strict=True):
            sums += np.bincount(group, terms, groups)
        for sums, each in zip(self._steps, (None, discounted, rows["terminated"]), strict=True):
            sums += np.bincount(group * horizon + step, each, sums.size).reshape(sums.shape)
        returns = np.add.reduceat(discounted, np.flatnonzero(starts))
        self._squared_returns += float(returns @ returns)
        self.episodes, self.rows = self.episodes + len(returns), self.rows + len(step)
        behaviour = self._behaviour
        if behaviour or "unsupported" in rows:
            lacks = behaviour.is_unsupported(rows) if behaviour else rows["unsupported"]
            self._unsupported += lacks.sum(), lacks[starts].sum()
        if self.importance:
            if behaviour and not self._logged:
                rows = rows | {"log_propensity": behaviour.log_propensity(rows)}
            log_ratio = rows["log_target"] - rows["log_propensity"]
            self.importance.add(group, step, log_ratio, rows["raw_reward"], q, v, rows["is_cut"])
