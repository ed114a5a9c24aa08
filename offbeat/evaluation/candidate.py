"""What the estimators ask of a policy that is judged."""

from abc import ABC, abstractmethod

import numpy as np

from offbeat.core.scalers import unit_actions
from offbeat.core.spaces import (
    ActionSpace,
    Continuous,
)
from offbeat.core.spec import DataSpec
from offbeat.prelearners.episodes import Episodes


class Candidate(ABC):
    """It gets raw episodes. Its actions are the log's codes or, if continuous, scaled to [-1, 1].

    A label that the log lacks has the code -1. A density is in the log's own units.
    """

    history = 1
    previous_columns: tuple[str, ...] = ()  # that would tell the previous action, if it has a use
    is_random = True
    has_density = True  # if not, it can be sampled from, but `log_propensity` cannot be asked
    plan_size = 0  # the numbers that tell Q what the policy has planned
    hides_state = False  # it acts on more than Q can be told

    def __init__(self, spec: DataSpec) -> None:
        self.spec = spec

    @abstractmethod
    def choose(self, episodes: Episodes, prefix: str, random: np.random.Generator) -> np.ndarray:
        """Its actions at `obs` or, with the prefix "next_", at `next_obs`."""

    def decisions(self, episodes: Episodes, random: np.random.Generator) -> dict[str, np.ndarray]:
        """`own_action` and `next_action`. With a `plan_size`, also `plan` and `next_plan`."""
        own, following = (self.choose(episodes, prefix, random) for prefix in ("", "next_"))
        return {"own_action": own, "next_action": following}

    @abstractmethod
    def log_propensity(self, episodes: Episodes) -> np.ndarray:
        """Of each logged action. Only asked of a candidate that `is_random` and `has_density`."""


def log_unit_size(space: ActionSpace) -> float:
    """The logarithm of the volume, in the log's units, of a unit cube of scaled actions."""
    if not isinstance(space, Continuous) or space.logged_normalized:
        return 0.0
    return float(np.log(unit_actions(space).scale).sum())


def is_unit(space: Continuous) -> bool:
    return max(map(abs, space.low + space.high)) <= 1 + 1e-6
