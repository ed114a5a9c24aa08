"""The gain within each value of a column, with intervals that allow for how many there are."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from offbeat.evaluation.checks.coverage import unsupported_margins
from offbeat.evaluation.checks.ends import FEWEST_UNITS
from offbeat.evaluation.checks.propensities import goes_with_action
from offbeat.evaluation.checks.sampling import drift
from offbeat.evaluation.design.blocks import KEPT
from offbeat.evaluation.importance import LEVEL, Interval, interval_of_mean
from offbeat.evaluation.judging.comparison import Comparison, widened
from offbeat.evaluation.judging.results import DIRECTIONS, VERDICTS, Estimates, as_dict, sign_of

MOST_LABELS, _FEW_NUMBERS, _QUANTILES = 20, 10, 4
_FEWEST_EFFECTIVE = 20
_LEVEL = ("step", "error", "influence", "discounted")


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
        gains = np.subtract(*comparison.scores)
        gain = interval_of_mean(gains[members], units, extra, self._level)
        margins = self._margins[:, members].mean(axis=1) + self._of_level(members)
        if "drift" not in comparison.question.assume:
            own = drift(comparison.evidence, gains, comparison.units, gain, members)
            margins += (own.below, own.above) if own else 0
        for checks, order in zip(comparison.own_checks, (1, -1), strict=False):
            for check in (each for each in checks if each.name != "support"):
                own_margins = check.within(members) if check.within else (check.below, check.above)
                margins += own_margins[::order]
        others = [c for c in comparison.checks if c.name in ("drift", "weights", "agreement")]
        return widened(gain, others).widened(*margins.tolist())

    def _of_level(self, members: np.ndarray) -> np.ndarray:
        """FQE's weights need not average 1, so a level that Q cannot see could pass for a gain."""
        own, *rival = self._comparison.weighings
        if self._comparison.decider != "fqe":
            return np.zeros(2)
        shift = 0.0
        for weighing, sign in zip((own, *rival), (1, -1), strict=False):
            rows = {
                n: v[members[own.arm.episode]] for n, v in weighing.arm.rows.items() if n in _LEVEL
            }
            level = np.bincount(rows["step"], rows["error"]) / np.bincount(rows["step"])
            excess = rows["influence"] - rows["discounted"]
            shift += sign * excess @ level[rows["step"]] / members.sum()
        return np.array([shift, -shift]).clip(0)

    def _is_weighable(self, members: np.ndarray) -> bool:
        """Not if the column follows from the action, as an outcome does, or few took the action."""
        for arm in self._comparison.arms:
            first = arm.rows["starts"] & members[arm.episode]
            ratio = arm.rows["ratio"][first]
            effective = ratio.sum() ** 2 / max(ratio @ ratio, 1e-12)
            if effective < min(_FEWEST_EFFECTIVE, len(ratio) / 2) or goes_with_action(arm, first):
                return False
        return True


def _members(values: np.ndarray, kind: str) -> Iterator[tuple[str, np.ndarray]]:
    """Many numbers or times are cut into quarters, and rare labels are put together."""
    known = ~pd.isna(values)
    counts = pd.Series(values[known]).value_counts()

    digits = 7 if len(counts) <= _FEW_NUMBERS else 5
    digits = 15 if kind != "text" and not np.any(counts.index % 1) else digits

    def shown(value: Any) -> str:
        if kind == "time":
            return f"{pd.Timestamp(int(value), unit='us'):%Y-%m-%d %H:%M}".removesuffix(" 00:00")
        return value if kind == "text" else f"{value:.{digits}g}"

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
