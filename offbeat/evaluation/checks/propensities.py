"""Whether the propensities fit the actions that were logged."""

import numpy as np

from offbeat.core.spaces import Continuous, choices_of
from offbeat.errors import printable
from offbeat.evaluation.arms import EVERY_ESTIMATOR, Arm
from offbeat.evaluation.checks.base import FALSE_ALARMS, Check
from offbeat.evaluation.checks.history import earlier
from offbeat.evaluation.design.clustered import imbalances
from offbeat.evaluation.support import is_same
from offbeat.evaluation.trees.boosting import Design, Table
from offbeat.evaluation.trees.models import acted, observed

# What rounding, or a model's own error, can account for: in a step's mean weight or the balance of
# a standard score, and in the mean weight of a whole episode.
_SLACK = {"logged": (0.02, 0.05), "fitted": (0.1, 0.25)}
_MOST_FEATURES = 500
_MEND_THE_COLUMN = (
    "Look for rows that were lost, repeated, overridden or joined wrongly, and for actions that "
    "were not on offer, which --column mask=NAME or a list of candidates declares."
)
_DO_WITHOUT_IT = (
    " If the column is merely out of date, do without it: pass --column propensity= with no name."
)
_ADD_TO_THE_STATE = (
    "The logging policy probably went by more than the observations hold. Add that to them, train "
    "with a history of earlier steps (--set prelearner.history=4), or log the propensities."
)


def propensities(arm: Arm, is_flattered: bool) -> Check | None:
    """A policy that `is_flattered` trained on the scored rows, and may recall their actions."""
    known = arm.support.propensities
    if known.source == "rule":
        return None
    if known.knows_more and (doubt := _what_the_column_knows(arm)):
        return doubt
    if not arm.is_weighed:
        return None
    is_logged = known.source == "logged"
    if problem := _problem(arm):
        if is_flattered:
            message = (
                "The policy may know the judged actions by heart, since it trained on them. "
                f"Otherwise the propensities are wrong: {problem}."
            )
            advice = "Train with --holdout, or judge on another log."
            return Check("propensities", "failed", message, advice, EVERY_ESTIMATOR)
        whose = "The logged propensities are wrong" if is_logged else "The fitted propensities fail"
        advice = _MEND_THE_COLUMN if is_logged else _ADD_TO_THE_STATE
        advice += _DO_WITHOUT_IT if is_logged and not known.knows_more else ""
        return Check("propensities", "failed", f"{whose}: {problem}.", advice, EVERY_ESTIMATOR)
    if known.chance_of is not None:
        label = choices_of(arm.evidence.data.spec.actions)[0].labels[known.chance_of]
        message = (
            f"The propensity column holds the chance of the action {printable(str(label))} on "
            "every row, and not that of the action taken. Read so, it fits the logged actions."
        )
        return Check("propensities", "warning", message)
    whose = "The logged propensities" if is_logged else "Propensities from a fitted model"
    return Check("propensities", "passed", f"{whose} fit the actions that were taken.")


def goes_with_action(arm: Arm, rows: np.ndarray) -> bool:
    """Whether the actions on those rows differ from what their propensities lead one to expect."""
    if not isinstance(arm.evidence.data.spec.actions, Continuous):
        return bool(_balance(arm, np.ones((len(rows), 1)), rows)[1].any())
    surprises, none = arm.surprises[rows], np.zeros(rows.sum())
    shifts, chances = imbalances(none + 1, surprises, arm.rows["unit"][rows], none)
    return bool(((chances < FALSE_ALARMS) & (np.abs(shifts) > _SLACK["fitted"][0])).any())


def _balance(arm: Arm, features: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far weighting moves each feature's mean on those rows, and whether that is too far.

    With right propensities, a step's weight averages 1 whatever came before the action.
    """
    known, follows = arm.support.propensities, arm.rows["follows_log"]
    if isinstance(arm.evidence.data.spec.actions, Continuous) or known.source == "rule":
        return np.zeros(features.shape[1]), np.zeros(features.shape[1], bool)
    propensity = np.exp(arm.rows["log_propensity"]).clip(1e-12)
    weight = np.where(follows, 1, is_same(arm.rows) / propensity)
    variances = np.where(follows, 0, 1 / arm.true_chance.clip(propensity.min(), 1) - 1)
    shifts, chances = imbalances(
        weight[rows] - 1, features[rows], arm.rows["unit"][rows], variances[rows]
    )
    return shifts, (chances < FALSE_ALARMS) & (np.abs(shifts) > _SLACK[known.source][0])


def _what_the_column_knows(arm: Arm) -> Check | None:
    """For logged propensities that predict the actions better than any model, but go unused."""
    known, rows = arm.support.propensities, arm.rows
    message = (
        "The logged propensities show that the actions went by more than the observations hold"
    )
    if known.source == "fitted":
        advice = "Supply the missing ones or, if they are missing at random, leave those rows out."
        message += ", but too many rows lack one."
        return Check("propensities", "failed", message, advice, EVERY_ESTIMATOR)
    if rows["action"].dtype.kind != "f":
        return None
    # Weighted by this, the actions are as if drawn by the observation alone.
    weight = np.exp((known.model.log_propensity(rows) - rows["log_propensity"]).clip(max=3))
    terms = (weight / weight.mean() - 1) * rows["error"] / max(rows["error"].std(), 1e-12)
    shifts, chances = imbalances(terms, arm.surprises, rows["unit"], 0 * terms)
    if not ((chances < FALSE_ALARMS) & (np.abs(shifts) > _SLACK["fitted"][0])).any():
        return None
    advice = "Add what the logging policy went by to the observations."
    return Check(
        "propensities", "failed", f"{message}, and that bears on the reward.", advice, ("fqe",)
    )


def _problem(arm: Arm) -> str | None:
    rows, spec, known = arm.rows, arm.evidence.data.spec, arm.support.propensities
    parts = [acted(rows, "own_action", spec, "the policy's action"), observed(rows, spec)]
    if known.source == "logged" and arm.evidence.yardstick.horizon > 1:
        parts.insert(1, Table.of("the previous reward", earlier(rows, rows["raw_reward"], 1)))
    table = Table.joined(parts)
    design = Design(table)
    features = np.column_stack([np.ones(len(table.values)), design(table)[:, :_MOST_FEATURES]])
    shifts, is_off = _balance(arm, features, np.ones(len(features), bool))
    if is_off[0]:
        how = "more" if shifts[0] > 0 else "less"
        return (
            f"a step's weight averages {1 + shifts[0]:.3g} and not 1, so the log takes the "
            f"policy's action {how} often than they say"
        )
    if is_off.any():
        name = table.names[design.sources[np.argmax(np.abs(shifts * is_off)) - 1]]
        return f"weighting by them leaves {printable(name)} out of balance"
    if known.is_outdone:
        return "the observations predict the logged actions better than they do"
    # Heavy tails put a sample's mean weight below 1, and hardly ever above. A model's own noise
    # does lift each step's weight a little, which adds up over an episode.
    weight, slack, expected = arm.mean_weight, _SLACK[known.source][1], 1.0
    if known.source == "fitted":
        expected = max(rows["ratio"].mean(), 1) ** np.mean(arm.totals(np.ones(len(arm.episode))))
    if weight and weight.value - expected > max(2 * weight.half_width, slack * expected):
        return f"an episode's weight averages {weight.value:.3g} and not 1"
    return None
