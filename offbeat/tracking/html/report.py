"""A run, a sweep or a verdict alone as one page that needs nothing else."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from offbeat.core.settings import flattened
from offbeat.errors import InputError
from offbeat.tracking import wording
from offbeat.tracking.explained import Explained, label, percent
from offbeat.tracking.html import charts
from offbeat.tracking.html.charts import Axis, Curves
from offbeat.tracking.run_files import RunFiles, write_whole
from offbeat.tracking.summary import Span, Summary, number

_SCORE, _AGREEMENT = "evaluation/return_mean", "held_out/action_agreement"


def write_report(files: RunFiles) -> None:
    facts, evaluation, result = files.facts(), files.evaluation(), files.result()
    logged = facts.logged_return_mean if facts else None
    names = [member["name"] for member in result.get("members", ())]
    members = {name: RunFiles(files.path / name) for name in names}
    curves = _of_sweep(members, logged) if files.is_sweep else _of_run(files, logged)
    if explanation := files.explanation():
        explanation["policy"] = _short(explanation["policy"], files)
    page = _page(
        name=files.path.absolute().name,
        kind="Sweep" if files.is_sweep else "Run",
        summary=Summary(_with_short_paths(evaluation, files)) if evaluation else None,
        explained=Explained(explanation) if explanation else None,
        result=result,
        algorithms={name: own.result().get("algorithm", "") for name, own in members.items()},
        curves=list(filter(None, curves)),
        facts=facts,
        choice=files.choice(),
        settings=flattened(files.settings()),
    )
    write_whole(files.report_file, page)


def write_verdict(outcome: dict[str, Any], file: Path) -> None:
    """The page for a result of `select`, with no run behind it."""
    _write_alone(file, name=outcome["policy"], summary=Summary(outcome))


def write_explanation(outcome: dict[str, Any], file: Path) -> None:
    """The page for a result of `explain`, with no run behind it."""
    _write_alone(file, name=outcome["policy"], explained=Explained(outcome))


def _write_alone(file: Path, **content: Any) -> None:
    page = _page(kind="Policy", result={}, **content)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(page)
    except OSError as error:
        raise InputError(f"{file}: the report cannot be written: {error.strerror}.") from None


def _page(**content: Any) -> bytes:
    return _template().render(content).encode(errors="replace")


@cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters.update(
        number=number, plain=wording.plain, counted=wording.count, algorithm=wording.algorithm
    )
    pages.filters.update(percent=percent, label=label, breakable=_breakable, typeset=_typeset)
    pages.globals.update(charts=charts, scale_of=_scale, span_of=Span.of)
    return pages.get_template("report.html.j2")


def _breakable(name: str) -> Markup:
    """A long name wraps at its joints, and not within a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[_.])(?=[^\W\d])", name))


def _typeset(condition: str) -> Markup:
    """With a comparison's own sign, which stays on the line of its number."""
    signs = {"<=": "≤", ">=": "≥", "<": "<", ">": ">"}
    return _breakable(re.sub(r"(?<= )([<>]=?) ", lambda m: f"{signs[m[1]]}\xa0", condition))


def _scale(spans: Iterable[Span]) -> Axis:
    """Places 0 and all of the spans, in percent of a picture's width."""
    ends = (end for each in spans for end in (each.low, each.value, each.high) if end is not None)
    return Axis.over([0, *ends], 0, 100, margin=0.08)


def _with_short_paths(evaluation: dict[str, Any], files: RunFiles) -> dict[str, Any]:
    short = evaluation | {"ranking": [_short(path, files) for path in evaluation["ranking"]]}
    if against := evaluation.get("against"):
        short["against"] = against | {"policy": _short(against["policy"], files)}
    return short | {"policy": _short(evaluation["policy"], files)}


def _short(path: str, files: RunFiles) -> str:
    full, folder = Path(path).absolute(), files.path.absolute()
    base = next((each for each in (folder, folder.parent) if each in full.parents), None)
    return str(full.relative_to(base)) if base and Path(path).is_absolute() else path


def _series(rows: list[dict[str, float]], name: str) -> list[tuple[float, float]]:
    return [(row["updates"], row[name]) for row in rows if name in row]


def _curves(metric: str, series: dict[str, Any], logged: float | None) -> Curves | None:
    title = wording.plain(metric, wording.METRICS)
    return Curves.of(title, series, logged if metric == _SCORE else None, metric == _AGREEMENT)


def _of_run(files: RunFiles, logged: float | None) -> Iterator[Curves | None]:
    rows = files.progress()
    yield _curves(_SCORE, {"policy": _series(rows, _SCORE)}, logged)
    for name in dict.fromkeys(name for row in rows for name in row):
        if name.endswith("_loss") and "/" not in name:
            both = {"training": _series(rows, name), "held out": _series(rows, f"held_out/{name}")}
            yield _curves(name, {side: points for side, points in both.items() if points}, logged)
    for name in (_AGREEMENT, "q_mean", "value_mean", "updates_per_second"):
        yield _curves(name, {"": _series(rows, name)}, logged)


def _of_sweep(members: dict[str, RunFiles], logged: float | None) -> Iterator[Curves | None]:
    """A member keeps its colour in every chart, and in the table."""
    rows = {name: own.progress() for name, own in members.items()}
    for metric in (_SCORE, _AGREEMENT, "held_out/critic_loss", "q_mean"):
        yield _curves(metric, {name: _series(own, metric) for name, own in rows.items()}, logged)
