"""What extra columns tell of a step's action and outcome, beyond its observation.

The outcome is the step's Bellman error. Returns would not do: in a log of several policies, earlier
steps tell which one acts, and so predict both the action and the return, although no harm is done.
"""

from dataclasses import dataclass

import numpy as np

from offbeat.core.spaces import Continuous
from offbeat.evaluation.arms import Arm
from offbeat.evaluation.design.clustered import CLEAR, standard_errors_above_0
from offbeat.evaluation.support import is_same
from offbeat.evaluation.trees.boosting import Boosted, Table
from offbeat.evaluation.trees.models import acted, folds, observed

_FOLDS, _FEWEST_ROWS, _MOST_ROWS, _MOST_PARTS = 3, 100, 60_000, 3
_LEAST_CHANCE = 0.05
_OFTEN = 0.005  # of the rows
_TELLING = 0.002  # of a variance


@dataclass(frozen=True)
class Predicted:
    """What extra columns predict of a target, beyond what the observation and action do."""

    gain: float  # the share of its variance that they explain, if that is beyond chance
    plain: np.ndarray  # the prediction without them
    lead: np.ndarray  # what they add to it
    left: np.ndarray  # the target, less the plain prediction
    model: Boosted  # of that
    table: Table
    fold: np.ndarray

    def reliance(self, name: str) -> float:
        """How far the prediction moves once that column is shuffled."""
        rows = np.random.default_rng(0).permutation(len(self.left))[:5000]
        table, at = self.table.take(rows), np.array(self.table.names) == name
        table.values[:, at] = np.roll(table.values[:, at], 1, axis=0)
        return float(np.square(self.model(table, self.fold[rows]) - self.lead[rows]).mean())


@dataclass(frozen=True)
class Shift:
    """What heeding extra columns adds to the policy's value, by the episodes that were tested."""

    terms: np.ndarray
    units: np.ndarray
    is_noisy: bool = False  # then it counts only beyond chance

    def of(self, members: np.ndarray | None = None) -> float:
        rows = slice(None) if members is None else members[: len(self.terms)]
        if not len(terms := self.terms[rows]):
            return 0
        is_clear = (
            not self.is_noisy or abs(standard_errors_above_0(terms, self.units[rows])) > CLEAR
        )
        return float(terms.mean()) * is_clear


class Omitted:
    """Tests of extra columns, on the first rows of an arm's sample that have a Bellman error."""

    def __init__(self, arm: Arm) -> None:
        self._arm, rows, self._spec = arm, arm.rows, arm.evidence.data.spec
        self.rows = np.flatnonzero(rows.get("weight", np.ones(len(arm.episode))))[:_MOST_ROWS]
        self._fold, self._unit = folds(rows, _FOLDS)[self.rows], rows["unit"][self.rows]
        # The networks' outputs carry what they read from images.
        known = np.column_stack([rows["step"], rows["v"]])
        self._state = Table.joined([observed(rows, self._spec), Table.of("", known)])
        self._own = acted(rows, "own_action", self._spec, "")
        self._taken = Table.joined([acted(rows, "action", self._spec, ""), self._state])
        self.is_testable = len(self.rows) >= _FEWEST_ROWS and len(np.unique(self._fold)) > 1

    def action(self, extra: Table) -> Predicted | None:
        arm, rows = self._arm, self._arm.rows
        if isinstance(self._spec.actions, Continuous):
            expected, missed = arm.support.propensities.model.expected(rows)
            surprises = missed.T[:_MOST_PARTS]
        else:
            expected, surprises = arm.chance, (is_same(rows) - arm.chance)[None]
        base = Table.joined([self._own, self._state, Table.of("", expected)])
        fits = (self._predicted(each, base, extra) for each in surprises)
        return next((fit for fit in fits if fit.gain), None)

    def outcome(self, extra: Table) -> Predicted:
        error = self._arm.rows["error"]
        return self._predicted(error.clip(*np.quantile(error, [0.002, 0.998])), self._taken, extra)

    def rules_out(self, action: Predicted) -> bool:
        """Whether there are many rows where, given them, the log shuns the policy's action.

        Then it cannot show what that action leads to there, and no test of outcomes has power.
        """
        if isinstance(self._spec.actions, Continuous):
            return False
        plain = self._arm.chance[self.rows] + action.plain
        is_out = plain + action.lead < np.minimum(2 * _LEAST_CHANCE, plain / 3)
        taken = is_same(self._arm.rows)[self.rows][is_out]
        return bool(is_out.mean() > _OFTEN and taken.mean() < 2 * _LEAST_CHANCE)

    def reweighted(self, action: Predicted, visits: np.ndarray) -> Shift:
        """By propensities that heed the extra columns.

        It asks only about the part of the outcome that goes with the action, and so finds a bias
        that is too faint for a model of the outcome.
        """
        arm, rows = self._arm, self.rows
        if isinstance(self._spec.actions, Continuous):
            return self._shift(np.zeros(len(rows)), is_noisy=False)
        plain = arm.chance[rows] + action.plain
        before, after = (each.clip(_LEAST_CHANCE, 1) for each in (plain, plain + action.lead))
        terms = (is_same(arm.rows) * visits * arm.rows["error"])[rows] * (1 / after - 1 / before)
        return self._shift(terms, is_noisy=True)

    def modelled(self, outcome: Predicted, extra: Table, visits: np.ndarray) -> Shift:
        """By the model of the outcome, at the policy's own actions."""
        table = Table.joined([self._own, self._state, extra]).take(self.rows)
        return self._shift(outcome.model(table, self._fold) * visits[self.rows], is_noisy=False)

    def _shift(self, terms: np.ndarray, is_noisy: bool) -> Shift:
        totals = np.bincount(self._arm.episode[self.rows], terms)
        return Shift(totals, self._arm.units[: len(totals)], is_noisy)

    def _predicted(self, target: np.ndarray, base: Table, extra: Table) -> Predicted:
        target, base, fold = target[self.rows], base.take(self.rows), self._fold
        plain = Boosted(base, target, fold)(base, fold)
        left, table = target - plain, Table.joined([base, extra.take(self.rows)])
        model = Boosted(table, left, fold)
        lead = model(table, fold)
        gains = np.square(left - left.mean()) - np.square(left - lead)
        gain = gains.mean() / max(target.var(), 1e-12)
        # The extra columns cost a little where they tell nothing, so chance gets less far here.
        is_clear = gain > _TELLING and standard_errors_above_0(gains, self._unit) > CLEAR - 1
        return Predicted(float(gain * is_clear), plain, lead, left, model, table, fold)
