"""Fitting the models for a comparison, and writing down what it finds."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from offbeat.evaluation.arms import EVERY_ESTIMATOR, Arm, is_weighed
from offbeat.evaluation.candidates import Candidate
from offbeat.evaluation.checks import ends
from offbeat.evaluation.checks.base import Check
from offbeat.evaluation.checks.coverage import possible_returns
from offbeat.evaluation.checks.outcomes import rare_rewards
from offbeat.evaluation.evidence import Evidence
from offbeat.evaluation.findings import Findings
from offbeat.evaluation.fitting import ImitatedRows
from offbeat.evaluation.importance import Interval, interval_of_mean
from offbeat.evaluation.judging.comparison import Comparison, Question, widened
from offbeat.evaluation.judging.hidden_odds import observed_odds, tipping_point
from offbeat.evaluation.judging.results import Estimates, sign_of
from offbeat.evaluation.judging.subgroups import subgroups
from offbeat.evaluation.support import Propensities, Support
from offbeat.evaluation.trees.models import TreeValues, behaviour_model

MOST_UNSUPPORTED = 0.1  # beyond which an open verdict comes with bounds alone
_MUCH_WIDER = 1.5
_ONLY_THE_GAIN = Question()


class Study:
    """A policy and perhaps its rival. The model of the logging policy serves every outcome."""

    def __init__(
        self, evidence: Evidence, policies: Sequence[Candidate], updates: int | None, seed: int
    ) -> None:
        self._evidence, self._policies, self._updates, self._seed = (
            evidence,
            policies,
            updates,
            seed,
        )
        self._known = {
            history: Propensities.of(evidence, behaviour_model(evidence, history, seed))
            for history in {policy.history for policy in policies}
        }
        self._supports = [
            Support.of(evidence, each, self._known[each.history]) for each in policies
        ]

    def estimate(
        self,
        question: Question = _ONLY_THE_GAIN,
        column: str | None = None,
        known: Iterable[Check] = (),
    ) -> Estimates:
        """Of the reward, or of a kept `column`. `known` are checks that the caller has made."""
        evidence = self._evidence
        evidence = evidence.measuring(column) if column else evidence
        models: dict[int, TreeValues | Findings] = {}
        for history, propensities in self._known.items():
            if TreeValues.suit(evidence) and all(map(is_weighed, self._policies)):
                models[history] = TreeValues(evidence, history)
            else:
                rows = ImitatedRows(evidence, propensities.model)
                models[history] = Findings(evidence, rows, updates=self._updates, seed=self._seed)
        arms = [
            Arm(evidence, policy, support, models[policy.history], self._updates, self._seed)
            for policy, support in zip(self._policies, self._supports, strict=True)
        ]
        return _written_down(Comparison(arms, question, known))


def without_models(evidence: Evidence, has_rival: bool) -> Estimates:
    """For a log that is too small for a verdict, whatever the models would say."""
    rows, check = evidence.side, ends.size(evidence)
    episode = np.cumsum(rows["starts"]) - 1
    returns = np.bincount(episode, evidence.yardstick.gamma ** rows["step"] * rows["reward"])
    logged = interval_of_mean(returns, np.arange(len(returns)))
    reach = evidence.yardstick.span * (max(evidence.rewards.high, 0) - min(evidence.rewards.low, 0))
    found = _begun(evidence, logged, has_rival)
    found.withheld = dict.fromkeys(EVERY_ESTIMATOR, "there are too few episodes.")
    found.checks, found.gain = [check], Interval(np.nan, -reach, reach)
    return found


def _begun(evidence: Evidence, logged: Interval, has_rival: bool) -> Estimates:
    survey, column = evidence.survey, evidence.group_column
    found = Estimates(evidence.yardstick, survey.episodes, logged.within(*_limits(evidence)))
    found.warnings, found.has_rival = [*evidence.warnings], has_rival
    found.groups = {"column": column, "count": survey.units} if column else None
    found.hidden_odds = {"assumed": 1.0, "tipping_point": None, "observed": None}
    return found


def _written_down(comparison: Comparison) -> Estimates:
    [arm, *rival], evidence, decider = comparison.arms, comparison.evidence, comparison.decider
    found = _begun(evidence, arm.logged.interval(), bool(rival))
    found.withheld, found.diagnostics = comparison.withheld, arm.diagnostics
    found.checks, odds = comparison.checks, comparison.question.hidden_odds
    found.level = comparison.question.level
    found.hidden_odds |= {"assumed": odds, "observed": observed_odds(arm)}
    if arm.is_weighed and (lacking := evidence.survey.lacking_propensities):
        rows = evidence.survey.rows
        some = "none" if lacking == rows else f"no usable one in {lacking:,} of {rows:,} rows"
        where = " in places" if arm.support.propensities.source == "logged" else ""
        found.warnings.append(
            f"Propensities come from a fitted model{where}, since the log has {some}. "
            "The intervals leave out what that model gets wrong."
        )
    low, high = (float(each[0]) for each in possible_returns(arm))
    others = (high, low) if rival else (found.logged.value,) * 2
    found.gain = unknown = Interval(np.nan, low - others[0], high - others[1])
    if decider:
        _add_values(found, comparison, decider)
        _settle_statuses(found, comparison, decider)
    found.subgroups = subgroups(comparison, unknown, found)
    if decider and (sign := found.sign):
        sure = comparison.gain(decider, 1)
        room = min(sign * sure.low, sign * sure.high)
        found.hidden_odds["tipping_point"] = tipping_point(
            lambda odds: room - comparison.hidden_margin(odds, -sign)
        )
    return found


def _add_values(found: Estimates, comparison: Comparison, decider: str) -> None:
    own, limits = comparison.estimates[0], _limits(comparison.evidence)
    of_gain, of_value = (
        [check for check in checks if check.name == "support"]
        for checks in (comparison.checks, comparison.own_checks[0])
    )
    # The weighted estimators share the events that the sample may lack.
    rare = sum(
        c.variance for c in comparison.checks if c.name == "rare_rewards" and decider != "fqe"
    )
    for name, gain in comparison.gains.items():
        unseen = rare * (name != "fqe")
        found.values[name] = widened(own[name].interval(unseen), of_value).within(*limits)
        found.gains[name] = widened(gain.interval(unseen), of_gain)
    found.decided_by, found.plain_gain = decider, comparison.plain_gain(decider)
    found.gain = comparison.gain(decider, comparison.question.hidden_odds)
    each_policy = zip(
        comparison.estimates, comparison.weighings, comparison.own_checks, strict=True
    )
    found.value, *rival = (
        widened(each[decider].interval(rare_rewards(w.arm, w.weights).variance), checks).within(
            *limits
        )
        for each, w, checks in each_policy
    )
    found.rival = next(iter(rival), None)


def _settle_statuses(found: Estimates, comparison: Comparison, decider: str) -> None:
    """A check has failed if it stands in the verdict's way. Otherwise it only warns."""
    found.checks = [replace(c, status="warning") if c.discredits else c for c in found.checks]
    estimate, gain, level = (
        comparison.gains[decider],
        comparison.gain(decider, 1),
        found.logged.value,
    )
    if sign_of(gain, level):
        return
    bare = estimate.interval(level=found.level)

    def undoing(check: Check) -> float:
        more = estimate.interval(check.variance, found.level).half_width - bare.half_width
        bounded = {1: check.below, -1: check.above, 0: check.below + check.above}
        return (check.status == "warning") * (more + bounded[sign_of(bare, level)])

    is_undone = sign_of(bare, level) or gain.half_width > _MUCH_WIDER * bare.half_width
    if is_undone and undoing(worst := max(found.checks, key=undoing)):
        found.checks = [replace(c, status="failed") if c is worst else c for c in found.checks]
    share = comparison.arms[0].found.unsupported_share
    if share > MOST_UNSUPPORTED and any(check.name == "support" for check in found.failed):
        reason = f"the log does not support {share:.0%} of the policy's actions."
        found.withheld = dict.fromkeys(EVERY_ESTIMATOR, reason) | found.withheld
        found.values, found.gains, found.value, found.decided_by = {}, {}, None, None
        found.gain = found.gain and replace(found.gain, value=np.nan)


def _limits(evidence: Evidence) -> tuple[float, float]:
    """What no value can pass: 0 if no reward does, and 1 for a rate."""
    rewards, is_one_step = evidence.rewards, evidence.yardstick.horizon == 1
    is_rate = is_one_step and rewards.low >= 0 and np.isin(rewards.sample, (0, 1)).all()
    high = max(rewards.high, 1) if is_rate else 0 if rewards.low < 0 >= rewards.high else np.inf
    return 0 if rewards.low >= 0 else -np.inf, high
