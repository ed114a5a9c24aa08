"""The report's charts, drawn by matplotlib as SVG that stands inside the page."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import TYPE_CHECKING

from markupsafe import Markup

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WIDTH, HEIGHT = 440, 210
COLOURS = (
    *("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2"),
    *("#a16207", "#db2777", "#4d7c0f", "#475569", "#7dd3fc", "#fbbf24"),
)
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 424, 10, 180
_FEWEST_POINTS, _MOST_POINTS = 4, 300
_DARK, _PALE = "#475569", "#e2e8f0"
# The drawing, without the file's prologue, its metadata and the definitions of its clip paths.
_DRAWING = re.compile(r'(viewBox="[^"]*").*?(<g id="figure_1">.*</g>)', re.DOTALL)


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
        from matplotlib.ticker import MaxNLocator

        values = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)
        return [
            (self(at), figure(at, 6)) for at in map(float, values) if self.low <= at <= self.high
        ]


@dataclass(frozen=True)
class Curves:
    title: str
    x: Axis
    y: Axis
    lines: dict[str, list[tuple[float, float]]]  # `series`, as positions on `x` and `y`
    baseline: float | None  # `logged`, as a position on `y`
    series: Mapping[str, Sequence[tuple[float, float]]] = field(default_factory=dict)  # last first
    logged: float | None = None

    @classmethod
    def of(
        cls,
        title: str,
        series: Mapping[str, Sequence[tuple[float, float]]],
        baseline: float | None = None,
        is_share: bool = False,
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
        shown = [*ys, *([] if baseline is None else [baseline])]
        y = Axis.over(shown, _BOTTOM, _TOP)
        # The room around a flat line must not suggest a rate below 0, or a share above 1.
        floor, ceiling = 0 if min(shown) >= 0 else -math.inf, 1 if is_share else math.inf
        y = replace(y, low=max(y.low, floor), high=min(y.high, max(ceiling, *shown)))
        lines = {name: [(x(a), y(b)) for a, b in each] for name, each in kept.items()}
        return cls(title, x, y, lines, None if baseline is None else y(baseline), kept, baseline)

    @property
    def is_short(self) -> bool:
        """A line through so few points would suggest a trend that nobody measured."""
        return max(map(len, self.series.values())) < _FEWEST_POINTS

    @property
    def updates(self) -> list[float]:
        return sorted({at for points in self.series.values() for at, _ in points})


def figure(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.{digits}g}"


def draw_curves(charts: Iterable[Curves]) -> Iterator[Markup]:
    with _axes(HEIGHT, box=(0.14, 0.14, 0.78, 0.81)) as axes:
        axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
        axes.tick_params(bottom=False, left=False, labelsize=13)
        axes.grid(axis="y", color=_PALE)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(lambda value, _: figure(value, 6))
            axis.set_label_coords(0, 0)  # placing the empty label would lay out the ticks again
        for chart in charts:
            axes.set(xlim=(chart.x.low, chart.x.high), ylim=(chart.y.low, chart.y.high))
            if chart.logged is not None:
                axes.axhline(chart.logged, color=_DARK, linestyle="--", linewidth=1)
            for index, (points, colour) in enumerate(zip(chart.series.values(), cycle(COLOURS))):
                if points:
                    axes.plot(*zip(*points, strict=True), color=colour, gid=f"series-{index}")
                    _dot(axes, *points[0], colour)
            yield _taken_as_svg(axes, chart.title, list(chart.series))


@contextmanager
def _axes(height: int, box: tuple[float, float, float, float]) -> Iterator["Axes"]:
    """Charts of a kind share their axes, since making those takes longer than drawing."""
    from matplotlib import style  # slow to import, so only once there is something to draw
    from matplotlib.figure import Figure

    ours = {"svg.fonttype": "none", "lines.linewidth": 2, "lines.solid_capstyle": "round"}
    with style.context(["default", ours]):  # the user's settings neither count nor change
        yield Figure((WIDTH / 72, height / 72), frameon=False).add_axes(box, frameon=False)


def _dot(axes: "Axes", x: float, y: float, colour: str) -> None:
    axes.plot([x, x], [y, y], color=colour, linewidth=8)  # a marker would need an id in the page


def _taken_as_svg(axes: "Axes", title: str, names: Sequence[str] = ()) -> Markup:
    """Empties the axes. The title and the series' names are escaped here: matplotlib sees none."""
    document = io.StringIO()
    axes.figure.canvas.print_figure(document, format="svg")
    for artist in list(axes.lines):
        artist.remove()
    [(box, drawing)] = _DRAWING.findall(document.getvalue())
    drawing = re.sub(r'<g id="series-(\d+)">', r"<g><title>{\1}</title>", drawing)
    drawing = re.sub(r' (id|clip-path)="[^"]*"|font-family: [^;"]*;?', "", drawing)
    svg = Markup(f'<svg {box} role="img" aria-label="{{title}}">{drawing}</svg>')
    return svg.format(*names, title=title)
