"""Setting a log beside what a run trained on."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from offbeat.core.distributions import Distributions
from offbeat.core.provenance import Holdout
from offbeat.datasets.drift import distributions_of, moves
from offbeat.datasets.inspection import labelled
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.options import KEEP_ALL, DataOptions
from offbeat.errors import InputError, listing, printable
from offbeat.tracking.run_files import DatasetRecord, RunFiles
from offbeat.training.config.remembered import data_options_of
from offbeat.training.lineage import Lineage, unseen_by
from offbeat.workflows.remembering import open_as_remembered
from offbeat.workflows.selection import Entry

_SHOWN = 20


def drift(
    source: Any, policy: str, env: str | None, options: dict[str, Any]
) -> tuple[OfflineData, dict[str, Any]]:
    """The log as the run reads it, and how its columns have moved.

    If it is the run's own log with more rows, only those are compared.
    """
    entry = Entry.of(policy)
    if not (entry.run and (records := Lineage.of(entry.run).own)):
        raise InputError(f"--against {printable(policy)}: name a run, or a registered model.")
    earlier = entry.run.distributions() or _measured_now(entry.run, records[0], entry.path)
    keep = (KEEP_ALL, *DataOptions(keep=options.get("keep", ())).keep)
    opened = open_as_remembered(source, [entry.run.settings()], env, options | {"keep": keep})
    data, [member] = opened.data, opened.data.members
    data.warnings += opened.warnings
    splits = (unseen_by(replace(each, holdout=Holdout()), member.store, True) for each in records)
    newer = data.holding_out([next(filter(None, splits), None)])
    columns = moves(newer, bool(newer.held_out_transitions), earlier)
    return data, {
        "against": entry.path,
        "rows": newer.held_out_transitions or data.accounting.transitions,
        "moved": [each["column"] for each in columns if each["moved"]],
        "columns": columns,
    }


def drift_lines(found: dict[str, Any]) -> Iterator[str]:
    moved, count = [each for each in found["columns"] if each["moved"]], len(found["columns"])
    rows = f"in {found['rows']:,} transitions, against what {found['against']} trained on"
    verb = "has" if len(moved) < 2 else "have"
    yield labelled("Drift", f"{len(moved) or 'none'} of {count:,} columns {verb} moved {rows}")
    names = [printable(each["column"], 30) for each in moved[:_SHOWN]]
    for name, each in zip(names, moved, strict=False):
        yield f"  {name:<{max(map(len, names))}}  {each['distance']:4.0%} of the rows: {_how(each)}"
    if len(moved) > _SHOWN:
        yield f"  and {len(moved) - _SHOWN:,} more"


def _how(move: dict[str, Any]) -> str:
    was, now = move["was"], move["is"]
    if isinstance(was, str):
        return f"it held {was}, and now holds {now}"
    if "word" not in move:
        return f"mean {was[0]:.4g} to {now[0]:.4g}, deviation {was[1]:.4g} to {now[1]:.4g}"
    new = f"; new: {listing(move['new'], 5)}" * bool(move["new"])
    return f"{printable(move['word'])} went from {was:.1%} to {now:.1%}{new}"


def _measured_now(run: RunFiles, record: DatasetRecord, name: str) -> Distributions:
    """For a run that recorded none, from its log."""
    job = run.settings()
    for source in (list(record.sources), [each.path for each in record.files]):
        with suppress(InputError):
            data = OfflineData(source, env=job.get("env"), increments=(), **data_options_of(job))
            if data.digest == record.digest or data.manifests[0].decisions == record.decisions:
                return distributions_of(data)
    raise InputError(
        f"{name} has no record of its columns' distributions, and its log, "
        f"{listing(record.sources, 3, 300)}, is no longer as it was. Train anew to get one."
    )
