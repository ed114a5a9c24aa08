"""Doubly robust scores: what each action would have earned in each row (Dudik et al. 2011)."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from offbeat.algos.one_step.fitting.rewards import RewardModel
from offbeat.algos.one_step.fitting.rows import Rows
from offbeat.algos.one_step.fitting.support import LoggingModel
from offbeat.algos.one_step.models.links import taken


def doubly_robust(predicted: Tensor, rows: Rows, propensity: Tensor, max_weight: float) -> Tensor:
    """The prediction, plus at the logged action its miss over the propensity.

    That weight is clipped at `max_weight` times the weight of an even choice.
    """
    weight = torch.minimum(1 / propensity, max_weight * rows.choices.mask.sum(1))
    correction = weight * (rows.reward - taken(predicted, rows.action))
    return predicted.scatter_add(1, rows.action.unsqueeze(1), correction.unsqueeze(1))


@dataclass(frozen=True)
class Scored:
    """All are (rows, places), from models that did not see the row."""

    predicted: Tensor
    scores: Tensor
    supported: Tensor

    @classmethod
    def of(cls, rows: Rows, reward: RewardModel, logger: LoggingModel, max_weight: float) -> Self:
        predicted = reward.held_out(rows)
        scores = doubly_robust(predicted, rows, logger.propensities(rows), max_weight)
        return cls(predicted, scores, logger.supported(rows))
