"""A candidate's Q function by fitted Q evaluation, and each episode's estimate from it.

Gradient steps leave small Bellman errors, which a long horizon multiplies. So the last layer is
then solved by least squares (LSTD). The same equations say how much each logged step's error moves
the estimate. Adding those errors up, on episodes that a copy never saw, corrects the estimate and
puts the error of fitting into its interval. This is the doubly robust form of Kallus and Uehara
(2020), with weights that are linear in the network's features.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offbeat.algos.folds import FOLDS, of_own_fold
from offbeat.algos.fqe import FQE
from offbeat.evaluation.evidence import Columns, Evidence
from offbeat.evaluation.fitting import ModelRows, batches, learner_and_stream
from offbeat.evaluation.yardstick import Yardstick

_TIME_KNOTS = 12
_FEATURE_RIDGE = 1e-5  # of a feature's mean square
_DAMPING = 0.2  # over the horizon's span: the least singular value that the solution follows fully
_COLUMNS = (*FQE().columns(), "own_action", "starts")


def default_updates(yardstick: Yardstick) -> int:
    return min(500 + round(15 * yardstick.span), 10_000)


@dataclass(frozen=True)
class RowValues:
    """In the log's reward units, each from the copy that has not seen the row."""

    q: np.ndarray  # of the logged action
    v: np.ndarray  # of the candidate's
    weighted_error: np.ndarray
    every_copys_v: np.ndarray  # (rows, folds)


class _Terms(NamedTuple):
    """For each copy and row. The features are those in which Q is corrected."""

    q: Tensor
    v: Tensor
    error: Tensor
    features: Tensor
    own_features: Tensor
    change: Tensor  # the features, less the discounted next ones


class FittedValues:
    def __init__(self, evidence: Evidence, rows: ModelRows, updates: int | None, seed: int) -> None:
        self._yardstick, self._unit = evidence.yardstick, rows.unit
        updates = updates or default_updates(evidence.yardstick)
        algorithm = FQE(gamma=evidence.yardstick.gamma)
        learner, stream = learner_and_stream(algorithm, evidence, rows, updates, seed)
        try:
            learner.update_from_iterator(stream, updates)
        finally:
            learner.close()
        self._network = learner.networks["critics"]
        self._solve(evidence.episodes(rows.scored, with_extra=True))

    def __call__(self, rows: Columns) -> RowValues:
        pieces = []
        for batch in batches(rows, _COLUMNS):
            terms = self._terms(batch)
            q = terms.q + _dot(terms.features, self._correction)
            v = terms.v + _dot(terms.own_features, self._correction)
            error = terms.error - _dot(terms.change, self._correction)
            weighted = error * _dot(terms.features, self._influence)
            pieces.append([*(of_own_fold(each, batch["fold"]) for each in (q, v, weighted)), v.T])
        return RowValues(
            *(torch.cat(each).numpy() * self._unit for each in zip(*pieces, strict=True))
        )

    def _solve(self, episodes: Iterator[Columns]) -> None:
        sums: list[Tensor] = []
        for batch in (each for rows in episodes for each in batches(rows, _COLUMNS)):
            terms = self._terms(batch)
            is_other = (torch.arange(FOLDS).unsqueeze(1) != batch["fold"]).double().unsqueeze(-1)
            seen, starts = (terms.features * is_other).mT, is_other * batch["starts"].unsqueeze(-1)
            found = [
                seen @ terms.features,
                seen @ terms.change,
                seen @ terms.error.unsqueeze(-1),
                terms.own_features.mT @ starts,
            ]
            sums = list(map(torch.add, sums, found)) if sums else found
        gram, system, errors, at_starts = sums
        scale = gram.diagonal(dim1=1, dim2=2).clamp(min=1e-12).rsqrt().unsqueeze(-1)
        spread, axes = torch.linalg.eigh(scale * gram * scale.mT)
        whitening = scale * axes * (spread.clamp(min=0) + _FEATURE_RIDGE).rsqrt().unsqueeze(1)
        left, singular, right = torch.linalg.svd(whitening.mT @ system @ whitening)
        damped = singular / (singular.square() + (_DAMPING / self._yardstick.span) ** 2)
        inverse = whitening @ right.mT @ (damped.unsqueeze(-1) * left.mT) @ whitening.mT
        self._correction, self._influence = inverse @ errors, inverse.mT @ at_starts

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
        discount = batch["discount"].double()
        error = batch["reward"] + discount * later - q
        return _Terms(q, v, error, features, own, features - discount.unsqueeze(-1) * next_features)

    def _values_and_features(
        self, obs: Tensor, action: Tensor, clock: Tensor
    ) -> tuple[Tensor, Tensor]:
        values, hidden = self._network(obs, action, clock)
        left, knots = clock[:, :1], min(_TIME_KNOTS, self._yardstick.horizon)
        hats = (1 - (left * (knots - 1) - torch.arange(knots)).abs()).clamp(min=0)
        features = torch.cat([hidden, hidden * left, hats.expand(FOLDS, -1, -1)], -1)
        return values.double(), features.double()


def _dot(features: Tensor, vectors: Tensor) -> Tensor:
    return (features @ vectors).squeeze(-1)
