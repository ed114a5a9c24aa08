"""Limits on side effects, such as side_effect<=+0.05."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from offbeat.errors import InputError, printable
from offbeat.evaluation.judging.results import Estimates

_RULE = re.compile(r"(.+?)\s*([<>])=?\s*([+-]?)\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(%?)", re.I)


@dataclass(frozen=True)
class Guard:
    """A number with a sign limits the change from the baseline, and one without the level."""

    rule: str
    column: str
    is_ceiling: bool
    limit: float
    is_change: bool
    is_percent: bool

    @classmethod
    def parse(cls, rule: str) -> Self:
        if not (found := _RULE.fullmatch(rule.strip())):
            raise InputError(
                f"--guard {printable(rule)}: write a column, <= or >=, and a number, as in "
                "'cost<=+0.05' for the change from the baseline, 'cost<=+5%' for a share of the "
                "baseline, or 'cost<=0.3' for the level."
            )
        column, side, sign, number, percent = found.groups()
        limit = float(sign + number) / (100 if percent else 1)
        return cls(rule, column, side == "<", limit, bool(sign), bool(percent))

    def judged(self, found: Estimates) -> dict[str, Any]:
        """It holds only if the whole interval is within the limit."""
        status, message = self._status(found)
        return {"rule": self.rule, "column": self.column, "status": status, "message": message}

    def _status(self, found: Estimates) -> tuple[str, str]:
        name = printable(self.column)
        if found.is_spoiled or not (found.gain and found.value and found.baseline):
            return "cannot_tell", f"The log cannot show what the policy does to {name}."
        gain, baseline = found.gain, found.baseline
        is_relative = self.is_change and self.is_percent
        scales = np.abs([baseline.value, baseline.low, baseline.high]) if is_relative else [1] * 3
        limit, *others = self.limit * np.array(scales)
        low, high = gain.low, gain.high
        if not self.is_change:  # the gain's interval also has what the checks add
            low = found.value.low and min(found.value.low, baseline.value + low)
            high = max(found.value.high, baseline.value + high)
        what, form = ("The change in", "+.3g") if self.is_change else ("The level of", ".3g")
        most = "at most" if self.is_ceiling else "at least"
        span = f"from {low:{form}} to {high:{form}}"
        message = f"{what} {name} is {span}, and the guard allows {most} {limit:{form}}."
        beyond = np.subtract.outer([low, high], others) * (1 if self.is_ceiling else -1)
        best, worst = beyond.min(), beyond.max()
        return "holds" if worst <= 0 else "broken" if best > 0 else "cannot_tell", message
