"""Whether something that the observations omit predicts both the action and its outcome."""

import re
from collections.abc import Collection

import numpy as np

from offbeat.datasets.roles import plain
from offbeat.errors import listing, printable
from offbeat.evaluation.arms import EVERY_ESTIMATOR, Arm, Weighing
from offbeat.evaluation.checks.base import Check, Status
from offbeat.evaluation.checks.predicting import Omitted
from offbeat.evaluation.design.blocks import KEPT, Columns
from offbeat.evaluation.design.clustered import mean_and_variance, numbered
from offbeat.evaluation.design.units import action_as_number
from offbeat.evaluation.trees.boosting import Table
from offbeat.evaluation.trees.models import acted

# A column seldom measures a hidden cause in full, so the bias may be a multiple of what it shows.
_UNSEEN_BIAS = 4
_RESULT = re.compile(
    r"(?!.*(^|_)(prev|previous|prior|past|last|avg|mean|expected|predicted|ever)(_|$))(.*_)?"
    r"(rewards?|outcome|revenue|profit|click|clicked|converted|conversion|purchased|bought|"
    r"success)|next_.+"
)


def earlier(rows: Columns, values: np.ndarray, steps: int) -> np.ndarray:
    """The values so many steps before, or NaN where the episode had not begun."""
    before = np.roll(values.astype(np.float64), steps, axis=0)
    before[rows["step"] < steps] = np.nan
    return before


def history(arm: Arm) -> Check | None:
    rows, spec = arm.rows, arm.evidence.data.spec
    if not rows["step"].any() or arm.support.propensities.source == "rule":
        return None
    if not (test := Omitted(arm)).is_testable:
        return Check("history", "not_tested", "There are too few steps to test earlier ones.")
    advice = (
        "Add what is missing to the observations, or train with a longer history, as in "
        f"--set prelearner.history={max(4, 2 * arm.candidate.history)}."
    )
    actions = _earlier_actions(rows, acted(rows["action"], spec))
    seen = np.column_stack([rows["obs"][:, -spec.observations.size :], rows["raw_reward"]])
    past = [
        Table.of("earlier steps", each) for each in (earlier(rows, seen, 1), _so_far(rows, seen))
    ]
    is_logged = arm.support.propensities.source == "logged"
    action = test.action(everything := Table.joined([actions, *past]))
    if action and (test.reweighted(action, rows["discounted"]) or test.outcome(everything).gain):
        message = (
            "Earlier steps predict both the logged action and its outcome, so the observation "
            "does not hold all that the logging policy went by."
        )
        return Check(
            "history", "failed", message, advice, ("fqe",) if is_logged else EVERY_ESTIMATOR
        )
    if action and not is_logged and test.rules_out(action):
        message = (
            "Earlier steps predict the logged action, so the observation does not hold all that "
            "the logging policy went by. After some of them the log hardly ever takes the policy's "
            "action, and so cannot show that what is missing does not matter."
        )
        return Check("history", "failed", message, advice, EVERY_ESTIMATOR)
    if test.outcome(actions).gain:
        message = (
            "Earlier actions affect a step's outcome in a way that its observation does not show, "
            "which a model of single steps would miss."
        )
        return Check("history", "failed", message, advice, ("fqe",))
    message = "Given the observation, earlier steps do not predict both action and outcome."
    return Check("history", "passed", message)


