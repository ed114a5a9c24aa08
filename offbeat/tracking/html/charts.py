"""The geometry of the report's charts. The template draws it as SVG."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 440, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 424, 10, 180
_MOST_POINTS = 300


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float

    @classmethod
    def over(
        cls, values: Iterable[float], start: float, end: float, margin: float = 0.05
    ) -> "Axis":
        known = list(values)
        low, high = min(known), max(known)
        room = margin * (high - low) if high - low > 1e-9 * abs(high) else 0.1 * abs(high) or 1
        return cls(low - room, high + room, start, end)

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self(count * step), figure(count * step, 6)) for count in counts]


@dataclass(frozen=True)
class Curves:
    title: str
    x: Axis
    y: Axis
    lines: dict[str, list[tuple[float, float]]]
    baseline: float | None

    @classmethod
    def of(
        cls,
        title: str,
        series: Mapping[str, Sequence[tuple[float, float]]],
        baseline: float | None = None,
    ) -> "Curves | None":
        kept = {
            name: [
                p for p in points[::-1][:: 1 + len(points) // _MOST_POINTS] if math.isfinite(p[1])
            ]
            for name, points in series.items()
        }
        if not (points := [point for each in kept.values() for point in each]):
            return None
        xs, ys = zip(*points, strict=True)
        x = Axis.over([0, *xs], _LEFT, _RIGHT, margin=0)
        y = Axis.over([*ys, *([] if baseline is None else [baseline])], _BOTTOM, _TOP)
        lines = {name: [(x(a), y(b)) for a, b in each] for name, each in kept.items()}
        return cls(title, x, y, lines, None if baseline is None else y(baseline))


def figure(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.{digits}g}"
