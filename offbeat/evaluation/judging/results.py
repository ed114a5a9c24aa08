"""What is found of one policy, against the logged one or another."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from offbeat.evaluation.checks.base import Check
from offbeat.evaluation.design.returns import ReturnDefinition
from offbeat.evaluation.importance import LEVEL, Interval

Verdict = Literal["better", "worse", "cannot_tell"]

VERDICTS: dict[int, Verdict] = {1: "better", 0: "cannot_tell", -1: "worse"}
DIRECTIONS = {1: "higher", 0: "unclear", -1: "lower"}


@dataclass
class Estimates:
    yardstick: ReturnDefinition
    episodes: int
    logged: Interval
    values: dict[str, Interval] = field(default_factory=dict)
    gains: dict[str, Interval] = field(default_factory=dict)  # on the baseline, episode by episode
    withheld: dict[str, str] = field(default_factory=dict)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    decided_by: str | None = None
    value: Interval | None = None
    gain: Interval | None = None  # with all that the checks add; its value is NaN with no decider
    plain_gain: Interval | None = None  # with only what more episodes would narrow
    rival: Interval | None = None  # the value of the policy that it is compared with
    has_rival: bool = False
    groups: dict[str, Any] | None = None
    hidden_odds: dict[str, float | None] = field(default_factory=dict)
    subgroups: list[dict[str, Any]] = field(default_factory=list)
    level: float = LEVEL  # of `gain` and `plain_gain`

    @property
    def baseline(self) -> Interval | None:
        return self.rival if self.has_rival else self.logged

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.checks if check.status == "failed"]

    @property
    def is_spoiled(self) -> bool:
        """Whether a check has found a fault that the intervals do not allow for."""
        return any(not check.is_bounded and check.name != "reward" for check in self.failed)

    @property
    def sign(self) -> int:
        """Of the gain, if that is certain and a gain is what is wanted."""
        return 0 if self.failed else self.direction

    @property
    def direction(self) -> int:
        gain = self.gain or self.gains.get("wdr") or self.gains.get("fqe")
        return sign_of(gain, self.logged.value) if gain and not self.is_spoiled else 0

    def to_dict(self) -> dict[str, Any]:
        return {
            **asdict(self.yardstick),
            "episodes": self.episodes,
            "groups": self.groups,
            "gain": as_dict(self.gain),
            "direction": DIRECTIONS[self.direction],
            "value": as_dict(self.value),
            "decided_by": self.decided_by,
            "logged": as_dict(self.logged),
            "checks": [check.to_dict() for check in self.checks],
            "hidden_odds": self.hidden_odds,
            "subgroups": self.subgroups,
            "estimates": {
                name: asdict(value) | {"gain": asdict(self.gains[name])}
                for name, value in self.values.items()
            },
            "withheld": self.withheld,
            "diagnostics": self.diagnostics,
            "warnings": self.warnings,
        }


def sign_of(gain: Interval, level: float) -> int:
    size = max(abs(level), abs(gain.value))
    rounding = 1e-6 * size if gain.half_width < 1e-8 * size else 0
    return 0 if np.isnan(gain.value) else int(gain.low > rounding) - int(gain.high < -rounding)


def as_dict(found: Interval | None) -> dict[str, float | None] | None:
    if not found:
        return None
    return {name: value if np.isfinite(value) else None for name, value in asdict(found).items()}
