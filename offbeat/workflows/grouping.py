"""A sweep's members that differ only in their seeds, taken together."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import stdtrit

_SEEDS = ("seed", "data_seed")


def by_setting(
    members: Sequence[Mapping[str, Any]], selection: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """The best first, or nothing if no setting has several seeds.

    A score is the return in the environment or, without one, the score that `select` ranked by.
    A member with none is listed under `unscored`, since a mean without it may flatter the setting.
    """
    scores, measure = {each["name"]: each["return_mean"] for each in members}, "return"
    if all(score is None for score in scores.values()):
        ranked = zip(selection.get("ranking", ()), selection.get("scores", ()), strict=True)
        scores, measure = {Path(run).name: score for run, score in ranked}, "selection score"
    groups: dict[str, dict[str, Any]] = {}
    for member in members:
        settings = {key: value for key, value in member["settings"].items() if key not in _SEEDS}
        blank = {
            "settings": settings,
            "measure": measure,
            "members": [],
            "scores": [],
            "unscored": [],
        }
        group = groups.setdefault(json.dumps(settings, sort_keys=True, default=str), blank)
        if (score := scores.get(member["name"])) is None:
            group["unscored"].append(member["name"])
        else:
            group["members"].append(member["name"])
            group["scores"].append(score)
    if len(groups) == len(members) or not any(group["scores"] for group in groups.values()):
        return []
    found = [group | _interval(group["scores"]) for group in groups.values()]
    return sorted(found, key=lambda group: (not group["scores"], -(group["value"] or 0)))


def _interval(scores: Sequence[float]) -> dict[str, float | None]:
    if len(scores) < 2:
        return {"value": scores[0] if scores else None, "low": None, "high": None}
    mean, error = np.mean(scores), np.std(scores, ddof=1) / np.sqrt(len(scores))
    reach = stdtrit(len(scores) - 1, 0.975) * error
    return {"value": float(mean), "low": float(mean - reach), "high": float(mean + reach)}
