"""Opening a log so that policies are judged on rows that none of them has trained on."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from offbeat.datasets.columns.keeping import group_entry
from offbeat.datasets.drift import holds_rows_of
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.options import KEEP_ALL, DataOptions
from offbeat.datasets.storage.store import PreparedStore
from offbeat.datasets.streaming.split import Split, take_census
from offbeat.errors import InputError, listing, printable
from offbeat.tracking.run_files import RunFiles
from offbeat.training.lineage import NOTHING_HELD, Lineage, unseen_by, was_rewritten
from offbeat.workflows.remembering import Opened, open_as_remembered

FLATTERED = "trained on episodes that are judged here, which flatters a policy"
COPIED = "trained on rows that are judged here, which flatters a policy"
MAY_FLATTER = "flatters"  # in every warning that the judged rows may not be fresh


def open_held_out(
    source: Any,
    runs: Mapping[str, RunFiles],
    env: str | None,
    options: dict[str, Any],
    is_wary: bool = False,
) -> tuple[OfflineData, list[str]]:
    """The log, holding out what no run and no ancestor of one trained on; and warnings.

    `runs` has the run of each judged policy, by the policy's name. Where every row is unseen, or
    none is, the data has no held-out side, and all of it is to be judged. Rows that a run trained
    on are also looked for by their content, if a file has been written anew or if `is_wary`.
    """
    asked = DataOptions(keep=options.get("keep", ()), holdout_after=options.get("holdout_after"))
    options = {name: value for name, value in options.items() if name != "holdout_after"}
    options["keep"] = tuple(dict.fromkeys((KEEP_ALL, *asked.keep)))
    jobs = [job for run in runs.values() if (job := run.settings())]
    opened = open_as_remembered(source, jobs, env, options)
    lineages = {name: Lineage.of(run) for name, run in runs.items()}
    data, warnings = _with_columns_of(lineages, source, opened), opened.warnings
    splits, seen = [], dict[str, None]()
    for member in data.members:
        store = member.store
        wanted = [] if asked.holdout_after is None else [data.after(store, asked.holdout_after)]
        own = {name: found for name, each in lineages.items() if (found := _unseen(each, store))}
        common = _common(data, store, [*wanted, *own.values()])
        if own and not common:
            blamed = [name for name, split in own.items() if not _common(data, store, [split])]
            seen |= dict.fromkeys(blamed or own)
        if not own and not wanted:
            common = _common(data, store, list(_futures(lineages, store)))
        splits.append(common or _common(data, store, wanted))
    if seen:
        started = " (or a run that it started from)" * any(lineages[n].ancestors for n in seen)
        warnings.append(
            f"{listing(seen, 3, 200)}{started} {FLATTERED}. "
            "Train with --holdout, or judge on another log."
        )
    if lost := sorted({origin for each in lineages.values() for origin in each.lost}):
        warnings.append(
            f"A policy started from {listing(lost, 3, 200)}, of whose training there is no record. "
            "If that used episodes that are judged here, it flatters the policy."
        )
    if unknown := [name for name, each in lineages.items() if not each.own]:
        warnings.append(
            f"There is no record of what {listing(unknown, 3, 200)} trained on. "
            "If that includes episodes that are judged here, it flatters the policy."
        )
    data = data.holding_out(splits)
    for name, run in runs.items() if not seen else ():
        is_anew = any(was_rewritten(e, m) for e in lineages[name].own for m in data.manifests)
        known = run.distributions() if is_wary or is_anew else None
        if known and holds_rows_of(data, bool(data.held_out_transitions), known):
            warnings.append(
                f"To go by their numbers, {printable(name, 200)} {COPIED}. They may have been "
                "copied from its log, or have moved within it."
            )
    return data, warnings


def reward_of(run: RunFiles) -> str | None:
    """The name of the reward column that the run trained on, if it had one."""
    return next((each.reward for each in Lineage.of(run).own if each.reward), None)


def _with_columns_of(lineages: Mapping[str, Lineage], source: Any, opened: Opened) -> OfflineData:
    """The log is read again if a run held out by another group or time than it was read with."""
    data, keep, needed = opened.data, opened.options["keep"], dict[str, None]()
    records = [record for each in lineages.values() for record in (*each.own, *each.ancestors)]
    for store in (member.store for member in data.members):
        for holdout in (each.holdout for each in records if unseen_by(each, store, True)):
            if holdout.time_column and holdout.time_column not in store.manifest.kept:
                needed[holdout.time_column] = None
            elif holdout.share and holdout.group not in ((), store.manifest.columns.get("group")):
                needed[group_entry(holdout.group)] = None
    for name in needed:
        with suppress(InputError):  # then none of that run's rows counts as held out
            options: dict[str, Any] = opened.options | {"keep": (*keep, name)}
            data, keep = OfflineData(source, env=opened.env, **options), (*keep, name)
    return data


def _unseen(lineage: Lineage, store: PreparedStore) -> Split | None:
    splits = [unseen_by(each, store, is_ancestor=False) for each in lineage.own]
    splits += [unseen_by(each, store, is_ancestor=True) for each in lineage.ancestors]
    return Split.common_to(found) if (found := list(filter(None, splits))) else None


def _futures(lineages: Mapping[str, Lineage], store: PreparedStore) -> Iterator[Split]:
    """Other files may be another export of the past that a run trained on."""
    for lineage in lineages.values():
        for record in (*lineage.own, *lineage.ancestors):
            if record.holdout.after is not None:
                with suppress(InputError):
                    yield Split.by(store, record.holdout)


def _common(data: OfflineData, store: PreparedStore, splits: list[Split]) -> Split | None:
    """None if no row is held out by them all."""
    split = Split.common_to(splits or [NOTHING_HELD])
    left = take_census(store, split, data.placement).statistics.transitions
    return split if left < store.manifest.accounting.transitions else None
