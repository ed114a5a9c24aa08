"""An algorithm that fits itself to a one-step log in one go, in place of gradient updates."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import nn

from offbeat.algos.base import Algorithm, Networks, Phase
from offbeat.core.scalers import Scalers
from offbeat.core.spec import DataSpec


@dataclass(frozen=True)
class Source:
    """The training rows. Each call of `windows` goes through all of them once."""

    spec: DataSpec
    windows: Callable[[], Iterator[Mapping[str, np.ndarray]]]
    rows: int
    room: int  # the rows that may be held beside a window
    scalers: Scalers  # that were applied to the windows
    seed: int = 0


@dataclass(frozen=True)
class Fit:
    networks: Mapping[str, nn.Module]
    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class FittedAlgorithm(Algorithm):
    """The modules of `networks` are blank, and take a fit's shapes as its weights are loaded."""

    optional_columns: ClassVar[tuple[str, ...]] = ()  # that windows hold if the log has them
    scores_are_rewards: ClassVar[bool] = False  # whether logits are rewards, in the log's units

    @abstractmethod
    def fit(self, source: Source) -> Fit: ...

    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        return ()

    def describe(self, nets: Networks, spec: DataSpec) -> str | None:
        """The policy as text, if it can be read."""
        return None
