"""What the one-step algorithms have in common: their settings, and what they read."""

from dataclasses import dataclass
from typing import Literal

from offbeat.algos.base import setting
from offbeat.algos.fitted import FittedAlgorithm
from offbeat.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class OneStep(FittedAlgorithm):
    handles = ("discrete", "candidates")
    optional_columns = ("log_propensity",)

    hidden: tuple[int, ...] = setting((64, 32), low=1)  # of the network among the `models`
    models: tuple[Literal["linear", "network", "trees"], ...] = ("linear", "network", "trees")
    folds: int = setting(5, low=2, high=20)
    min_support: float = setting(0.02, high=1)  # how often an action is tried, against evenly

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "models", tuple(self.models))
        if not self.models or not {*self.models} <= {"linear", "network", "trees"}:
            raise SettingError(("models",), "it takes one or more of linear, network and trees.")
        if self.encoder is not None:
            raise SettingError(("encoder",), f"{self.name} reads a table, and takes no encoder.")

    def columns(self) -> tuple[str, ...]:
        return ("obs", "action", "reward")
