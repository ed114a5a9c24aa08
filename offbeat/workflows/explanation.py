"""Explaining a policy on a log, and keeping the explanation with its run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from offbeat.core.settings import Settings
from offbeat.datasets.inspection import announce
from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import InputError, MissingColumn
from offbeat.evaluation.candidates import Trained
from offbeat.evaluation.explaining.explanation import explanation
from offbeat.policy.written import is_written, policy_name
from offbeat.policy.written.names import UNIFORM
from offbeat.runtime.startup import ray_session
from offbeat.tracking.explained import Explained
from offbeat.tracking.html.report import write_explanation, write_report
from offbeat.tracking.run_files import EXPLANATION_FORMAT, RunFiles
from offbeat.tracking.terminal import tree_lines
from offbeat.tracking.tracker import MlflowSettings, Tracker
from offbeat.training.hooks.reporting import never_fatal
from offbeat.workflows.remembering import Opened, open_as_remembered
from offbeat.workflows.selection import Entry, PathLike, absolute_policy, writable_page

_NOT_NEEDED = ("reward", "propensity", "log_propensity")


class ExplainSettings(Settings):
    depth: Annotated[int, Field(ge=1, le=8)] = 3
    seed: NonNegativeInt = 0


def explain(
    policy: PathLike | Callable[..., Any],
    data: Any,
    *,
    depth: int = 3,
    seed: int = 0,
    env: str | None = None,
    report: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """A tree that imitates `policy` on the log `data`, where it departs, and what it heeds.

    A policy is a run, a checkpoint, a function, or text such as "rule:age > 65". `options` are
    `engine` and those of `DataOptions`. `report` is an HTML file to write.
    """
    settings, entry = ExplainSettings(depth=depth, seed=seed), _entry(policy_name(policy))
    page = writable_page(Path(report).expanduser()) if report else None
    with ray_session():
        log, *_, warnings = _opened(entry, data, env, options)
        announce(log)
        shipped = entry.candidate(log, sample=False)
        if shipped.hides_state or shipped.plan_size:
            shipped = Trained(entry.policy(), log.spec, False, entry.path)
            warnings.append("The policy plays chunks, and this explains the first action of each.")
        free = _unhindered(entry, log) or shipped
        found = explanation(log, shipped, free, settings.depth, settings.seed)
    outcome = {"policy": entry.path, "data": _name_of(log), **found}
    outcome["notes"] += warnings
    outcome["summary"] = Explained(outcome).headline
    outcome["text"] = "\n".join(tree_lines(Explained(outcome)))
    if entry.run and not entry.download:
        _keep(outcome | {"policy": absolute_policy(entry.path)}, entry.run)
    if page:
        write_explanation(outcome, page)
    return outcome


def _entry(name: str) -> Entry:
    if name == UNIFORM and is_written(name):
        raise InputError(
            "uniform picks at random whatever the row, so there is nothing to explain."
        )
    if not is_written(name) and RunFiles(Path(name).expanduser()).is_sweep:
        raise InputError(f"{name}: this is a sweep. Name one of its members.")
    return Entry.of(name)


def _unhindered(entry: Entry, log: OfflineData) -> Trained | None:
    """The policy without its `max_change`, if it has one. A rule can keep to `min` and `max`."""
    if is_written(entry.path) or not (policy := entry.policy()).limiter.has_memory:
        return None
    limits = tuple(replace(limit, change=None) for limit in policy.spec.limits)
    return Trained(policy.with_spec(limits=limits), log.spec, False, entry.path)


def _opened(entry: Entry, source: Any, env: str | None, options: dict[str, Any]) -> Opened:
    """As the run read its log. This one may lack the columns that only a verdict needs."""
    if not (job := entry.run.settings() if entry.run else {}):
        return open_as_remembered(source, [], env, options)
    with suppress(MissingColumn):
        opened = open_as_remembered(source, [job], env, options)
        if opened.options is not options:  # else it fell back on these alone
            return opened
    then = job.get("data") or {}
    roles = then.get("columns") or {}
    unused = {name.removeprefix("-") for name in (*_NOT_NEEDED, *_names(roles, True))}
    unused -= set(_names(roles, False))
    lighter = {
        "columns": {role: names for role, names in roles.items() if role not in _NOT_NEEDED},
        **{
            key: {name: value for name, value in then[key].items() if name not in unused}
            for key in ("derive", "shift")
            if then.get(key)
        },
    }
    return open_as_remembered(source, [job | {"data": then | lighter}], env, options)


def _names(roles: dict[str, Any], are_unneeded: bool) -> list[str]:
    given = (names for role, names in roles.items() if (role in _NOT_NEEDED) == are_unneeded)
    return [n for names in given for n in (names.split(",") if isinstance(names, str) else names)]


def _name_of(log: OfflineData) -> str:
    return ", ".join(manifest.name for manifest in log.manifests)


def _keep(outcome: dict[str, Any], files: RunFiles) -> None:
    with never_fatal(f"The explanation cannot be kept in {files.path}"):
        files.write_json(files.explanation_file, EXPLANATION_FORMAT.header() | outcome)
        write_report(files)
        if (link := files.link()).tracking_uri and not files.is_running:
            tracker = Tracker(files, MlflowSettings(tracking_uri=link.tracking_uri))
            with tracker.started():
                tracker.flush()
