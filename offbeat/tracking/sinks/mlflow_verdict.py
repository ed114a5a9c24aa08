"""The metrics and tags that stand for a run's evaluation.json in MLflow."""

import re
from collections.abc import Mapping
from typing import Any

from offbeat.core.settings import flattened

# Every name that an evaluation can give, so that those of an earlier one can be told.
METRIC_NAMES = re.compile(r"(gain|value|against|hidden_odds|estimates|diagnostics|outcomes)/")
TAG_NAMES = re.compile(
    r"evaluation\.((measured|decided_by|against|accepted)$|(checks|guards|outcomes)\.)"
)


def verdict_metrics(evaluation: Mapping[str, Any]) -> dict[str, float]:
    groups = {key: evaluation.get(key) for key in ("gain", "value", "hidden_odds", "diagnostics")}
    groups["against"] = (evaluation.get("against") or {}).get("value")
    groups["estimates"] = {"logged": evaluation["logged"], **evaluation["estimates"]}
    groups["outcomes"] = _outcomes(evaluation)
    return {
        name.replace(".", "/"): float(value)
        for name, value in flattened(groups).items()
        if isinstance(value, int | float)
    }


def verdict_tags(evaluation: Mapping[str, Any]) -> dict[str, str]:
    words = {key: evaluation.get(key) for key in ("verdict", "policy", "measured", "decided_by")}
    words["reasons"] = " ".join(evaluation["reasons"])
    words["against"] = (evaluation.get("against") or {}).get("policy")
    if "accepted" in evaluation:
        words["accepted"] = str(evaluation["accepted"]).lower()
    for check in evaluation.get("checks", ()):
        words[f"checks.{check['name']}"] = check["status"]
    for place, guard in enumerate(evaluation.get("guards", ()), 1):  # a column may have several
        words[f"guards.{place}"] = f"{guard['status']}: {guard['rule']}"
    for name, outcome in _outcomes(evaluation).items():
        words[f"outcomes.{name}"] = outcome["direction"]
    return {f"evaluation.{key}": text for key, text in words.items() if text is not None}


def _outcomes(evaluation: Mapping[str, Any]) -> dict[str, Any]:
    """By names that MLflow takes, and that still differ."""
    named: dict[str, Any] = {}
    for outcome in evaluation.get("outcomes", ()):
        name = re.sub(r"[^\w\- ]", "_", outcome["column"])[:150]
        while not name or name in named:
            name += "_"
        named[name] = outcome
    return named
