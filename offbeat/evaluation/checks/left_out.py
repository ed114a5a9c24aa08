"""Whether a column that is no observation predicts both the action and its outcome.

A cause of the action and a result of it look the same, and only the user can tell which it is.
"""

import re
from collections.abc import Collection, Iterator
from functools import partial

import numpy as np
import pandas as pd

from offbeat.datasets.columns.keeping import ROW
from offbeat.datasets.roles import is_row_number, partners_of, plain
from offbeat.errors import listing, printable
from offbeat.evaluation.arms import EVERY_ESTIMATOR, Arm, Weighing
from offbeat.evaluation.checks.base import UNSEEN_BIAS, Check
from offbeat.evaluation.checks.predicting import Omitted, Shift
from offbeat.evaluation.design.blocks import KEPT
from offbeat.evaluation.design.clustered import mean_and_variance, numbered
from offbeat.evaluation.design.offered import labels
from offbeat.evaluation.design.units import action_as_number
from offbeat.evaluation.trees.boosting import Table

_RESULT = re.compile(
    r"((is|was|did|has|raw|total)_)?(reward|return|outcome|revenue|profit|click|clicked|"
    r"converted|conversion|purchased|bought|success)|predicted_(action|top|scores)"
)
_FILE = "the file that a row is in"


def left_out(weighing: Weighing, results: Collection[str]) -> Check | None:
    """`results` are columns that the user has named as outcomes, which follow the action."""
    arm, manifest = weighing.arm, weighing.arm.evidence.data.manifests[0]
    unused = {*manifest.ignored_columns, manifest.time_column}
    names = [name for name in manifest.kept if {name, name.partition(".")[0]} & unused]
    later = {*results, *partners_of(manifest.columns.get("obs", ()), names).values()}
    following = [name for name in names if name in later or _RESULT.fullmatch(plain(name))]
    tables = dict(_tables(arm, [name for name in names if name not in following]))
    harmless = _untested(arm, names, [] if _is_overruled(arm) else following)
    if not tables or arm.support.propensities.source == "rule":
        return harmless
    if not (test := Omitted(arm)).is_testable:
        return Check("left_out", "not_tested", f"There are too few rows to test {listing(tables)}.")
    if action := test.action(extra := Table.joined(list(tables.values()))):
        outcome = test.outcome(extra)
        shifts = [test.reweighted(action, weighing.visits)]
        shifts += [test.modelled(outcome, extra, weighing.visits)] if outcome.gain else []
        name = max(tables, key=action.reliance)
        if not _is_overruled(arm) and name != arm.evidence.group_column and test.rules_out(action):
            message = (
                f"For some values of {printable(name)}, which is no observation, the log hardly "
                "ever takes the policy's action. So it cannot show what that action does there."
            )
            return Check("left_out", "failed", message, _advice(name), EVERY_ESTIMATOR)
        if outcome.gain or shifts[0].of():
            name = max(tables, key=lambda each: action.reliance(each) * outcome.reliance(each))
            return _confounder(weighing, name, shifts)
    message = f"No unused column predicts both the action and its outcome: {listing(tables)}."
    return harmless or Check("left_out", "passed", message)


def _untested(arm: Arm, kept: list[str], following: list[str]) -> Check | None:
    if following:
        message = f"These columns follow the action, and do not sway it: {listing(following)}."
        return Check("left_out", "assumed", message)
    known, ignored = (
        {*kept, *(name.partition(".")[0] for name in kept)},
        arm.evidence.data.manifests[0].ignored_columns,
    )
    if lost := [name for name in ignored if name not in known and not is_row_number(name)]:
        message = (
            f"These columns were not examined, and may have swayed the actions: {listing(lost)}."
        )
        return Check("left_out", "not_tested", message)
    return None


def _tables(arm: Arm, names: list[str]) -> Iterator[tuple[str, Table]]:
    evidence, side = arm.evidence, arm.evidence.side
    group, action = (
        evidence.group_column,
        numbered(labels(arm.rows, "action").reshape(len(arm.episode), -1)[:, 0]),
    )
    for name in names:
        codes = pd.factorize(side[KEPT + name])[0]
        is_alias = len(np.unique(action * (codes.max() + 2) + codes)) == action.max() + 1
        if name != group and not (is_alias and arm.rows["action"].dtype.kind != "f"):
            yield name, Table.of(name, side[KEPT + name])
    if group:  # a model that never saw a unit learns nothing from its id, unless that is a number
        own = side.get(KEPT + group, np.zeros(0, object))
        parts = [_habit_of_unit(arm), *([own] if own.dtype != object else [])]
        yield group, Table.of(group, np.column_stack(parts))
    if sum(manifest.files for manifest in evidence.data.manifests) > 1:
        yield _FILE, Table.of(_FILE, np.column_stack([side[KEPT + ROW], side["log"]]))


def _is_overruled(arm: Arm) -> bool:
    """Only propensities that are used and tested can vouch for the actions."""
    return arm.support.propensities.source == "logged" and arm.rows["action"].dtype.kind != "f"


def _confounder(weighing: Weighing, name: str, shifts: list[Shift]) -> Check:
    arm, shift = weighing.arm, max((each.of() for each in shifts), key=abs)
    what = name.capitalize() if name == _FILE else f"The column {printable(name)}"
    message = (
        f"{what}, which is no observation, predicts both the action and its outcome. "
        f"Allowing for it moves the policy's value by {shift:+.3g}"
    )
    within = partial(_margins, shifts, UNSEEN_BIAS)
    ending = ", and a cause that it only hints at may move it further."
    if _is_overruled(arm):
        # Allowing for a result takes away the effect that goes through it, and seldom reverses it.
        gain, variance = mean_and_variance(weighing.scores - arm.logged_returns, arm.units)
        if np.sign(gain) * (gain + shift) >= -2 * variance**0.5:
            ending = (
                ". But the logged propensities hold, so it is taken for a result of the action."
            )
            return Check("left_out", "warning", message + ending, _advice(name))
        within = partial(_margins, shifts, 1)
        ending = ", which reverses the gain, as if the logged propensities had been overridden."
    below, above = within(None)
    return Check(
        "left_out", "warning", message + ending, _advice(name), (), below, above, 0, within
    )


def _margins(shifts: list[Shift], times: float, members: np.ndarray | None) -> tuple[float, float]:
    found = [0, *(each.of(members) for each in shifts)]
    return -times * min(found), times * max(found)


def _advice(name: str) -> str:
    if name == _FILE:
        return "Judge each file alone, or observe a column that says how they differ."
    name = printable(name)
    return (
        f"If {name} was known before the action, add it to the observations with --column obs=. "
        f"If it is a result of the action, say so with --outcome {name}, or --assume left_out."
    )


def _habit_of_unit(arm: Arm) -> np.ndarray:
    """For each row, the mean action in its unit's other episodes."""
    action, unit = action_as_number(labels(arm.rows, "action")), numbered(arm.units)
    own = np.array([arm.totals(action), arm.totals(np.ones(len(action)))])
    sums, counts = (np.bincount(unit, each)[unit] - each for each in own)
    return np.asarray((sums / np.where(counts, counts, np.nan))[arm.episode])
