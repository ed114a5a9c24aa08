"""The gain within each value of a column, with intervals that allow for how many there are."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from offbeat.evaluation.checks.coverage import unsupported_margins
from offbeat.evaluation.checks.ends import FEWEST_UNITS
from offbeat.evaluation.checks.propensities import balance
from offbeat.evaluation.design.blocks import KEPT
from offbeat.evaluation.importance import LEVEL, Interval, interval_of_mean
from offbeat.evaluation.judging.comparison import Comparison, widened
from offbeat.evaluation.judging.results import DIRECTIONS, VERDICTS, Estimates, as_dict, sign_of

MOST_LABELS, _FEW_NUMBERS, _QUANTILES = 20, 10, 4
_FEWEST_EFFECTIVE = 20


def subgroups(comparison: Comparison, unknown: Interval, whole: Estimates) -> list[dict[str, Any]]:
    """An episode belongs by its first row. `unknown` is the gain where nothing can be said."""
    side, kinds = comparison.evidence.side, comparison.evidence.data.manifests[0].kept
    parts = [
        (column, label, members)
        for column in comparison.question.by
        for label, members in _members(side[KEPT + column][side["starts"]], kinds[column])
    ]
    level = 1 - (1 - LEVEL) / max(len(parts), 1)
    found: list[dict[str, Any]] = []
    gains = _Gains(comparison, level) if parts and comparison.decider else None
    for column, label, members in parts:
        gain = (gains and gains.of(members)) or unknown
        baseline = float(comparison.scores[1][members].mean())
        sign = 0 if whole.is_spoiled else sign_of(gain, baseline)
        is_wanted = all(check.name != "reward" for check in whole.failed)
        own = {"episodes": int(members.sum()), "baseline": baseline, "gain": as_dict(gain)}
        words = {"verdict": VERDICTS[sign * is_wanted], "direction": DIRECTIONS[sign]}
        found.append({"column": column, "label": label, **own, **words})
    return found


class _Gains:
    def __init__(self, comparison: Comparison, level: float) -> None:
        self._comparison, self._level = comparison, level
        own, *rival = map(unsupported_margins, comparison.weighings)
        bounds = np.add(own, rival[0][::-1] if rival else 0)
        odds = comparison.question.hidden_odds
        self._margins = bounds + [comparison.hidden_margins(odds, side) for side in (-1, 1)]

    def of(self, members: np.ndarray) -> Interval | None:
        comparison, units = self._comparison, self._comparison.units[members]
        if len(np.unique(units)) < FEWEST_UNITS or not self._is_weighable(members):
            return None
        of_chance = sum(check.variance for check in comparison.checks) / members.mean() ** 2
        extra = comparison.gains[str(comparison.decider)].extra_variance + of_chance
        gains = np.subtract(*comparison.scores)[members]
        gain = interval_of_mean(gains, units, extra, self._level)
        others = [check for check in comparison.checks if check.name != "support"]
        return widened(gain, others).widened(*self._margins[:, members].mean(axis=1).tolist())

    def _is_weighable(self, members: np.ndarray) -> bool:
        """Not if the column follows from the action, as an outcome does, or few took the action."""
        for arm in (each for each in self._comparison.arms if each.is_weighed):
            first = arm.rows["starts"] & members[arm.episode]
            ratio = arm.rows["ratio"][first]
            effective = ratio.sum() ** 2 / max(ratio @ ratio, 1e-12)
            if effective < min(_FEWEST_EFFECTIVE, len(ratio) / 2):
                return False
            if balance(arm, np.ones((len(first), 1)), first)[1].any():
                return False
        return True


def _members(values: np.ndarray, kind: str) -> Iterator[tuple[str, np.ndarray]]:
    """Many numbers or times are cut into quarters, and rare labels are put together."""
    known = ~pd.isna(values)
    counts = pd.Series(values[known]).value_counts()

    def shown(value: Any) -> str:
        if kind == "time":
            return f"{pd.Timestamp(int(value), unit='us'):%Y-%m-%d %H:%M}".removesuffix(" 00:00")
        return value if kind == "text" else f"{value:.12g}" if value % 1 == 0 else f"{value:.4g}"

    if kind != "text" and len(counts) > _FEW_NUMBERS:
        edges = np.quantile(values[known], np.arange(1, _QUANTILES) / _QUANTILES, method="higher")
        part = np.searchsorted(np.unique(edges), values, "right")
        for members in (known & (part == each) for each in np.unique(part[known])):
            ends = dict.fromkeys(map(shown, (values[members].min(), values[members].max())))
            yield " to ".join(ends), members
    else:
        named = sorted(counts.index[:MOST_LABELS])
        yield from ((shown(label), values == label) for label in named)
        if len(counts) > MOST_LABELS:
            yield (
                f"({len(counts) - MOST_LABELS:,} others)",
                known & ~pd.Series(values).isin(named).array,
            )
    if not known.all():
        yield "(empty)", ~known
