"""A model of a logging policy among candidates, which may favour items beyond their features.

An item's favour is how much more often it was chosen than its features account for, shrunk towards
none as a gamma prior would. The shrinkage is the one that best predicts the other folds, since in a
long tail the noise of lone counts would inflate every weight.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from offbeat.algos.estimators.folds import FOLDS
from offbeat.algos.nets.distributions import Categorical, Distribution
from offbeat.core.offers import Offers, joined_keys
from offbeat.evaluation.evidence import Columns, Evidence
from offbeat.evaluation.fitting import BehaviourModel, ModelRows

_PRIOR_COUNTS = (30.0, 8.0, 2.0, 0.5)
_ROUNDS, _MOST_CANDIDATES = 8, 1_000_000


class FavouringBehaviour(BehaviourModel):
    def __init__(self, evidence: Evidence, history: int, seed: int) -> None:
        self._keys, self._favour = np.zeros(0, np.int64), np.zeros((FOLDS, 0))
        super().__init__(evidence, history, seed)
        rows = evidence.sample(ModelRows(evidence, None, history).scored)
        counts = np.fromiter(map(len, rows["candidates"]), int)
        first = slice(np.searchsorted(counts.cumsum(), _MOST_CANDIDATES) + 1)
        rows = {name: values[first] for name, values in rows.items()}
        offers = Offers.of(rows["candidates"])
        keys, items = np.unique(joined_keys(offers.values), return_inverse=True)
        chances = self.every_chance(rows).clip(1e-12)
        self._favour = fitted_favour(offers, items, chances, rows["action"], rows["fold"])
        self._keys = keys

    def _policies(
        self, rows: Columns, prefix: str, *more: str
    ) -> Iterator[tuple[Distribution, Any]]:
        policy: Any
        for policy, batch in super()._policies(rows, prefix, *more):
            if len(self._keys):
                values = batch[f"{prefix}obs"].candidates.numpy()
                keys = joined_keys(values.reshape(-1, values.shape[2])).reshape(values.shape[:2])
                at = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
                favour = self._favour[batch["fold"].numpy()[:, None], at] * (self._keys[at] == keys)
                policy = Categorical(policy.logits + torch.tensor(favour, dtype=torch.float32))
            yield policy, batch


def fitted_favour(
    offers: Offers, items: np.ndarray, chances: np.ndarray, action: np.ndarray, fold: np.ndarray
) -> np.ndarray:
    """(folds, items): what to add to the logarithm of each one's chance, by the other folds."""
    row, chosen, count = offers.rows, offers.firsts + action, items.max() + 1

    def favoured(factors: np.ndarray) -> np.ndarray:
        weights = chances * factors
        return np.asarray(weights / np.add.reduceat(weights, offers.firsts)[row])

    def factors_by(is_seen: np.ndarray, prior: float) -> np.ndarray:
        taken, factors = np.bincount(items[chosen], is_seen, count), np.ones(count)
        for _ in range(_ROUNDS):
            expected = np.bincount(items, favoured(factors[items]) * is_seen[row], count) / factors
            factors = (taken + prior) / (expected + prior)
        return factors

    fits = [np.ones((FOLDS, count))]
    fits += [
        np.array([factors_by(fold != f, prior) for f in range(FOLDS)]) for prior in _PRIOR_COUNTS
    ]
    return np.log(max(fits, key=lambda fit: np.log(favoured(fit[fold[row], items])[chosen]).sum()))
