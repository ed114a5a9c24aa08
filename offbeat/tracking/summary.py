"""A result of `select`, of any stored version, arranged for people to read."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offbeat.tracking import wording
from offbeat.tracking.wording import count, plain

_URGENCY = {"failed": 0, "warning": 1, "assumed": 2, "not_tested": 3, "passed": 4}
_SAME_AT_ONE_STEP = {"pdis": "is", "wpdis": "wis"}
_DIRECTIONS = {"better": "higher", "worse": "lower", "cannot_tell": "unclear"}
# Version 1 names the estimator that decided only in its first reason.
_OLD_DECIDERS = {"Fitted Q evaluation puts": "fqe", "The weighted doubly robust estimator p": "wdr"}
_UNCHECKED = (
    "This verdict comes from an earlier release, which made far fewer checks. "
    "Judge the policy again before you rely on it."
)


def number(value: float, decimals: int | None = None, signed: bool = False) -> str:
    """Without an exponent, and never rounded to 0, since a sign can be the whole answer."""
    if abs(value) < 1e-12 * 0.1 ** (decimals or 0):  # only the noise of arithmetic
        return "0"
    sign = "+" if signed and value > 0 else ""
    if not 1e-9 <= abs(value) < 1e15:
        return f"{sign}{value:.3g}"
    if abs(value) >= 1000 or (decimals is not None and round(value, decimals)):
        return f"{sign}{value:,.{decimals or 0}f}"
    digits = 4 if decimals is None else 1
    return sign + np.format_float_positional(value, digits, fractional=False, trim="-")


@dataclass(frozen=True)
class Span:
    """An estimate, shown as precisely as its interval warrants. Without a value it is a bound."""

    value: float | None
    low: float | None
    high: float | None
    signed: bool = False
    decimals: int | None = None

    @classmethod
    def of(cls, interval: Mapping[str, Any] | None, signed: bool = False) -> "Span":
        value, low, high = ((interval or {}).get(key) for key in ("value", "low", "high"))
        if low is None or high is None or not math.isfinite(high - low):
            return cls(value, None, None, signed)
        if high - low <= max(1e-6 * max(abs(low), abs(high)), 1e-12):
            return cls(value, low, high, signed)
        decimals = 1 - math.floor(math.log10((high - low) / 2))  # two digits of the margin
        return cls(value, low, high, signed, max(decimals, 0))

    def shown(self, value: float | None) -> str:
        return "unknown" if value is None else number(value, self.decimals, self.signed)

    @property
    def point(self) -> str:
        return self.shown(self.value)

    @property
    def range(self) -> str:
        return "" if self.low is None else f"{self.shown(self.low)} to {self.shown(self.high)}"

    def __str__(self) -> str:
        return f"{self.point} ({self.range})" if self.range else self.point


def _alike(spans: Iterable[Span]) -> list[Span]:
    """With the same decimals, so that a reader can subtract one from another."""
    given = list(spans)
    known = (each.decimals for each in given if each.decimals is not None)
    decimals = max(known, default=None)
    return [replace(each, decimals=decimals) for each in given]


class Summary:
    """Its texts still hold the user's own, which whoever shows them has to escape."""

    def __init__(self, outcome: Mapping[str, Any]) -> None:
        self._outcome, self._is_old = outcome, "gain" not in outcome
        self.policy: str = outcome["policy"]
        self.level = f"{100 * outcome.get('level', 0.95):.6g}%"  # of the gain's interval
        self.is_main: bool = outcome.get("is_main", True)
        self.measured: str = outcome.get("measured") or "reward"
        self.is_one_step: bool = outcome["horizon"] == 1
        self.unit = "decision" if self.is_one_step else "episode"
        statuses = {each["name"]: each["status"] for each in outcome.get("checks", ())}
        self.is_wanted = self.is_main or statuses.get("reward") in ("warning", "assumed")
        self.verdict = self._label(outcome)
        self.reasons: list[str] = outcome.get("notes", outcome["reasons"])
        self.assumptions: list[str] = outcome.get("assumptions", [])
        self.would_settle: list[str] = outcome.get("would_settle", [])
        self.guards: list[dict[str, Any]] = outcome.get("guards", [])
        self.unmet_guards = [each for each in self.guards if each["status"] != "holds"]
        self.breaks_a_guard = any(each["status"] == "broken" for each in self.guards)
        self.ranking = list(zip(outcome["ranking"], outcome["scores"], strict=True))

        against = outcome.get("against")
        self.against: str | None = against["policy"] if against else None
        self.baseline_name = self.against or "the logged policy"
        self.decided_by, value, gain = self._decision()
        baseline = against["value"] if against else outcome["logged"]
        self.value, self.baseline, self.gain = _alike(
            (self._value(value), self._value(baseline), Span.of(gain, signed=True))
        )

    @property
    def headline(self) -> str:
        other = self.baseline_name
        line = {
            "better": f"Better than {other}",
            "worse": f"Worse than {other}",
            "cannot_tell": f"Cannot tell whether it beats {other}",
            "unclear": f"Cannot tell whether {self.measured} differs from that under {other}",
        }.get(self.verdict, f"{plain(self.verdict)} {self.measured} than under {other}")
        if self.breaks_a_guard:
            return f"{line}, {'but' if self.verdict == 'better' else 'and'} it breaks a guard"
        if self.unmet_guards and self.verdict == "better":
            return f"{line}, but a guard may not hold"
        return line

    @property
    def notice(self) -> str:
        """Why the figures are not to be taken as they stand."""
        failed = {each["name"] for each in self.checks if each["status"] == "failed"}
        if self.gain.value is not None and failed & {"size", "horizon"}:
            return "A check has failed, so these figures may mislead."
        return _UNCHECKED if self._is_old else ""

    @property
    def gain_name(self) -> str:
        return "Gain" if self.is_wanted else "Change"

    @property
    def measure(self) -> str:
        """What the values are, and what they rest on."""
        outcome = self._outcome
        what = f"the average {self.measured} per decision"
        if not self.is_one_step:
            steps = count(outcome["horizon"], "step")
            what = f"the total {self.measured} over an average episode's first {steps}"
            if outcome["gamma"] != 1:
                what += f", discounted by {outcome['gamma']:g} a step"
        basis = count(outcome["episodes"], f"logged {self.unit}")
        if groups := outcome.get("groups"):
            basis += f" in {count(groups['count'], 'group')} by {groups['column']}"
        text = f"Values are {what}, judged on {basis}."
        if not self.is_wanted:
            text += " The policy was trained for another reward, so higher need not be better."
        return text

    @property
    def checks(self) -> list[dict[str, Any]]:
        """The most urgent first."""
        found = sorted(self._outcome.get("checks", ()), key=lambda each: _URGENCY[each["status"]])
        return [each | {"title": plain(each["name"], wording.CHECKS)} for each in found]

    @property
    def warnings(self) -> list[str]:
        """Those that no reason or check has given already."""
        said = " ".join([*self.reasons, *(f"{c['message']} {c['advice']}" for c in self.checks)])
        return [each for each in self._outcome["warnings"] if each not in said]

    @property
    def subgroups(self) -> list[dict[str, Any]]:
        rows = []
        for each in self._outcome.get("subgroups", ()):
            gain = Span.of(each["gain"], signed=True)
            decimals = None if gain.value is None else gain.decimals
            baseline = Span(each["baseline"], None, None, decimals=decimals)
            own = {"gain": gain, "baseline": baseline, "verdict": self._label(each)}
            rows.append(each | own)
        return rows

    @property
    def outcomes(self) -> list[dict[str, Any]]:
        keys, rows = ("baseline", "value", "change"), []
        for each in self._outcome.get("outcomes", ()):
            spans = _alike(Span.of(each[key], signed=key == "change") for key in keys)
            rows.append(each | dict(zip(keys, spans, strict=True)))
        return rows

    @property
    def estimates(self) -> list[dict[str, Any]]:
        found = self._distinct(self._outcome["estimates"])
        values = _alike(map(self._value, found.values()))
        gains = _alike(Span.of(each.get("gain"), signed=True) for each in found.values())
        return [
            {"title": self._estimator(name), "value": value, "gain": gain}
            | {"decides": name == self.decided_by}
            for name, value, gain in zip(found, values, gains, strict=True)
        ]

    @property
    def withheld(self) -> list[tuple[str, str]]:
        """The estimators that share a reason, and that reason."""
        by_reason: dict[str, list[str]] = {}
        for name, reason in self._distinct(self._outcome["withheld"]).items():
            by_reason.setdefault(reason, []).append(self._estimator(name).lower())
        return [
            (", ".join(names), reason.replace("FQE", "the fitted model"))
            for reason, names in by_reason.items()
        ]

    @property
    def diagnostics(self) -> list[tuple[str, str]]:
        return [
            (plain(name, wording.DIAGNOSTICS), value if isinstance(value, str) else number(value))
            for name, value in self._outcome["diagnostics"].items()
            if isinstance(value, str | int | float)
        ]

    def _label(self, judged: Mapping[str, Any]) -> str:
        """More of a column that is not the run's reward may be good or bad."""
        if self.is_wanted:
            return str(judged["verdict"])
        return str(judged.get("direction") or _DIRECTIONS[judged["verdict"]])

    def _decision(self) -> tuple[str | None, Any, Any]:
        """The estimator that decides, its value and its gain."""
        outcome = self._outcome
        if not self._is_old:
            return outcome["decided_by"], outcome["value"], outcome["gain"]
        first = "".join(self.reasons[:1])
        name = next((name for words, name in _OLD_DECIDERS.items() if first.startswith(words)), "")
        estimate = outcome["estimates"].get(name, {})
        return name or None, estimate, estimate.get("gain")

    def _value(self, interval: Mapping[str, Any] | None) -> Span:
        """Version 1 let a rate's interval run below 0, and kept no sign of whether it can."""
        span = Span.of(interval)
        if self._is_old and (span.low or 0) < 0 <= self._outcome["logged"]["value"]:
            return replace(span, low=None, high=None)
        return span

    def _distinct(self, by_estimator: Mapping[str, Any]) -> dict[str, Any]:
        twins = _SAME_AT_ONE_STEP if self.is_one_step else {}
        return {name: v for name, v in by_estimator.items() if twins.get(name) not in by_estimator}

    def _estimator(self, name: str) -> str:
        names = wording.ONE_STEP_ESTIMATORS if self.is_one_step else wording.ESTIMATORS
        return f"{names[name]} ({name})" if name in names else name
