"""One policy's estimates, and what its models say of each row of the sample."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from offbeat.core.spaces import Continuous
from offbeat.evaluation.candidates import Candidate
from offbeat.evaluation.design.clustered import mean_and_variance
from offbeat.evaluation.evidence import Columns, Evidence
from offbeat.evaluation.findings import Findings
from offbeat.evaluation.importance import ESTIMATORS, LEVEL, Interval, interval, running_sums
from offbeat.evaluation.support import Support, SupportedRows, is_same
from offbeat.evaluation.trees.models import TreeValues

EVERY_ESTIMATOR = (*ESTIMATORS, "fqe")

_FEWEST_EFFECTIVE = 50  # episodes; or half of all, if there are few
FEWEST_TRIES = 15  # the same for one step, whose weights have no heavy tail
_CARRIES_STATE = (
    "the policy carries a state from step to step, which a model of single steps cannot follow. "
    "Score it with --env."
)
_WEIGHT_SLACK = 0.05
_MISFIT = 0.05  # of FQE's gain: it errs more, the further it goes from the logged policy
_SLACK = 0.25  # of the scale of returns, for FQE's diagnostics


@dataclass(frozen=True)
class Estimate:
    values: np.ndarray  # as `leaving_out` gives them
    freedom: float
    extra_variance: float = 0
    lean: float = 0  # a correction that is too noisy to make, which the interval also reaches

    def interval(self, more_variance: float = 0, level: float = LEVEL) -> Interval:
        found = interval(self.values, self.freedom, self.extra_variance + more_variance, level)
        return found.widened(max(-self.lean, 0), max(self.lean, 0))

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Paired, since both leave the same groups out."""
        freedom, extra = (
            min(self.freedom, other.freedom),
            self.extra_variance + other.extra_variance,
        )
        return Estimate(self.values - other.values, freedom, extra, self.lean - other.lean)