def left_out(weighing: Weighing, results: Collection[str]) -> Check | None:
    """`results` are columns that the user has named as outcomes, which follow the action."""
    arm, evidence = weighing.arm, weighing.arm.evidence
    manifest = evidence.data.manifests[0]
    unused = [name for name in manifest.ignored_columns if name not in results]
    if unused and not manifest.kept:
        message = f"The columns that play no role were not examined: {listing(unused)}."
        return Check("left_out", "not_tested", message)
    candidates = {*unused, manifest.time_column} - {*results}
    names = [n for n in manifest.kept if {n, n.partition(".")[0]} & candidates and n not in results]
    following = [name for name in names if _RESULT.fullmatch(plain(name))]
    tables = {name: Table.of(name, evidence.side[KEPT + name]) for name in names}
    tables = {name: table for name, table in tables.items() if name not in following}
    if group := evidence.group_column:  # a model that never saw a unit learns nothing from its id
        own = [tables[group]] if group in tables and not tables[group].categories else []
        tables[group] = Table.joined([*own, Table.of(group, _habit_of_unit(arm))])
    aside = f"By their names, these are taken to follow the action: {listing(following)}."
    harmless: Status = "assumed" if following else "passed"
    if not tables or arm.support.propensities.source == "rule":
        return Check("left_out", harmless, aside) if following else None
    if not (test := Omitted(arm)).is_testable:
        return Check("left_out", "not_tested", f"There are too few rows to test {listing(tables)}.")
    extra, shifts = Table.joined(list(tables.values())), []
    if action := test.action(extra):
        outcome = test.outcome(extra)
        shifts = [test.shift(outcome, extra, weighing.visits)] if outcome.gain else []
        shifts += filter(None, [test.reweighted(action, weighing.visits)])
    if not (action and shifts):
        message = f"No unused column predicts both the action and its outcome: {listing(tables)}."
        return Check("left_out", harmless, aside if following else message)
    name = max(tables, key=lambda each: action.reliance(each) * outcome.reliance(each))
    return _confounder(weighing, printable(name), shifts)


def _confounder(weighing: Weighing, name: str, shifts: list[float]) -> Check:
    """A cause of the action and a result of it look the same, and only the user can tell which."""
    arm, shift = weighing.arm, max(shifts, key=abs)
    message = (
        f"The column {name}, which is no observation, predicts both the action and its outcome. "
        f"Allowing for it moves the policy's value by {shift:+.3g}"
    )
    advice = (
        f"If {name} was known before the action, add it to the observations with --column obs=. "
        f"If it is a result of the action, say so with --outcome {name}, or --assume left_out."
    )
    if arm.support.propensities.source != "logged":
        below, above = (_UNSEEN_BIAS * max(0, *(side * s for s in shifts)) for side in (-1, 1))
        message += ", and a cause that it only hints at may move it further."
        return Check("left_out", "warning", message, advice, below=below, above=above)
    # Allowing for a result takes away the effect that goes through it, and seldom reverses that.
    gain, variance = mean_and_variance(weighing.scores - arm.logged_returns, arm.units)
    if np.sign(gain) * (gain + shift) < -2 * variance**0.5:
        message += ", which reverses the gain, as if the logged propensities had been overridden."
        return Check("left_out", "warning", message, advice, (), max(-shift, 0), max(shift, 0))
    message += ". But the logged propensities hold, so it is taken for a result of the action."
    return Check("left_out", "warning", message, advice)


def _habit_of_unit(arm: Arm) -> np.ndarray:
    """For each row, the mean action in its unit's other episodes."""
    action, unit = action_as_number(arm.rows["action"]), numbered(arm.units)
    own = np.array([arm.totals(action), arm.totals(np.ones(len(action)))])
    sums, counts = (np.bincount(unit, each)[unit] - each for each in own)
    return np.asarray((sums / np.where(counts, counts, np.nan))[arm.episode])


def _earlier_actions(rows: Columns, actions: Table) -> Table:
    values = actions.values
    if actions.categories:
        commonest = np.argsort(-np.bincount(values[:, 0].astype(int)))[:8]
        values = np.column_stack([values[:, :1] == commonest, values[:, 1:]])
    parts = [*(earlier(rows, values, steps) for steps in (1, 2, 3)), _so_far(rows, values)]
    return Table.of("earlier actions", np.hstack(parts))


def _so_far(rows: Columns, values: np.ndarray) -> np.ndarray:
    """The means over the episode's earlier steps."""
    sums = np.cumsum(values, axis=0, dtype=np.float64) - values
    within = sums - sums[np.arange(len(sums)) - rows["step"]]
    return np.asarray(within / np.where(rows["step"], rows["step"], np.nan)[:, None])
