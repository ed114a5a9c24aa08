"""Where a policy does otherwise than the log did."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from offbeat.evaluation.explaining.conditions import conditions
from offbeat.evaluation.explaining.constants import Constants
from offbeat.evaluation.explaining.features import Feature
from offbeat.evaluation.explaining.growing import fitted
from offbeat.evaluation.explaining.parts import Action, Part
from offbeat.evaluation.explaining.rounding import roundest
from offbeat.evaluation.explaining.tree import following, paths_of

_CHANGES, _PLACES, _DEPTH = 5, 3, 3
_NOTABLE = 0.5  # of an amount's logged standard deviation


def departures(
    action: Action, logged: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, dict[str, Any]]:
    """The rows that depart, and how. An amount is never quite as logged, so it has a margin."""
    differs, shifts = ~action.agree(logged, chosen), []
    changes = [each for at in action.choices for each in _changes(action, at, logged, chosen)]
    distances = action.distances(logged, chosen)
    for at in action.amounts:
        margin = _NOTABLE * float(logged[:, at].std())
        margin = roundest(margin, 0.8 * margin, 1.25 * margin)
        differs |= distances[:, at] > margin
        shifts.append(
            {
                "part": action.parts[at].name,
                "logged": float(logged[:, at].mean()),
                "policy": float(chosen[:, at].mean()),
                "shift": float((chosen - logged)[:, at].mean()),
                "typical_change": float(distances[:, at].mean()),
                "margin": margin,
            }
        )
    changes.sort(key=lambda each: -each["share"])
    found = {"share": float(differs.mean()), "changes": changes[:_CHANGES], "shifts": shifts}
    return differs, found | {"features": []}


def among_candidates(
    features: Sequence[Feature], firsts: np.ndarray, logged: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, dict[str, Any]]:
    """Actions are positions after each row's first pair. What differs most comes first."""
    pairs = (firsts + logged)[chosen >= 0], (firsts + chosen)[chosen >= 0]
    found = [each for feature in features for each in _compared(feature, *pairs)]
    found.sort(key=lambda each: -each[0])
    differs, most = logged != chosen, [each for size, each in found[: 2 * _CHANGES] if size]
    return differs, {"share": float(differs.mean()), "changes": [], "shifts": [], "features": most}


def places(
    features: Sequence[Feature], differs: np.ndarray, fit: np.ndarray, tested: np.ndarray
) -> list[dict[str, Any]]:
    """The kinds of rows that depart most. They are found on some rows and counted on others."""
    leaves = Constants(Action((Part("departs"),)), differs[:, None].astype(float))
    overall, found = differs[tested].mean(), list[dict[str, Any]]()
    for path, _ in paths_of(fitted(features, leaves, fit, _DEPTH)):
        if not (path and len(rows := following(path, tested))):
            continue
        rate = differs[rows].mean()
        if rate - overall > max(2 * np.sqrt(overall * (1 - overall) / len(rows)), 0.02):
            when = conditions(path, np.arange(len(differs)))
            found.append({"when": when, "rows": len(rows) / len(tested), "share": float(rate)})
    return sorted(found, key=lambda each: -each["share"])[:_PLACES]


def _changes(
    action: Action, at: int, logged: np.ndarray, chosen: np.ndarray
) -> Iterator[dict[str, Any]]:
    part, pairs = action.parts[at], zip(logged[:, at].tolist(), chosen[:, at].tolist(), strict=True)
    for (was, now), count in Counter(p for p in pairs if p[0] != p[1]).most_common(_CHANGES):
        labels = {"logged": part.label(was), "policy": part.label(now)}
        yield {"part": part.name, **labels, "share": count / len(logged)}


def _compared(
    feature: Feature, logged: np.ndarray, chosen: np.ndarray
) -> Iterator[tuple[float, dict[str, Any]]]:
    """A number's means, or the shares of each word; and their distance in standard deviations."""
    columns = {None: feature.values} if feature.words is None else {}
    for word, values in (columns or _marks(feature)).items():
        was, now = (each[~np.isnan(each)] for each in (values[logged], values[chosen]))
        if len(was) and len(now) and (spread := np.nanstd(values)):
            means = {"logged": float(was.mean()), "policy": float(now.mean())}
            size = abs(now.mean() - was.mean()) / spread
            yield size, {"feature": feature.name, "word": word, **means}


def _marks(feature: Feature) -> dict[Any, np.ndarray]:
    return {word: (feature.values == code) * 1.0 for code, word in enumerate(feature.words or ())}
