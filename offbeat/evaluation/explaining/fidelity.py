"""How closely one set of actions follows another."""

from typing import Any

import numpy as np

from offbeat.core.offers import Offers, joined_keys
from offbeat.evaluation.explaining.parts import Action


def fidelity_of(action: Action, wanted: np.ndarray, given: np.ndarray) -> float:
    """The share of rows that agree. With amounts, the mean of the parts' R^2 or agreement."""
    if not action.amounts:
        return float(action.agree(wanted, given).mean())
    return float(np.mean([part["fidelity"] for part in by_part(action, wanted, given)]))


def of_a_fixed_pick(
    offers: Offers, picked: np.ndarray, fit: np.ndarray, tested: np.ndarray
) -> float:
    """The policy's favourite id where that is on offer, and elsewhere a candidate at random."""
    keys = joined_keys(offers.values)
    own = np.where(picked < 0, -1, keys[offers.firsts + picked.clip(0)])
    ids, counts = np.unique(own[fit], return_counts=True)
    favourite = ids[np.where(ids < 0, 0, counts).argmax()]
    alike = np.add.reduceat(keys == favourite, offers.firsts, dtype=int)  # all, without ids
    agrees = np.where(alike, (own == favourite) / alike.clip(1), (picked >= 0) / offers.counts)
    return float(agrees[tested].mean())


def measure_of(action: Action) -> str:
    return "agreement" if not action.amounts else "mixed" if action.choices else "r2"


def by_part(action: Action, wanted: np.ndarray, given: np.ndarray) -> list[dict[str, Any]]:
    found = []
    for part, own, misses in zip(
        action.parts, wanted.T, action.distances(wanted, given).T, strict=True
    ):
        if part.labels is not None:
            found.append({"name": part.name, "fidelity": float(1 - misses.mean())})
            continue
        varies = own.std() > part.noise
        left = np.square(misses).mean() / own.var() if varies else misses.any()
        error = float(misses.mean())
        found.append({"name": part.name, "fidelity": 1 - float(left), "typical_error": error})
    return found


def in_leaf(action: Action, wanted: np.ndarray, given: np.ndarray) -> dict[str, Any]:
    """A leaf that no tested row reaches has neither agreement nor errors."""
    if not len(wanted):
        return {"agreement": None, "typical_errors": {}}
    errors = action.distances(wanted, given).mean(axis=0).tolist()
    return {
        "agreement": float(action.agree(wanted, given).mean()) if action.choices else None,
        "typical_errors": {action.parts[at].name: errors[at] for at in action.amounts},
    }
