"""One policy's off-policy estimates, each with its interval or withheld, and their verdict."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from offbeat.core.spaces import Continuous
from offbeat.errors import InputError
from offbeat.evaluation.candidates import Candidate
from offbeat.evaluation.evidence import Evidence, ReturnDefinition
from offbeat.evaluation.findings import Findings
from offbeat.evaluation.fitting import BehaviourModel, ImitatedRows, ModelRows
from offbeat.evaluation.importance import ESTIMATORS, Interval, interval

Verdict = Literal["better", "worse", "cannot_tell"]

MOST_UNSUPPORTED = 0.1
_FEWEST_EPISODES = 2
_FEWEST_EFFECTIVE = 50  # episodes; or half of all, if there are few
_WEIGHT_SLACK = 0.05
_SLACK = 0.25  # of the scale of returns, for FQE's diagnostics
_FEWEST_FOR_A_VERDICT = 10  # episodes
_NAMES = {"fqe": "Fitted Q evaluation", "wdr": "The weighted doubly robust estimator"}


@dataclass
class Estimates:
    yardstick: ReturnDefinition
    episodes: int
    logged: Interval
    values: dict[str, Interval] = field(default_factory=dict)
    gains: dict[str, Interval] = field(default_factory=dict)  # on `logged`, episode by episode
    withheld: dict[str, str] = field(default_factory=dict)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {
            **asdict(self.yardstick),
            "episodes": self.episodes,
            "logged": asdict(self.logged),
            "estimates": {
                name: asdict(value) | {"gain": asdict(self.gains[name])}
                for name, value in self.values.items()
            },
            "withheld": self.withheld,
            "diagnostics": self.diagnostics,
            "warnings": self.warnings,
        }


def score(
    evidence: Evidence, candidate: Candidate, updates: int | None, seed: int
) -> Interval | None:
    """FQE's estimate with only its fitting error, which differs by policy. None if it diverged."""
    count_episodes(evidence)
    rows = ModelRows(evidence, candidate, candidate.history)
    found = Findings(evidence, rows, updates=updates, seed=seed)
    if not (found.values and np.isfinite(value := float(found.fqe[0]))):
        return None
    reach = float(np.hypot(found.errors_left.half_width, 2 * found.variance_between_copies**0.5))
    return Interval(value, value - reach, value + reach)


def estimate(
    evidence: Evidence, candidate: Candidate, updates: int | None = None, seed: int = 0
) -> Estimates:
    """`updates` are FQE's."""
    lacking = count_episodes(evidence)[1]
    space, logged = evidence.data.spec.actions, not lacking
    weigh = candidate.is_random or not isinstance(space, Continuous)
    behaviour = BehaviourModel(evidence, candidate.history, seed)
    rows = ModelRows(evidence, candidate, candidate.history)
    found = Findings(
        evidence, rows, updates=updates, seed=seed, behaviour=behaviour, weigh=weigh, logged=logged
    )
    baseline = interval(found.logged_returns, found.episodes)
    result = Estimates(evidence.yardstick, found.episodes, baseline, warnings=[*evidence.warnings])
    result.diagnostics["unsupported_share"] = found.unsupported_share
    _add_importance(result, found, logged)
    if weigh and lacking:
        some = "none" if lacking == found.rows else f"no usable one in {lacking:,} rows"
        result.warnings.append(
            f"Propensities come from a fitted model, since the log has {some}. "
            "The intervals leave out what that model gets wrong."
        )
    recovered = Findings(evidence, ImitatedRows(evidence, behaviour), updates=updates, seed=seed)
    _add_fqe(result, found, recovered, _possible_returns(evidence))
    return result


def count_episodes(evidence: Evidence) -> tuple[int, int]:
    """The whole episodes, and their rows that lack a usable propensity."""
    episodes = lacking = 0
    for rows in evidence.episodes(ModelRows(evidence, None, 1).scored):
        episodes += int(rows["starts"].sum())
        known = np.isfinite(rows["log_propensity"]).sum() if "log_propensity" in rows else 0
        lacking += len(rows["step"]) - int(known)
    if episodes < _FEWEST_EPISODES:
        raise InputError(
            f"{evidence.data.manifests[0].name}: {episodes} whole episodes are too few to judge a "
            "policy on. Give more data, hold more out, or lower --horizon."
        )
    return episodes, lacking


def _add_importance(result: Estimates, found: Findings, logged: bool) -> None:
    if not (sums := found.importance):
        reason = "a greedy policy almost never repeats a logged continuous action exactly."
        result.withheld |= dict.fromkeys(ESTIMATORS, reason)
        return
    size = sums.effective_size
    weight = interval(sums.mean_weight(found.counts), size)
    result.diagnostics |= {
        "propensities": "logged" if logged else "fitted",
        "effective_sample_size": size,
        "mean_weight": weight.value if np.isfinite(weight.value) else None,
    }
    problem = None
    if size < min(_FEWEST_EFFECTIVE, found.episodes / 2):
        problem = f"the effective sample size is only {size:.1f} of {found.episodes:,} episodes."
    elif not abs(weight.value - 1) <= max(2 * weight.half_width, _WEIGHT_SLACK):
        problem = (
            f"the weights average {weight.value:.3g} and not 1: the propensities are wrong, or the "
            "policy takes actions that the logged one never does."
        )
    elif not logged:
        problem = _lack_of_support(found)
    estimates = sums.estimates(found.counts)
    for name, values in estimates.items():
        lack_of_q = "FQE diverged." if name.endswith("dr") and not found.values else None
        # Weights that fall short of 1 lack their rare large ones, and then their spread does too.
        # The distance from the weighted form is the error that this is known to cause.
        distance = values[0] - estimates.get(f"w{name}", values)[0]
        _enter(result, found, name, values, size - 1, problem or lack_of_q, distance**2)


