"""A candidate's Q function by fitted Q evaluation, and how far its fit can be trusted.

Resampling the start states alone would leave out the error of fitting Q. So the Bellman equations
are also taken as linear in the network's last layer (LSTD), which says how much each logged step's
error moves the estimate. On episodes that a copy never saw, the spread of those weighted errors is
the fitting error, and their sum is what training has left undone. That sum is not added to the
estimate, as a doubly robust one would: on continuous tasks it brings more noise than it takes away.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offbeat.algos.estimators.folds import FOLDS, is_other_fold, of_own_fold
from offbeat.algos.estimators.fqe import FQE
from offbeat.evaluation.design.offered import for_critics
from offbeat.evaluation.evidence import Columns, Evidence, ReturnDefinition
from offbeat.evaluation.fitting import ModelRows, batches, learner_and_stream

_TIME_KNOTS = 12
_FEATURE_RIDGE = 1e-3  # of the features' mean square
_DAMPING = 0.3  # over the horizon's span: the least singular value that the solution follows fully
_COLUMNS = (*FQE().columns(), "own_action", "starts", "weight")


def default_updates(yardstick: ReturnDefinition) -> int:
    return min(500 + round(15 * yardstick.span), 10_000)


@dataclass(frozen=True)
class RowValues:
    """In the log's reward units, each from the copy that has not seen the row."""

    q: np.ndarray  # of the logged action
    v: np.ndarray  # of the candidate's
    weighted_error: np.ndarray
    every_copys_v: np.ndarray  # (rows, folds)
    error: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of the Bellman equation
    weight: np.ndarray = field(default_factory=lambda: np.zeros(0))  # by which it counts


class _Terms(NamedTuple):
    """For each copy and row. The features are those in which Q is taken as linear."""

    q: Tensor
    v: Tensor
    error: Tensor
    features: Tensor
    own_features: Tensor
    change: Tensor  # the features, less the discounted next ones


class FittedValues:
    def __init__(self, evidence: Evidence, rows: ModelRows, updates: int | None, seed: int) -> None:
        self._definition, self._unit = evidence.yardstick, rows.unit
        updates = updates or default_updates(evidence.yardstick)
        algorithm = FQE(gamma=evidence.yardstick.gamma, plan_size=rows.plan_size)
        learner, stream = learner_and_stream(algorithm, evidence, rows, updates, seed)
        with closing(learner):
            learner.update_from_iterator(stream, updates)
        self._network = learner.networks["critics"].cpu()
        episodes = evidence.episodes(rows.scored, with_extra=True, with_cut=True)
        self._influence = self._find_influence(episodes)

    def __call__(self, rows: Columns) -> RowValues:
        pieces = []
        for batch in batches(for_critics(rows), _COLUMNS):
            terms = self._terms(batch)
            weights = (terms.features @ self._influence).squeeze(-1)
            own = [of_own_fold(each, batch["fold"]) for each in (*terms[:3], weights)]
            pieces.append([*own, terms.v.T])
        q, v, error, weight, every = (
            torch.cat(each).double().numpy() for each in zip(*pieces, strict=True)
        )
        q, v, error, every = (each * self._unit for each in (q, v, error, every))
        return RowValues(q, v, weight * error, every, error, weight)

    def _find_influence(self, episodes: Iterator[Columns]) -> Tensor:
        """For each copy, the vector whose product with a row's features is that row's weight."""
        sums: list[Tensor] = []
        for batch in (each for rows in episodes for each in batches(for_critics(rows), _COLUMNS)):
            terms = self._terms(batch)
            is_other = is_other_fold(batch["fold"]).float().unsqueeze(-1)
            seen, starts = (terms.features * is_other).mT, is_other * batch["starts"].unsqueeze(-1)
            products = seen @ terms.features, seen @ terms.change, terms.own_features.mT @ starts
            found = [each.double() for each in products]
            sums = list(map(torch.add, sums, found)) if sums else found
        gram, system, at_starts = sums
        spread, axes = torch.linalg.eigh(gram)
        ridge = _FEATURE_RIDGE * spread.mean(1, keepdim=True) + 1e-12
        whitening = axes * (spread.clamp(min=0) + ridge).rsqrt().unsqueeze(1)
        left, singular, right = torch.linalg.svd(whitening.mT @ system @ whitening)
        damped = singular / (singular.square() + (_DAMPING / self._definition.span) ** 2)
        inverse = whitening @ left @ (damped.unsqueeze(-1) * right) @ whitening.mT
        influence: Tensor = inverse @ at_starts
        return influence.float()

    @torch.no_grad()
    def _terms(self, batch: dict[str, Tensor]) -> _Terms:
        (q, features), (v, own), (later, next_features) = (
            self._values_and_features(batch[obs], batch[action], batch[clock])
            for obs, action, clock in (
                ("obs", "action", "clock"),
                ("obs", "own_action", "clock"),
                ("next_obs", "next_action", "next_clock"),
            )
        )
        discount = batch["discount"]
        counts = batch.get("weight", torch.ones_like(discount))
        error = (batch["reward"] + discount * later - q) * (counts > 0)
        change = features - discount.unsqueeze(-1) * next_features
        return _Terms(q, v, error, features * counts.unsqueeze(-1), own, change)

    def _values_and_features(
        self, obs: Tensor, action: Tensor, clock: Tensor
    ) -> tuple[Tensor, Tensor]:
        values, hidden = self._network(obs, action, clock)
        left, knots = clock[:, :1], min(_TIME_KNOTS, self._definition.horizon)
        hats = (1 - (left * (knots - 1) - torch.arange(knots)).abs()).clamp(min=0)
        features = torch.cat([hidden, hidden * left, hats.expand(FOLDS, -1, -1)], -1)
        return values, features