class Arm:
    """`imitation` is FQE of a model of the logging policy, whose value is known."""

    def __init__(
        self,
        evidence: Evidence,
        candidate: Candidate,
        support: Support,
        models: TreeValues | Findings,
        updates: int | None,
        seed: int,
    ) -> None:
        self.evidence, self.candidate, self.support = evidence, candidate, support
        self.imitation = models if isinstance(models, Findings) else None
        self.is_weighed = is_weighed(candidate)
        rows = SupportedRows(evidence, candidate, support)
        trees = models if isinstance(models, TreeValues) else None
        self.found = found = Findings(
            evidence, rows, updates=updates, seed=seed, weigh=self.is_weighed, values=trees
        )
        self.rows = self._with_values(evidence.sample(rows.scored))
        self.episode = np.cumsum(self.rows["starts"]) - 1
        self.units = self.rows["unit"][self.rows["starts"]]
        self.logged = Estimate(found.logged_returns, found.episodes)
        self.estimates: dict[str, Estimate] = {}
        self.withheld: dict[str, str] = {}
        self.mean_weight: Interval | None = None  # if enough episodes bear on it
        self.diagnostics: dict[str, Any] = {"unsupported_share": found.unsupported_share}
        self._add_importance()
        self._add_fqe()

    def totals(self, values: np.ndarray) -> np.ndarray:
        """From the sample's rows to its episodes."""
        return np.bincount(self.episode, values)

    @cached_property
    def chance(self) -> np.ndarray:
        """What the model of the logging policy gives to the policy's discrete action."""
        return np.exp(self.support.propensities.model.log_chances(self.rows, "own_action")[0])

    @cached_property
    def true_chance(self) -> np.ndarray:
        """As `chance`, but with logged propensities the model only shares out what they leave."""
        known, logged = self.support.propensities, np.exp(self.rows["log_propensity"])
        if known.source != "logged":
            return np.asarray(self.chance.clip(1e-9))
        others = -np.expm1(known.model.log_propensity(self.rows))
        share = 1 if self.support.choices == 2 else (self.chance / others.clip(1e-9)).clip(max=1)
        own = np.where(is_same(self.rows), logged, (1 - logged) * share)
        return np.asarray(own.clip(max(logged.min(), 1e-9), 1))

    @cached_property
    def surprises(self) -> np.ndarray:
        """Continuous actions less the likeliest ones, as standard scores."""
        missed = self.support.propensities.model.expected(self.rows)[1]
        return np.asarray((missed - missed.mean(0)) / missed.std(0).clip(1e-6))

    @cached_property
    def logged_returns(self) -> np.ndarray:
        """Of the sample's episodes. One that was cut off is completed by the imitation's Q."""
        rows, reward = self.rows, self.rows["raw_reward"]
        if rows["is_cut"].any() and self.imitation and self.imitation.values:
            reward = np.where(rows["is_cut"], self.imitation.values(rows).q, reward)
        return self.totals(rows["discounted"] * reward)

    def weights(self, estimator: str) -> np.ndarray:
        """How much each row's Bellman error counts in that estimator."""
        rows = self.rows
        if estimator == "fqe":
            return rows["influence"]
        log_weights = running_sums(rows["log_target"] - rows["log_propensity"], rows["step"])
        return np.asarray(rows["discounted"] * np.exp(log_weights))

    def with_unseen_weights(self, matters: np.ndarray) -> dict[str, Estimate]:
        """The estimates, with the spread that actions of small chance should have left.

        In a sample that happens to lack them, weighted estimates look far surer than they are.
        """
        rows, source = self.rows, self.support.propensities.source
        if not (self.is_weighed and self.estimates.keys() - {"fqe"}) or self.candidate.is_random:
            return self.estimates
        step, squares = rows["step"], np.square(rows["discounted"] * rows["error"])
        # A weight stays with its episode, and so multiplies all later errors too. Those that follow
        # other actions of small chance are the best guide to them.
        sums, rarity = np.cumsum(squares), np.exp(-rows["log_propensity"].clip(-20))
        to_come = sums[np.append(rows["starts"][1:], True)][self.episode] - sums + squares
        later = np.bincount(step, rarity * to_come) / np.bincount(step, rarity)
        before = np.roll(running_sums(rows["log_target"] - rows["log_propensity"], step), 1)
        reach = np.exp(2 * np.where(step, before, 0).clip(max=30)) * later[step]
        counted = matters & ~rows["follows_log"] & (source != "rule")
        lacking = reach[counted] @ (1 / self.true_chance - np.square(rows["ratio"]))[counted]
        more = max(lacking, 0) / len(self.units) / self.found.episodes
        return {
            name: replace(each, extra_variance=each.extra_variance + more * (name != "fqe"))
            for name, each in self.estimates.items()
        }

    def _with_values(self, rows: Columns) -> Columns:
        rows["discounted"] = self.evidence.yardstick.gamma ** rows["step"]
        rows["ratio"] = np.ones(len(rows["step"]))
        if self.is_weighed:
            rows["ratio"] = np.exp((rows["log_target"] - rows["log_propensity"]).clip(max=30))
        if not self.found.values:
            none = dict.fromkeys(("q", "v", "influence"), 0 * rows["ratio"])
            return rows | none | {"error": rows["raw_reward"]}
        values = self.found.values(rows)
        error = values.error * rows.get("weight", 1)
        return rows | {"q": values.q, "v": values.v, "error": error, "influence": values.weight}

    def _add_importance(self) -> None:
        found = self.found
        if not (sums := found.importance):
            reason = "a greedy policy almost never repeats a logged continuous action exactly."
            if self.candidate.is_random:
                reason = "the chances of the policy's own actions are not known."
            self.withheld |= dict.fromkeys(ESTIMATORS, reason)
            return
        size, problem = sums.effective_size, None
        weight = interval(sums.mean_weight(found.counts), size)
        self.diagnostics |= {
            "propensities": "logged" if self.support.propensities.source == "logged" else "fitted",
            "effective_sample_size": size,
            "mean_weight": weight.value if np.isfinite(weight.value) else None,
        }
        fewest = FEWEST_TRIES if self.evidence.yardstick.horizon == 1 else _FEWEST_EFFECTIVE
        if size < min(fewest, found.episodes / 2):
            problem = (
                f"the effective sample size is only {size:.1f} of {found.episodes:,} episodes."
            )
        else:
            self.mean_weight = weight
            # For a greedy choice in one step, the checks know what the weights' spread should be.
            is_left_to_checks = not (self.imitation or self.candidate.is_random)
            is_near = abs(weight.value - 1) <= max(2 * weight.half_width, _WEIGHT_SLACK)
            if not (is_near or is_left_to_checks):
                problem = f"the weights average {weight.value:.3g} and not 1."
        estimates = sums.estimates(found.counts)
        for name, values in estimates.items():
            lack_of_q = "FQE diverged." if name.endswith("dr") and not found.values else None
            # Weights that fall short of 1 lack their rare large ones, and then their spread does
            # too. The distance from the weighted form is the error that this is known to cause.
            distance = values[0] - estimates.get(f"w{name}", values)[0]
            self._enter(name, Estimate(values, size - 1, distance**2), problem or lack_of_q)

    def _add_fqe(self) -> None:
        found, imitation = self.found, self.imitation
        if self.candidate.hides_state and imitation:
            self.withheld["fqe"] = _CARRIES_STATE
            return
        if not found.values or (imitation and not imitation.values):
            self.withheld["fqe"] = "it diverged."
            return
        value, left, logged = found.fqe[0], found.errors_left, self.logged.values[0]
        self.diagnostics["fqe_bellman_error_left"] = left.value
        extra = found.variance_between_copies + left.value**2
        if not imitation:  # a model of the reward, which only the weights can check
            self._enter("fqe", Estimate(found.fqe, found.episodes, extra), self.withheld.get("wdr"))
            return
        miss = interval(
            imitation.fqe - imitation.logged_returns,
            found.episodes,
            imitation.variance_between_copies + imitation.errors_left.value**2,
        )
        self.diagnostics["fqe_error_on_logged_policy"] = miss.value
        slack = _SLACK * max(found.return_std, abs(value - logged), 0.1 * abs(logged), 1e-9)
        rewards, span, problem = self.evidence.rewards, self.evidence.yardstick.span, None
        if not min(rewards.low, 0) * span - slack <= value <= max(rewards.high, 0) * span + slack:
            problem = f"it comes to {value:.4g}, which no sequence of the logged rewards gives."
        elif abs(left.value) > slack + 1.5 * left.half_width:
            problem = (
                f"it has not converged: Bellman errors worth {left.value:.3g} are left. "
                "Try more --fqe-updates, or a lower --gamma or --horizon."
            )
        elif abs(miss.value) > slack + 1.5 * miss.half_width:
            problem = f"it misses the logged policy's own return by {miss.value:.3g}."
        # A miss beyond chance on the one policy whose value is known is likely to recur.
        extra += max(abs(miss.value) - miss.half_width / 2, 0) ** 2 + self._shown_by_weights() ** 2
        extra += (_MISFIT * (value - logged)) ** 2
        self._enter("fqe", Estimate(found.fqe, found.episodes, extra, left.value), problem)

    def _shown_by_weights(self) -> float:
        """FQE's bias beyond chance, by each step's own weight, which may know more than Q does."""
        if not self.is_weighed:
            return 0
        terms = self.rows["discounted"] * (self.rows["ratio"] - 1) * self.rows["error"]
        mean, variance = mean_and_variance(self.totals(terms), self.units)
        return float(max(abs(mean) - 2 * variance**0.5, 0))

    def _enter(self, name: str, estimate: Estimate, problem: str | None) -> None:
        if problem or not estimate.interval().is_finite():
            self.withheld[name] = problem or "it rests on a single episode."
        else:
            self.estimates[name] = estimate


@dataclass(frozen=True)
class Weighing:
    """An arm as the deciding estimator sees it."""

    arm: Arm
    weights: np.ndarray
    matters: np.ndarray  # false on the one-step rows where both compared policies act alike

    @cached_property
    def scores(self) -> np.ndarray:
        """For each episode of the sample, a number whose mean is the policy's value."""
        rows = self.arm.rows
        return self.arm.totals(rows["v"] * rows["starts"] + self.weights * rows["error"])

    @cached_property
    def visits(self) -> np.ndarray:
        """The logged steps stand in for the policy's own, of which there may be more."""
        discounted = self.arm.rows["discounted"]
        longer = 1 if self.arm.evidence.yardstick.horizon == 1 else self.weights.sum()
        return np.asarray(discounted * self.matters * max(longer / discounted.sum(), 1))


def is_weighed(candidate: Candidate) -> bool:
    if candidate.is_random:
        return candidate.has_density
    return not isinstance(candidate.spec.actions, Continuous)
