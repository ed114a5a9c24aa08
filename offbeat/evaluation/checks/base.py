"""What a check finds."""

from dataclasses import dataclass
from typing import Any, Literal

Status = Literal["passed", "warning", "failed", "assumed", "not_tested"]

NAMES = (
    *("size", "reward", "horizon", "cut_offs", "leak", "propensities", "history", "support"),
    *("left_out", "independence", "holdout", "drift", "rare_rewards", "agreement"),
)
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
