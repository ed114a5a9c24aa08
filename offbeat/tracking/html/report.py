"""A run or a sweep as one page that needs nothing else."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from offbeat.core.settings import flattened
from offbeat.tracking.html import charts
from offbeat.tracking.html.charts import Curves
from offbeat.tracking.run_files import RunFiles, write_whole

_VERDICTS = {
    "better": "Better than the logged policy",
    "worse": "Worse than the logged policy",
    "cannot_tell": "Cannot tell whether it beats the logged policy",
}
_SCORE = "evaluation/return_mean"


def write_report(files: RunFiles) -> None:
    facts, evaluation = files.facts(), files.evaluation()
    logged = facts.logged_return_mean if facts else None
    intervals = {"logged": evaluation["logged"], **evaluation["estimates"]} if evaluation else {}
    ranking = zip(evaluation.get("ranking", ()), evaluation.get("scores", ()), strict=True)
    page = _template().render(
        name=files.path.absolute().name,
        is_sweep=files.is_sweep,
        result=files.result(),
        evaluation=evaluation,
        headline=_VERDICTS.get(evaluation.get("verdict", "")),
        intervals=intervals,
        ranking=[(_short(path, files), score) for path, score in ranking],
        policy=_short(evaluation.get("policy", ""), files),
        curves=list(filter(None, (_of_sweep if files.is_sweep else _of_run)(files, logged))),
        facts=facts,
        settings=flattened(files.settings()),
        charts=charts,
    )
    write_whole(files.report_file, page.encode(errors="replace"))


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["figure"] = charts.figure
    return environment.from_string(Path(__file__).with_name("report.html.j2").read_text("utf-8"))


def _short(path: str, files: RunFiles) -> str:
    full, folder = Path(path).absolute(), files.path.absolute()
    base = next((each for each in (folder, folder.parent) if each in full.parents), None)
    return str(full.relative_to(base)) if base and Path(path).is_absolute() else path


def _series(rows: list[dict[str, float]], name: str) -> list[tuple[float, float]]:
    return [(row["updates"], row[name]) for row in rows if name in row]


def _of_run(files: RunFiles, logged: float | None) -> Iterator[Curves | None]:
    rows = files.progress()
    yield Curves.of("Return in the environment", {"policy": _series(rows, _SCORE)}, logged)
    for name in dict.fromkeys(name for row in rows for name in row):
        if name.endswith("_loss") and "/" not in name:
            both = {"training": _series(rows, name), "held out": _series(rows, f"held_out/{name}")}
            yield Curves.of(name, {side: points for side, points in both.items() if points})
    for name in ("held_out/action_agreement", "q_mean", "value_mean", "updates_per_second"):
        yield Curves.of(name, {"": _series(rows, name)})


def _of_sweep(files: RunFiles, logged: float | None) -> Iterator[Curves | None]:
    """A member keeps its colour in every chart, and in the table."""
    names = [member["name"] for member in files.result().get("members", ())]
    rows: dict[str, Any] = {name: RunFiles(files.path / name).progress() for name in names}
    for metric in (_SCORE, "held_out/action_agreement", "held_out/critic_loss", "q_mean"):
        series = {name: _series(own, metric) for name, own in rows.items()}
        yield Curves.of(metric, series, logged if metric == _SCORE else None)
