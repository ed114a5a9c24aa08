"""Whether the scored episodes stand for those to come: new, independent, and of the same world."""

from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np

from offbeat.errors import printable
from offbeat.evaluation.arms import Weighing
from offbeat.evaluation.checks.base import Check
from offbeat.evaluation.design.blocks import KEPT
from offbeat.evaluation.design.clustered import mean_and_variance, shared_within
from offbeat.evaluation.design.offered import labels
from offbeat.evaluation.design.units import action_as_number
from offbeat.evaluation.evidence import Evidence
from offbeat.evaluation.importance import LEVEL, Interval, interval_of_mean

_ALL = slice(None)
_LATEST = (0.5, 0.33, 0.2, 0.1, 0.05, 0.025)  # shares of the episodes
_RECENT, _MOST_RECENT = 0.2, 0.1
_CHANGED = 3.2  # standard errors, for the largest of those six differences
_FEWEST_EPISODES, _FEWEST_UNITS = 30, 3


def independence(weighing: Weighing, is_trained_here: bool) -> Check | None:
    """A policy that trained on a unit's other episodes may have learned that unit by heart."""
    arm, rows, evidence = weighing.arm, weighing.arm.rows, weighing.arm.evidence
    if not evidence.group_column:
        return None
    name, found = printable(evidence.group_column), evidence.scored[0].grouping
    if found and found.edges:
        message = f"Episodes close in {name} are alike, so the intervals go by whole periods."
        return Check("independence", "warning", message)
    message = f"The intervals count the episodes of one {name} as one unit."
    if found:
        message = (
            f"Episodes with the same {name} are alike, so the intervals count them as one unit."
        )
    if not is_trained_here or (evidence.data.splits_by_group and not found):
        return Check("independence", "warning" if found else "passed", message)
    message += f" The same values of {name} are on both sides of the holdout."
    advice = f"Train with --column group={name}, which keeps each on one side."
    action = action_as_number(labels(rows, "wanted_action")[rows["starts"]])
    surprises = arm.totals(
        (weighing.weights - rows["discounted"]) * rows["error"] * weighing.matters
    )
    personal = shared_within(surprises, arm.units) ** 0.5
    if not (personal and shared_within(action, arm.units)):
        return Check("independence", "warning", message, advice)
    message += (
        " The policy tells them apart, so it may have learned their own results by heart, which "
        "would not carry over to new ones."
    )
    return Check("independence", "warning", message, advice, below=personal, above=personal)


def holdout(weighing: Weighing) -> Check:
    """For a policy that is judged on episodes that it trained on, and whose luck it may know."""
    arm, rows = weighing.arm, weighing.arm.rows
    luck = arm.totals((weighing.weights - rows["discounted"]) * rows["error"]).mean()
    message = (
        "The policy trained on episodes that it is judged on, which flatters it. The interval "
        "allows for the part of that which a model of the other episodes shows."
    )
    advice = "Train with --holdout, or judge on another log."
    return Check("holdout", "warning", message, advice, below=max(float(luck), 0))


def weights(
    evidence: Evidence, gains: np.ndarray, units: np.ndarray, whole: Interval, level: float = LEVEL
) -> Check | None:
    """The estimates count every episode once. The verdict has to hold by the log's weights too."""
    if all(manifest.weight_sum is None for manifest in evidence.data.manifests):
        return None
    own = evidence.side["weight"][evidence.side["starts"]].astype(np.float64)
    mean = float(np.average(gains, weights=own)) if own.any() else 0
    terms = own / (own.mean() or 1) * (gains - mean) + mean + whole.value - gains.mean()
    weighted = interval_of_mean(terms, units, level=level)
    message = (
        f"The estimates count every episode once. By the log's weights the gain is "
        f"{weighted.value:.3g} (from {weighted.low:.3g} to {weighted.high:.3g}), which the "
        "interval also takes in."
    )
    advice = "If the weights are only for training, pass --assume weights."
    return Check(
        "weights", "warning", message, advice, (), *_to_take_in(whole, weighted.low, weighted.high)
    )


def drift(
    evidence: Evidence,
    gains: np.ndarray,
    units: np.ndarray,
    whole: Interval,
    members: np.ndarray | slice = _ALL,
    level: float = LEVEL,
) -> Check | None:
    """`gains` has an entry an episode. If the latest differ, the verdict has to hold for them."""
    if not (column := evidence.data.manifests[0].time_column) or KEPT + column not in evidence.side:
        return None
    times = evidence.side[KEPT + column][evidence.side["starts"]][members]
    gains, units = gains[members], units[members]
    if not (changes := dict(_changes(times, gains, units))):
        message = "There are too few episodes or times to compare periods."
        return Check("drift", "not_tested", message)
    if changes[latest := max(changes, key=changes.__getitem__)] < _CHANGED:
        return Check("drift", "passed", f"The gain is steady over {printable(column)}.")
    # The gain may still be moving, so only the last part of a long period speaks for today.
    start = max(start for part, start in changes if part >= min(latest[0], _RECENT))
    recent, offset = times >= start, whole.value - gains.mean()
    now = interval_of_mean(gains[recent] + offset, units[recent], level=level)
    last = gains[times >= max(s for part, s in changes if part >= min(latest[0], _MOST_RECENT))]
    ends = now.low, now.high, last.mean() + offset
    when = _shown(start, evidence.data.manifests[0].kept[column] == "time")
    message = (
        f"The gain changes over {printable(column)}: it is {gains[~recent].mean() + offset:.3g} "
        f"before {when}, and {now.value:.3g} since (from {now.low:.3g} to {now.high:.3g})."
    )
    advice = "Train on recent episodes, and hold out the latest with --holdout-after TIME."
    return Check("drift", "warning", message, advice, (), *_to_take_in(whole, *ends))


def _changes(
    times: np.ndarray, gains: np.ndarray, units: np.ndarray
) -> Iterator[tuple[tuple[float, float], float]]:
    """By each latest share and its start, the standard errors between it and what came before."""
    known, pooled = np.isfinite(times), mean_and_variance(gains, units)[1] * len(gains)
    for part in _LATEST if known.any() else ():
        start = float(np.quantile(times[known], 1 - part, method="higher"))
        sides = times >= start, times < start
        if min(side.sum() for side in sides) < _FEWEST_EPISODES:
            continue
        if min(len(np.unique(units[side])) for side in sides) >= _FEWEST_UNITS:
            means, variances = np.transpose([mean_and_variance(gains[s], units[s]) for s in sides])
            variance = np.maximum(variances, [pooled / side.sum() for side in sides]).sum()
            yield (part, start), abs(means[0] - means[1]) / max(variance**0.5, 1e-12)


def _to_take_in(interval: Interval, *values: float) -> tuple[float, float]:
    return float(max(interval.low - min(values), 0)), float(max(max(values) - interval.high, 0))


def _shown(moment: float, is_time: bool) -> str:
    if not is_time:
        return f"{moment:.12g}"
    return f"{datetime.fromtimestamp(moment / 1e6, UTC):%Y-%m-%d %H:%M}".removesuffix(" 00:00")