def _add_fqe(
    result: Estimates, found: Findings, recovered: Findings, possible: tuple[float, float]
) -> None:
    if not (found.values and recovered.values):
        result.withheld["fqe"] = "it diverged."
        return
    value, left = found.fqe[0], found.errors_left
    miss = interval(
        recovered.fqe - recovered.logged_returns,
        found.episodes,
        recovered.variance_between_copies + recovered.errors_left.value**2,
    )
    gain = abs(value - result.logged.value)
    slack = _SLACK * max(found.return_std, gain, 0.1 * abs(result.logged.value), 1e-9)
    result.diagnostics |= {
        "fqe_bellman_error_left": left.value,
        "fqe_error_on_logged_policy": miss.value,
    }
    problem = _lack_of_support(found)
    if problem is None and not possible[0] - slack <= value <= possible[1] + slack:
        problem = f"it comes to {value:.4g}, which no sequence of the logged rewards gives."
    elif problem is None and abs(left.value) > slack + 1.5 * left.half_width:
        problem = (
            f"it has not converged: Bellman errors worth {left.value:.3g} are left. "
            "Try more --fqe-updates, or a lower --gamma or --horizon."
        )
    elif problem is None and abs(miss.value) > slack + 1.5 * miss.half_width:
        problem = f"it misses the logged policy's own return by {miss.value:.3g}."
    # A miss beyond chance on the one policy whose value is known is likely to recur.
    unexplained = max(abs(miss.value) - miss.half_width / 2, 0)
    extra = found.variance_between_copies + left.value**2 + unexplained**2
    _enter(result, found, "fqe", found.fqe, found.episodes, problem, extra)


def _enter(
    result: Estimates,
    found: Findings,
    name: str,
    values: np.ndarray,
    freedom: float,
    problem: str | None,
    extra_variance: float = 0,
) -> None:
    value = interval(values, freedom, extra_variance)
    if problem or not value.is_finite():
        result.withheld[name] = problem or "it rests on a single episode."
        return
    result.values[name] = value
    result.gains[name] = interval(values - found.logged_returns, freedom, extra_variance)


def _lack_of_support(found: Findings) -> str | None:
    if found.unsupported_share <= MOST_UNSUPPORTED:
        return None
    return f"the log does not support {found.unsupported_share:.0%} of the policy's actions."


def _possible_returns(evidence: Evidence) -> tuple[float, float]:
    rewards = [manifest.statistics.reward for manifest in evidence.data.manifests]
    low, high = min(each.low[0] for each in rewards), max(each.high[0] for each in rewards)
    return min(low, 0) * evidence.yardstick.span, max(high, 0) * evidence.yardstick.span


def judge(found: Estimates) -> tuple[Verdict, list[str]]:
    """One estimator decides, chosen without a look at which way it points. Others can only veto."""
    unsupported = found.diagnostics["unsupported_share"]
    if unsupported > MOST_UNSUPPORTED:
        return "cannot_tell", [
            f"{unsupported:.0%} of the policy's actions are ones that the log hardly ever takes in "
            "such a state, so the log cannot show what they lead to."
        ]
    if found.episodes < _FEWEST_FOR_A_VERDICT:
        return "cannot_tell", [f"There are only {found.episodes} episodes to judge by."]
    if not (name := _decider(found)):
        withheld = [f"{_NAMES[name]} is withheld: {found.withheld[name]}" for name in _NAMES]
        return "cannot_tell", withheld
    value, gain = found.values[name].value, found.gains[name]
    reasons = [
        f"{_NAMES[name]} puts the policy's {found.yardstick} at {value:.4g}, against "
        f"{found.logged.value:.4g} in the {found.episodes:,} logged episodes.",
        f"With 95% confidence the gain is from {gain.low:.3g} to {gain.high:.3g}.",
    ]
    rounding = 1e-6 * max(abs(value), abs(found.logged.value))
    sign = (gain.low > rounding) - (gain.high < -rounding)
    if not sign:
        return "cannot_tell", [*reasons, "That includes 0. More logged episodes would narrow it."]
    for other, own in found.gains.items():
        # Plain importance sampling also moves with the chance error in its weights' sum.
        if other.startswith(("w", "fqe")) and max(sign * own.low, sign * own.high) < 0:
            return "cannot_tell", [*reasons, f"But the estimator {other} finds the opposite."]
    return "better" if sign > 0 else "worse", reasons


def _decider(found: Estimates) -> str | None:
    """Logged propensities need no model to be right, and so count unless they are far noisier."""
    widths = {name: found.gains[name].half_width for name in _NAMES if name in found.gains}
    if "wdr" in widths and found.diagnostics["propensities"] == "logged":
        widths["wdr"] /= 2
    return min(widths, key=widths.__getitem__, default=None)
