"""Whether there are enough episodes, and whether the log follows them to their ends."""

import numpy as np

from offbeat.errors import printable
from offbeat.evaluation.arms import EVERY_ESTIMATOR, Arm
from offbeat.evaluation.checks.base import FALSE_ALARMS, Check, share
from offbeat.evaluation.design.blocks import KEPT
from offbeat.evaluation.design.clustered import imbalances
from offbeat.evaluation.evidence import Evidence
from offbeat.evaluation.trees.boosting import Design, Table
from offbeat.evaluation.trees.models import acted, observed

FEWEST_UNITS = 10
_FEW_CUT = 0.01  # of the episodes
_LITTLE_LEFT = 0.1  # of the steps, or of the episodes that would go on
_AT_THE_END, _LAST_PART = 0.95, 0.05  # of the cut-offs, and of the log's time


def size(evidence: Evidence) -> Check:
    survey, column = evidence.survey, evidence.group_column
    counted = f"{survey.episodes:,} episodes"
    counted += f" in {survey.units:,} groups by {printable(column)}" if column else ""
    if survey.units >= FEWEST_UNITS:
        return Check("size", "passed", f"There are {counted} to judge by.")
    advice = f"A verdict needs at least {FEWEST_UNITS}. Log more, or hold more out."
    if evidence.scored[0].grouping:
        advice += " If those episodes are independent after all, pass --assume independence."
    if evidence.yardstick.horizon > 1 and not column:
        advice += " If the episodes have no natural ends, judge their stretches with --horizon H."
    return Check("size", "failed", f"There are only {counted} to judge by.", advice)


def horizon(evidence: Evidence) -> Check | None:
    steps, gamma = evidence.yardstick.horizon, evidence.yardstick.gamma
    if not (short := evidence.shortfall):
        return None
    message = (
        f"Episodes can last {short.steps:,} steps, but the log follows too few beyond step "
        f"{steps:,}, where {share(short.share_going_on)} are still going. What the policy does to "
        "later rewards is not counted."
    )
    if min(1 - steps / short.steps, short.share_going_on * gamma**steps) < _LITTLE_LEFT:
        return Check("horizon", "passed", message)
    advice = (
        f"Export a longer period or, if the first {steps:,} steps are what matters, "
        f"pass --horizon {steps}."
    )
    return Check("horizon", "failed" if short.is_time_limit else "warning", message, advice)


def cut_offs(arm: Arm) -> Check | None:
    """Episodes that go on stand in for those cut off, which is fair only if they are alike."""
    evidence, rows, survey = arm.evidence, arm.rows, arm.evidence.survey
    if evidence.scored[0].segment or not rows["is_cut"].any():
        return None
    cut = f"{survey.cut:,} of the {survey.episodes:,} episodes were cut off before the horizon"
    allowed_for = "Episodes that were followed for longer stand in for the rest of them."
    if survey.cut <= _FEW_CUT * survey.episodes:
        return Check("cut_offs", "passed", f"{cut}. {allowed_for}")
    if _are_at_the_logs_end(evidence):
        return Check("cut_offs", "passed", f"{cut}, where the log ends. {allowed_for}")
    going = ~rows["terminated"] & (rows["step"] < evidence.yardstick.horizon - 1)
    step, spec = rows["step"][going], evidence.data.spec
    parts = acted(rows, "action", spec), Table.of("the reward", rows["raw_reward"])
    table = Table.joined([*parts, observed(rows, spec)]).take(going)
    design = Design(table)
    hazard = (np.bincount(step, rows["is_cut"][going]) / np.maximum(np.bincount(step), 1))[step]
    surprise, variances = rows["is_cut"][going] - hazard, hazard * (1 - hazard)
    chances = imbalances(surprise, design(table), rows["unit"][going], variances)[1]
    if chances.min() > FALSE_ALARMS:
        return Check("cut_offs", "passed", f"{cut}, seemingly at random. {allowed_for}")
    causes = [table.names[at] for at in design.sources[np.argsort(chances, kind="stable")]]
    return Check(
        "cut_offs",
        "failed",
        f"{cut}, and the cut-offs depend on {printable(causes[0])}. So they may be real ends, such "
        "as a customer leaving, which a policy can cause.",
        "If an episode that stops short has ended for good, pass --episode-end terminated. If only "
        "some have, mark those with --column terminated=NAME.",
        EVERY_ESTIMATOR,
    )


def _are_at_the_logs_end(evidence: Evidence) -> bool:
    if (times := evidence.side.get(f"{KEPT}{evidence.data.manifests[0].time_column}")) is None:
        return False
    if len(known := times[np.isfinite(times)]) == 0 or not np.ptp(known):
        return False
    late = known.max() - _LAST_PART * np.ptp(known)
    return bool(np.mean(times[evidence.side["is_cut"]] >= late) >= _AT_THE_END)
