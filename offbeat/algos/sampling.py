"""The rows that an algorithm sees besides its batches: a window to sample, and the whole log."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from inspect import signature

import numpy as np
import torch
from torch import Tensor

from offbeat.core.columns import EPISODE_NUMBER, STEP_NUMBER
from offbeat.core.scalers import Scalers
from offbeat.errors import InputError


@cache
def is_sampler(member: object) -> bool:
    """An algorithm may have a setting or a helper that just happens to be called `sample`."""
    names = list(signature(member).parameters) if callable(member) else []
    return len(names) == 4 or not {"window", "index", "rng"}.isdisjoint(names)


class Window:
    """Pre-learned rows on the learner's device, with each episode's steps in order.

    An episode that the window's edge or a filter has cut counts as several.
    """

    def __init__(self, columns: Mapping[str, Tensor]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns["obs"])

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]

    def rows(self, index: Tensor) -> dict[str, Tensor]:
        return {name: values[index] for name, values in self.columns.items()}

    @cached_property
    def first(self) -> Tensor:
        """For each row, the index of its episode's first row."""
        if not {EPISODE_NUMBER, STEP_NUMBER} <= self.columns.keys():
            raise InputError(
                f"To tell where episodes end, the batches need {EPISODE_NUMBER} and {STEP_NUMBER}. "
                "OfflinePreLearner.for_algorithm(algorithm, spec) makes them."
            )
        episode, step = self[EPISODE_NUMBER], self[STEP_NUMBER]
        follows = (episode.diff() == 0) & (step.diff() == 1)
        index = torch.arange(len(self), device=step.device)
        index[1:] *= ~follows
        return index.cummax(0).values

    @cached_property
    def last(self) -> Tensor:
        """For each row, the index of its episode's last row."""
        return torch.searchsorted(self.first, self.first, right=True) - 1


@dataclass(frozen=True)
class WholeLog:
    """Each call of `blocks` goes through the training rows, in the same order on every learner."""

    blocks: Callable[[], Iterator[Mapping[str, np.ndarray]]]
    scalers: Scalers  # that were applied to them

    def first(self, rows: int) -> dict[str, np.ndarray]:
        """Up to so many rows. Episodes are stored by a hash, and so these are a fair sample."""
        parts = []
        for block in self.blocks():
            parts.append({name: values[:rows] for name, values in block.items()})
            if (rows := rows - len(block["obs"])) <= 0:
                break
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
