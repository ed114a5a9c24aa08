"""What a job holds in place of an algorithm, until one has been chosen for its log."""

from dataclasses import dataclass
from typing import Any, NoReturn

from offbeat.algos.base import Algorithm, setting
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError

SHARED_SETTINGS = ("gamma", "hidden", "encoder")  # if set, every algorithm that is tried gets them


@dataclass(frozen=True, kw_only=True)
class Auto(Algorithm):
    name = "auto"
    handles = ("discrete", "multi-discrete", "continuous", "mixed", "candidates")
    # By name, since choosing runs a sweep, and sweeps are made of the trainers that call this.
    chooser = "offbeat.workflows.auto.choosing:choose"

    gamma: float | None = setting(None, high=1)  # type: ignore[assignment]
    hidden: tuple[int, ...] = setting((), low=1)
    minutes: float | None = setting(None, low=0.1, high=10_000)  # on two cores
    chunks: bool = True  # whether the policy may play several actions at a time

    @property
    def shared(self) -> dict[str, Any]:
        return {name: v for name in SHARED_SETTINGS if (v := getattr(self, name)) not in (None, ())}

    def columns(self) -> NoReturn:
        raise InputError(
            "auto stands for the algorithm that `offbeat train` or a Trainer chooses. "
            "Here, name one, such as iql."
        )

    def networks(self, spec: DataSpec) -> NoReturn:
        self.columns()

    def phases(self, spec: DataSpec) -> NoReturn:
        self.columns()
