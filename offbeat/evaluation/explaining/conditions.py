"""The answers that lead to a branch, in words."""

from collections.abc import Sequence

import numpy as np

from offbeat.core.sql.spelling import literal
from offbeat.evaluation.explaining.features import Feature
from offbeat.evaluation.explaining.tree import Step, following

_LISTED = 4  # words that are still easier to read than "is not"


def conditions(path: Sequence[Step], rows: np.ndarray) -> list[str]:
    """One for each feature that is asked about. `rows` show which words and gaps there are."""
    reached, asked = following(path, rows), dict[Feature, list[Step]]()
    for step in path:
        asked.setdefault(step[0].feature, []).append(step)
    return [_condition(feature, steps, reached) for feature, steps in asked.items()]


def spoken(word: object) -> str:
    return str(word).lower() if isinstance(word, bool) else str(word)


def _condition(feature: Feature, steps: list[Step], reached: np.ndarray) -> str:
    known = _range(feature, steps) if feature.words is None else _words(feature, steps, reached)
    only_gaps = (yes and asked.threshold is None and not asked.codes for asked, yes in steps)
    is_missing = np.isnan(feature.values[reached])
    if any(only_gaps) or (is_missing.all() and is_missing.any()):
        return f"{feature.name} is missing"
    if not known:
        return f"{feature.name} is known"
    return f"{known} (or missing)" if is_missing.any() else known


def _range(feature: Feature, steps: list[Step]) -> str:
    bounds = [(q.threshold, not q.inclusive, yes) for q, yes in steps if q.threshold is not None]
    low = max((bound for bound in bounds if bound[2]), default=None)
    high = min((bound for bound in bounds if not bound[2]), default=None)
    below = f" {'<=' if high[1] else '<'} {literal(high[0])}" if high else ""
    if low and high:
        return f"{literal(low[0])} {'<' if low[1] else '<='} {feature.name}{below}"
    if low:
        return f"{feature.name} {'>' if low[1] else '>='} {literal(low[0])}"
    return below and feature.name + below


def _words(feature: Feature, steps: list[Step], reached: np.ndarray) -> str:
    words = feature.words or ()
    left = set(feature.codes[reached].tolist()) - {len(words) + 1}
    refused = {code for question, yes in steps if not yes for code in question.codes}
    is_named = any(yes for _, yes in steps)
    if not (is_named or refused):
        return ""
    is_short = len(words) not in left and len(left) <= max(len(refused), _LISTED)
    verb, codes = ("is", left) if is_named or is_short else ("is not", refused)
    *first, last = [spoken(words[code]) for code in sorted(codes)] or [""]
    return f"{feature.name} {verb} {', '.join(first)}{' or ' * bool(first)}{last}"
