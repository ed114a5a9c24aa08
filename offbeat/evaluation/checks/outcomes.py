"""Rewards that mislead: rare huge ones, and one that a feature gives away."""

import numpy as np
from scipy.special import chdtrc

from offbeat.core.spaces import choices_of
from offbeat.errors import printable
from offbeat.evaluation.arms import EVERY_ESTIMATOR, Arm
from offbeat.evaluation.checks.base import FALSE_ALARMS, Check
from offbeat.evaluation.design.clustered import numbered
from offbeat.evaluation.design.offered import labels
from offbeat.evaluation.trees.boosting import Design
from offbeat.evaluation.trees.models import observed

_RARE = 30  # rewards in the whole log
_UNSEEN_EVENTS = 3 / 1.96  # so that a rate of none in n reaches to 3 / n
_GIVEN_AWAY = 0.95  # of the variance that the action leaves
_LEANED_ON = 0.25  # of a feature's variance, which the policy's action explains
_FEWEST_ROWS, _MOST_ROWS = 20, 50_000


def rare_rewards(arm: Arm, excess: np.ndarray) -> Check:
    """`excess` is how much each row's reward counts in the gain.

    The scored episodes may lack their share of the log's huge rewards, and then their spread is too
    small. So that share is allowed for, with one more of the largest, as Agresti and Coull do.
    """
    rewards, own, episodes = arm.evidence.rewards, arm.rows["raw_reward"], arm.found.episodes
    squares, far = np.square(excess), rewards.far_out(rewards.extremes)
    is_far = np.isin(own, rewards.far_out(own) + rewards.typical)
    seen = squares[is_far] @ np.square(own[is_far] - rewards.typical)
    lacking = max(far @ far / rewards.moments.count * squares.sum() - seen, 0)
    largest = max(rewards.low, rewards.high, key=lambda each: abs(each - rewards.typical))
    reach = abs(largest - rewards.typical)
    if np.isin(rewards.extremes, (0, 1)).all() and np.isin(rewards.sample, (0, 1)).all():
        reach = _UNSEEN_EVENTS  # also where the log has no event at all
    one_more = reach * squares.sum() / max(np.abs(excess).sum(), 1e-12)
    variance = float(lacking / len(arm.units) / episodes + (one_more / episodes) ** 2)
    if (
        not 0 < len(far) <= _RARE
        or far @ far < 0.1 * rewards.moments.variance[0] * rewards.moments.count
    ):
        message = "No handful of huge rewards carries the result."
        return Check("rare_rewards", "passed", message, variance=variance)
    message = (
        f"The log has rare huge rewards: {len(far)} of its {rewards.moments.count:,}, as far out "
        f"as {largest:,.4g} where {rewards.typical:.3g} is typical. That is too few to tell how "
        "often the policy would meet one, and the interval allows for it."
    )
    advice = "Log until there are some dozens of them or, if they are errors, mend them."
    return Check("rare_rewards", "warning", message, advice, variance=variance)


def leak(arm: Arm) -> Check | None:
    """A feature that was joined on afterwards moves the reward the same way under every action.

    That is no proof. It counts if the feature also goes with the action, logged or chosen.
    """
    spec = arm.evidence.data.spec
    if not arm.evidence.is_one_step or spec.observations.is_empty:
        return None
    rows = {name: values[:_MOST_ROWS] for name, values in arm.rows.items()}
    table = observed(rows, spec)
    design, reward = Design(table), rows["raw_reward"][:, None]
    features, given = design(table), _Given(labels(rows, "action"), bool(choices_of(spec.actions)))
    left, unexplained = given.rest(features), given.rest(reward)
    products, squares = given.sums(left * unexplained), given.sums(left**2)
    explained = (products**2 / np.maximum(squares, 1e-12)).sum(0) / max(
        np.sum(unexplained**2), 1e-12
    )
    signs = np.sign(products.round(9))[given.sizes >= _FEWEST_ROWS]
    is_one_way = np.abs(signs.sum(0)) == len(signs)
    suspects = np.flatnonzero((explained > _GIVEN_AWAY) & is_one_way)
    if not len(suspects) or len(reward) < 5 * given.freedom + _FEWEST_ROWS:
        return Check("leak", "passed", "No single feature gives the reward away.")
    at = suspects[np.argmax(explained[suspects])]
    name, feature = printable(table.names[design.sources[at]]), features[:, [at]]
    message = (
        f"With the action, {name} gives the reward away, as if it had been recorded afterwards."
    )
    advice = (
        f"If {name} is not known when the action is chosen, train without it. If it is, pass "
        "--assume leak."
    )
    goes_with_logged = chdtrc(given.freedom, len(feature) * given.share(feature)) < FALSE_ALARMS
    is_leaned_on = (
        given.is_choice and _Given(labels(rows, "wanted_action"), True).share(feature) > _LEANED_ON
    )
    if is_leaned_on or (goes_with_logged and arm.support.propensities.source != "logged"):
        return Check("leak", "failed", message, advice, EVERY_ESTIMATOR)
    return Check("leak", "warning", message, advice)


class _Given:
    """What an action explains of other columns: their means by choice, or a linear fit."""

    def __init__(self, actions: np.ndarray, is_choice: bool) -> None:
        self.is_choice, self._actions = is_choice, actions.reshape(len(actions), -1)
        codes = self._actions @ np.random.default_rng(0).random(self._actions.shape[1])
        self._cell = numbered(codes * is_choice)
        self.sizes = np.bincount(self._cell)
        self.freedom = max(len(self.sizes) - 1, 1) if is_choice else self._actions.shape[1]

    def sums(self, columns: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(self._cell, each) for each in columns.T], axis=1)

    def rest(self, columns: np.ndarray) -> np.ndarray:
        rest = columns - (self.sums(columns) / self.sizes[:, None])[self._cell]
        if self.is_choice:
            return np.asarray(rest)
        centred = self._actions - self._actions.mean(0)
        return np.asarray(rest - centred @ np.linalg.lstsq(centred, rest)[0])

    def share(self, column: np.ndarray) -> float:
        return float(1 - self.rest(column).var() / max(column.var(), 1e-12))
