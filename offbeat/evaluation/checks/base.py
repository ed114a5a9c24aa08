"""What a check finds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Status = Literal["passed", "warning", "failed", "assumed", "not_tested"]

NAMES = (
    *("size", "reward", "horizon", "cut_offs", "leak", "propensities", "history", "support"),
    *("left_out", "independence", "holdout", "drift", "weights", "rare_rewards", "agreement"),
    *("lists", "limits"),
)
# What the log shows of a cause is seldom all of it, so the bias may be a multiple of that.
UNSEEN_BIAS = 4
FALSE_ALARMS = 0.002  # of a test that is run on every log


@dataclass(frozen=True)
class Check:
    """A fault of unknown size `discredits` estimators. One that can be bounded widens the gain."""

    name: str
    status: Status
    message: str
    advice: str = ""
    discredits: tuple[str, ...] = ()
    below: float = 0
    above: float = 0
    variance: float = 0
    within: Callable[[np.ndarray], tuple[float, float]] | None = None  # for some episodes alone

    @property
    def is_bounded(self) -> bool:
        return bool(self.below or self.above or self.variance)

    def to_dict(self) -> dict[str, Any]:
        words = {"message": self.message, "advice": self.advice}
        return {
            "name": self.name,
            "status": self.status,
            "passed": self.status != "failed",
            **words,
        }


def share(value: float) -> str:
    return f"{value:.0%}" if value >= 0.095 else f"{100 * value:.2g}%"
