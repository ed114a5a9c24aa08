"""One pass over the scored episodes: all that the estimators find, before any is judged."""

import numpy as np

from offbeat.algos.estimators.folds import FOLDS
from offbeat.errors import TrainingError, WorkerLost
from offbeat.evaluation.evidence import Columns, Evidence
from offbeat.evaluation.fitting import BehaviourModel, ModelRows
from offbeat.evaluation.importance import ImportanceSums, Interval, interval, leaving_out
from offbeat.evaluation.values import FittedValues

_MOST_GROUPS, _FEWEST_GROUPS, _MOST_CELLS = 200, 20, 1_000_000


class Findings:
    """Without a `behaviour` model there is only FQE. `logged` says whose propensities to use."""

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
    ) -> None:
        definition = self._definition = evidence.yardstick
        self._behaviour, self._logged = behaviour, logged
        groups = int(np.clip(_MOST_CELLS // definition.horizon, _FEWEST_GROUPS, _MOST_GROUPS))
        self.importance = ImportanceSums(groups, definition) if weigh else None
        self._sums = np.zeros((4, groups))  # episodes, returns, start values and Bellman errors
        self._copies, self._squared_returns = np.zeros(FOLDS), 0.0
        self._unsupported, self.episodes, self.rows = np.zeros(2), 0, 0
        self.values: FittedValues | None = None
        try:
            self.values = FittedValues(evidence, rows, updates, seed)
        except WorkerLost:
            raise
        except TrainingError:
            pass  # it diverged, which the other estimators survive
        for episodes in evidence.episodes(rows.scored):
            self._add(episodes)

    @property
    def counts(self) -> np.ndarray:
        return self._sums[0, : self.episodes]

    @property
    def logged_returns(self) -> np.ndarray:
        return self._means(self._sums[1])

    @property
    def return_std(self) -> float:
        mean_square = self._squared_returns / self.episodes
        return float(np.sqrt(max(mean_square - self.logged_returns[0] ** 2, 0)))

    @property
    def fqe(self) -> np.ndarray:
        """The mean start value. Leaving a group out also takes away its pull on the fit."""
        errors = self._means(self._sums[3])
        return np.asarray(self._means(self._sums[2]) + errors - errors[0])

    @property
    def errors_left(self) -> Interval:
        """What the Bellman errors that are left add up to."""
        return interval(self._means(self._sums[3]), self.episodes)

    @property
    def variance_between_copies(self) -> float:
        """Of their mean. It stands for errors that more rows in the same places would hide."""
        return float((self._copies / self.episodes).var(ddof=1)) / FOLDS

    @property
    def unsupported_share(self) -> float:
        """Of all steps or, if that is higher, of the first ones, on which everything depends."""
        return float(max(self._unsupported / (self.rows, self.episodes)))

    def _means(self, sums: np.ndarray) -> np.ndarray:
        return leaving_out(np.divide, sums[: self.episodes], self.counts)

    def _add(self, rows: Columns) -> None:
        starts, step, groups = rows["starts"], rows["step"], self._sums.shape[1]
        episode = np.cumsum(starts) - 1
        group = (self.episodes + episode) % groups
        discounted = self._definition.gamma**step * rows["raw_reward"]
        q = v = errors = np.zeros(len(step))
        if self.values:
            values = self.values(rows)
            q, v, errors = values.q, values.v, values.weighted_error
            self._copies += values.every_copys_v[starts].sum(0)
        for sums, terms in zip(self._sums, (starts, discounted, v * starts, errors), strict=True):
            sums += np.bincount(group, terms, groups)
        self._squared_returns += float(np.square(np.bincount(episode, discounted)).sum())
        self.episodes, self.rows = self.episodes + int(starts.sum()), self.rows + len(step)
        if not (behaviour := self._behaviour):
            return
        is_unsupported = behaviour.is_unsupported(rows)
        self._unsupported += is_unsupported.sum(), is_unsupported[starts].sum()
        if self.importance:
            logged = rows["log_propensity"] if self._logged else behaviour.log_propensity(rows)
            log_ratio = rows["log_target"] - logged
            self.importance.add(group, step, log_ratio, rows["raw_reward"], q, v)
