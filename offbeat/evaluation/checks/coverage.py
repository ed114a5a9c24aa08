"""What the steps at which the log does not support the policy could add or take away."""

import numpy as np

from offbeat.errors import listing
from offbeat.evaluation.arms import Arm, Weighing
from offbeat.evaluation.checks.base import Check, share
from offbeat.evaluation.design.clustered import mean_and_variance


def possible_returns(arm: Arm) -> tuple[np.ndarray, np.ndarray]:
    """For each step, the worst and the best return that the log shows from there on."""
    rows, rewards, horizon = arm.rows, arm.evidence.rewards, arm.evidence.yardstick.horizon
    discounted = rows["discounted"] * rows["raw_reward"]
    before = np.cumsum(discounted) - discounted
    before -= before[rows["starts"]][arm.episode]
    is_seen = rows["discounted"] > 1e-6  # later steps count for nothing, and would be all rounding
    to_go = (arm.totals(discounted)[arm.episode] - before)[is_seen] / rows["discounted"][is_seen]
    low, high = np.full(horizon, rewards.low), np.full(horizon, rewards.high)
    np.minimum.at(low, rows["step"][is_seen], to_go)
    np.maximum.at(high, rows["step"][is_seen], to_go)
    return low, high


def unsupported_margins(weighing: Weighing) -> tuple[np.ndarray, np.ndarray]:
    """For each episode, how much lower and higher its return could be, after such a step."""
    arm, rows = weighing.arm, weighing.arm.rows
    flagged = rows["unsupported"] & weighing.matters
    count = np.cumsum(flagged)
    is_first = flagged & (count - (count - flagged)[rows["starts"]][arm.episode] == 1)
    low, high = (each[rows["step"]] for each in possible_returns(arm))
    expected = rows["q"] + rows["error"]
    # The policy may come to such steps more often than the log does.
    met = np.sum(rows["discounted"] * flagged)
    oftener = (
        np.clip(weighing.weights @ flagged / met, 1, len(arm.units) / is_first.sum()) if met else 1
    )
    reach = oftener * rows["discounted"] * is_first
    return arm.totals(reach * (expected - low).clip(0)), arm.totals(
        reach * (high - expected).clip(0)
    )


def support(weighing: Weighing) -> Check:
    arm, rows = weighing.arm, weighing.arm.rows
    if not (rows["unsupported"] & weighing.matters).any():
        message = "Wherever the policy acts, the log has tried its action in similar situations."
        return Check("support", "passed", message)
    (below, lower), (above, upper) = (
        mean_and_variance(each, arm.units) for each in unsupported_margins(weighing)
    )
    steps = share(float(np.mean(rows["unsupported"] & weighing.matters)))
    message = f"At {steps} of the steps, the policy takes an action that the log hardly ever takes"
    if arm.support.propensities.source == "rule" or (rows["log_propensity"] > -1e-6).all():
        message = f"The logged actions follow a fixed rule. {message}"
    if "mask" in rows:
        message += ", or that was not on offer,"
    message += (
        " in such a situation. Their results are counted as anything from the worst to the best "
        "in the log."
    )
    advice = (
        "Try the policy's actions on a random share of those situations, and log the propensities. "
        "Or keep the policy to the logged action there."
    )
    # Scaled to all the episodes, of which these may be a sample.
    spread = min(lower, upper) * len(arm.units) / arm.found.episodes
    return Check("support", "warning", message, advice, (), below, above, spread)


def limits(arm: Arm) -> Check | None:
    """A single decision has no step before it, so only a column can say what a change is from."""
    observed = {field.name for field in arm.evidence.data.spec.observations.fields}
    known = observed.union(arm.evidence.scored[0].kept)
    lacking = [name for name in arm.candidate.previous_columns if name not in known]
    if not (lacking and arm.evidence.is_one_step):
        return None
    message = (
        "The policy has a max_change, but the log does not say what each decision's previous "
        "action was. So these figures are for the policy without that limit."
    )
    return Check("limits", "failed", message, f"Give the log the column {listing(lacking)}.")
