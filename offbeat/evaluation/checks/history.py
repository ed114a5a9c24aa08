"""Whether earlier steps matter in a way that the observation does not show."""

import numpy as np
import pandas as pd

from offbeat.datasets.roles import is_id
from offbeat.errors import printable
from offbeat.evaluation.arms import EVERY_ESTIMATOR, Arm, Weighing
from offbeat.evaluation.checks.base import UNSEEN_BIAS, Check
from offbeat.evaluation.checks.predicting import Omitted
from offbeat.evaluation.design.blocks import KEPT, Columns
from offbeat.evaluation.design.clustered import CLEAR, mean_and_variance
from offbeat.evaluation.trees.boosting import Table
from offbeat.evaluation.trees.models import acted

_FEWEST_PAIRS = 100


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
    actions = _earlier_actions(rows, acted(rows, "action", spec))
    seen = np.column_stack([rows["obs"][:, -spec.observations.size :], rows["raw_reward"]])
    past = [
        Table.of("earlier steps", each) for each in (earlier(rows, seen, 1), _so_far(rows, seen))
    ]
    is_logged = arm.support.propensities.source == "logged"
    action = test.action(everything := Table.joined([actions, *past]))
    if action and (
        test.reweighted(action, rows["discounted"]).of() or test.outcome(everything).gain
    ):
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


def carry_over(weighing: Weighing) -> Check | None:
    """In a one-step log, whether a unit's previous action bears on its next reward."""
    arm, side, manifest = (
        weighing.arm,
        weighing.arm.evidence.side,
        weighing.arm.evidence.data.manifests[0],
    )
    times = side.get(f"{KEPT}{manifest.time_column}")
    if times is None or not (arm.evidence.is_one_step and arm.is_weighed):
        return None
    owners = {name: side[KEPT + name] for name in filter(is_id, manifest.kept)}
    for name, ids in (owners | {arm.evidence.group_column: arm.units}).items():
        codes = pd.factorize(ids)[0]
        order = np.lexsort((times, codes))
        follows = (
            (np.diff(codes[order]) == 0) & (np.diff(times[order]) > 0) & (codes[order[1:]] >= 0)
        )
        before, after = order[:-1][follows], order[1:][follows]
        if not name or len(after) < _FEWEST_PAIRS:
            continue
        # What the next reward would gain, had the previous decision been the policy's.
        terms = ((arm.rows["ratio"] - 1) * weighing.matters)[before] * arm.rows["error"][after]
        shift, variance = mean_and_variance(terms, codes[after])
        if abs(shift) > max(CLEAR * variance**0.5, 1e-9):
            message = (
                f"A decision also affects the next reward of the same {printable(name)}: the "
                f"policy's actions change that by {shift:+.3g}, and later ones perhaps too."
            )
            advice = (
                f"Read the log as episodes: --column episode={printable(name)}, with no --one-step."
            )
            below, above = (UNSEEN_BIAS * max(side * shift, 0) for side in (-1, 1))
            return Check("history", "warning", message, advice, below=below, above=above)
    return None


def earlier(rows: Columns, values: np.ndarray, steps: int) -> np.ndarray:
    """The values so many steps before, or NaN where the episode had not begun."""
    before = np.roll(values.astype(np.float64), steps, axis=0)
    before[rows["step"] < steps] = np.nan
    return before


def _earlier_actions(rows: Columns, actions: Table) -> Table:
    values = actions.values
    if 0 in actions.categories:
        commonest = np.argsort(-np.bincount(values[:, 0].astype(int).clip(0)))[:8]
        values = np.column_stack([values[:, :1] == commonest, values[:, 1:]])
    parts = [*(earlier(rows, values, steps) for steps in (1, 2, 3)), _so_far(rows, values)]
    return Table.of("earlier actions", np.hstack(parts))


def _so_far(rows: Columns, values: np.ndarray) -> np.ndarray:
    """The means over the episode's earlier steps."""
    sums = np.cumsum(values, axis=0, dtype=np.float64) - values
    within = sums - sums[np.arange(len(sums)) - rows["step"]]
    return np.asarray(within / np.where(rows["step"], rows["step"], np.nan)[:, None])
