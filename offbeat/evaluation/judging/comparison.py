"""A policy against its baseline: the checks, the estimator that decides, and the gain."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from offbeat.evaluation.arms import Arm, Weighing
from offbeat.evaluation.checks import coverage, ends, history, outcomes, sampling
from offbeat.evaluation.checks.base import NAMES, Check
from offbeat.evaluation.checks.left_out import left_out
from offbeat.evaluation.checks.lists import lists
from offbeat.evaluation.checks.propensities import propensities
from offbeat.evaluation.design.clustered import mean_and_variance
from offbeat.evaluation.importance import LEVEL, Interval
from offbeat.evaluation.judging.hidden_odds import HiddenCause

_GRAVITY = ("passed", "not_tested", "assumed", "warning", "failed")


@dataclass(frozen=True)
class Question:
    """What is asked, and what the asker knows that the log does not show."""

    by: Sequence[str] = ()
    hidden_odds: float = 1.0
    assume: Collection[str] = ()  # checks that are not to count
    results: Collection[str] = ()  # columns that follow the action
    is_trained_here: bool = False  # on other episodes of this log
    is_flattered: bool = False  # it trained on the scored ones
    level: float = LEVEL  # of the gain that decides


class Comparison:
    """`arms` are the policy and perhaps its rival. Without one, the baseline is the log."""

    def __init__(self, arms: Sequence[Arm], question: Question, known: Iterable[Check]) -> None:
        self.arms, self.question, self.evidence = arms, question, arms[0].evidence
        self.units = arms[0].units
        self.checks = self._counted([*known, ends.size(self.evidence), *self._of_the_log()])
        self.withheld = {name: why for arm in arms for name, why in arm.withheld.items()}
        self.estimates = [arm.with_unseen_weights(self._matters) for arm in arms]
        own, *rival = self.estimates
        baseline = rival[0] if rival else dict.fromkeys(own, arms[0].logged)
        self.gains = {name: own[name] - baseline[name] for name in own if name in baseline}
        self._discredit()
        self.decider = self._decider()
        self.weighings = [
            Weighing(a, a.weights(self.decider or "fqe"), self._matters) for a in arms
        ]
        self.own_checks = [self._counted(self._of_the_policy(each)) for each in self.weighings]
        self.checks += [*self.own_checks[0], *map(_of_rival, chain(*self.own_checks[1:]))]
        self._discredit()
        self.decider = self.decider if self.decider in self.gains else None
        if self.decider:
            self.checks += self._counted(self._of_the_gain(self.decider))
        self.checks = list(_merged(self.checks))

    @cached_property
    def scores(self) -> tuple[np.ndarray, np.ndarray]:
        """For each episode of the sample: its part of the policy's value, and of the baseline's."""
        own, *rival = (each.scores for each in self.weighings)
        return own, rival[0] if rival else self.arms[0].logged_returns

    def plain_gain(self, estimator: str) -> Interval:
        """With all that is left to chance."""
        variance = sum(check.variance for check in self.checks)
        return self.gains[estimator].interval(variance, self.question.level)

    def gain(self, estimator: str, hidden_odds: float) -> Interval:
        below, above = (self.hidden_margin(hidden_odds, side) for side in (-1, 1))
        return widened(self.plain_gain(estimator), self.checks).widened(below, above)

    def hidden_margins(self, odds: float, side: int) -> np.ndarray:
        if odds == 1:
            return np.zeros(len(self.units))
        turned = zip(self._hidden_causes, (side, -side), strict=False)
        return np.sum([cause.margins(odds, own) for cause, own in turned], axis=0)

    def hidden_margin(self, odds: float, side: int) -> float:
        mean, variance = mean_and_variance(self.hidden_margins(odds, side), self.units)
        return mean + 2 * variance**0.5 if odds > 1 else 0

    @cached_property
    def _hidden_causes(self) -> list[HiddenCause]:
        return list(map(HiddenCause, self.weighings))

    @cached_property
    def _matters(self) -> np.ndarray:
        first, last = self.arms[0].rows["wanted_action"], self.arms[-1].rows["wanted_action"]
        is_greedy = not any(arm.candidate.is_random for arm in self.arms)
        if self.arms[1:] and is_greedy and self.evidence.yardstick.horizon == 1:
            return np.asarray((first != last).reshape(len(first), -1).any(axis=1))
        return np.ones(len(first), bool)

    def _discredit(self) -> None:
        for check in reversed(self.checks):
            self.withheld |= dict.fromkeys(check.discredits, _as_clause(check.message))
        self.gains = {name: gain for name, gain in self.gains.items() if name not in self.withheld}

    def _of_the_log(self) -> Iterator[Check | None]:
        yield ends.horizon(self.evidence)
        yield ends.cut_offs(self.arms[0])
        for arm in self.arms:
            yield None if self.evidence.scored[0].reward else outcomes.leak(arm)
            yield propensities(arm, self.question.is_flattered)
            yield history.history(arm)
            yield from lists(arm)
            yield coverage.limits(arm)

    def _of_the_policy(self, weighing: Weighing) -> Iterator[Check | None]:
        yield coverage.support(weighing)
        yield history.carry_over(weighing)
        yield left_out(weighing, self.question.results)
        yield sampling.independence(weighing, self.question.is_trained_here)
        if self.question.is_flattered and weighing is self.weighings[0]:
            yield sampling.holdout(weighing)

    def _of_the_gain(self, decider: str) -> Iterator[Check | None]:
        own, *rival = (each.weights for each in self.weighings)
        excess = own - (rival[0] if rival else self.arms[0].rows["discounted"])
        yield outcomes.rare_rewards(self.arms[0], excess)
        # These widen it by how far their own intervals reach beyond one of the same level.
        gain = self.gains[decider].interval(level=(level := self.question.level))
        episodes = self.evidence, np.subtract(*self.scores), self.units
        yield sampling.drift(*episodes, gain, level=level)
        yield sampling.weights(*episodes, gain, level)
        yield self._agreement(decider, gain)

    def _agreement(self, decider: str, gain: Interval) -> Check | None:
        """Others can only veto, and no model overrules weights from sound logged propensities."""
        if decider == "wdr" and self._is_logged:
            return None
        # Plain importance sampling also moves with the chance error in its weights' sum.
        for name in filter(self.gains.__contains__, ("wdr", "fqe", "wpdis", "wis")):
            other = self.gains[name].interval()
            if max(gain.low, other.low) > 0 > min(gain.high, other.high):
                message = f"Another estimator finds the opposite: a gain of {other.value:.3g}."
                below, above = max(gain.low - other.low, 0), max(other.high - gain.high, 0)
                advice = "Log the propensities, or log more episodes."
                return Check("agreement", "warning", message, advice, below=below, above=above)
        return None

    @property
    def _is_logged(self) -> bool:
        return self.arms[0].support.propensities.source == "logged"

    def _decider(self) -> str | None:
        """Chosen without a look at which way it points."""
        if not self.arms[0].imitation and "wdr" in self.gains:
            return "wdr"
        widths = {n: self.gains[n].interval().half_width for n in ("wdr", "fqe") if n in self.gains}
        if "wdr" in widths and self._is_logged:
            widths["wdr"] /= 2  # it needs no model to be right, and so counts unless far noisier
        return min(widths, key=widths.__getitem__, default=None)

    def _counted(self, checks: Iterable[Check | None]) -> list[Check]:
        return [
            Check(check.name, "assumed", f"{check.message} It is set aside, by --assume.")
            if check.name in self.question.assume and check.status in ("warning", "failed")
            else check
            for check in filter(None, checks)
        ]


def widened(found: Interval, checks: Sequence[Check]) -> Interval:
    return found.widened(sum(each.below for each in checks), sum(each.above for each in checks))


def _merged(checks: Sequence[Check]) -> Iterator[Check]:
    """One of each name, in the words of the gravest, with the effects of all."""
    for name in NAMES:
        if alike := [check for check in checks if check.name == name]:
            below, above, variance = np.sum(
                [(c.below, c.above, c.variance) for c in alike], 0
            ).tolist()
            gravest = max(alike, key=lambda c: (_GRAVITY.index(c.status), c.below + c.above))
            yield replace(gravest, below=below, above=above, variance=variance)


def _of_rival(check: Check) -> Check:
    message = check.message
    if check.is_bounded and check.status != "passed":
        message = f"For the policy that it is compared with: {_as_clause(message)}"
    return replace(check, message=message, below=check.above, above=check.below)


def _as_clause(message: str) -> str:
    return message[0].lower() + message[1:]
