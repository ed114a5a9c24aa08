"""What a run and its ancestors trained on, and which rows of some log that leaves unseen."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from itertools import accumulate
from pathlib import Path, PurePosixPath
from typing import Any

from offbeat.core.provenance import FileRows, Holdout
from offbeat.core.uris import is_registered
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.options import KEEP_ALL
from offbeat.datasets.storage.places import Place, absolute_name
from offbeat.datasets.storage.sources import has_grown_from
from offbeat.datasets.storage.store import Manifest, PreparedStore
from offbeat.datasets.streaming.blocks import Member
from offbeat.datasets.streaming.split import Split, take_census
from offbeat.errors import InputError
from offbeat.policy.storage import run_holding
from offbeat.tracking.registry import folder_of
from offbeat.tracking.run_files import DatasetRecord, RunFiles
from offbeat.training.saving import checkpoints

NOTHING_HELD = Split(0, 0)


@dataclass(frozen=True)
class Lineage:
    """The logs behind a policy's weights."""

    own: tuple[DatasetRecord, ...] = ()
    ancestors: tuple[DatasetRecord, ...] = ()
    lost: tuple[str, ...] = ()  # ancestors of which nothing is known

    @classmethod
    def of(cls, run: RunFiles, children: tuple[Path, ...] = ()) -> "Lineage":
        facts = run.facts()
        if facts and facts.ancestors is not None:
            return cls(facts.datasets, facts.ancestors, facts.lost_ancestors)
        job = run.settings()
        own = (
            tuple(_completed(each, job, facts.description) for each in facts.datasets)
            if facts
            else ()
        )
        return replace(
            cls.inherited(job.get("init_from"), (*children, run.path.resolve())), own=own
        )

    @classmethod
    def inherited(
        cls, origin: str | None, children: tuple[Path, ...] = (), store: str | None = None
    ) -> "Lineage":
        """That of a run which has only just started from `origin`, perhaps a model in `store`."""
        if not origin:
            return cls()
        with suppress(InputError, OSError):
            run = RunFiles(folder_of(origin, store)) if is_registered(origin) else _run_of(origin)
            if run and run.path.resolve() not in children and (parent := cls.of(run, children)).own:
                records = {repr(each): each for each in (*parent.own, *parent.ancestors)}
                return cls((), tuple(records.values()), parent.lost)
        return cls(lost=(origin,))


def _run_of(origin: str) -> RunFiles | None:
    place = Place.parse(origin)
    run = run_holding(Path(place.path)) if place.is_local and place.exists() else None
    if not run and (place / checkpoints.STATE_FILE).exists():  # kept outside its run's folder
        run = Path(checkpoints.read_checkpoint(place).state.job["out"])
    return RunFiles(run) if run else None


def record_of(member: Member) -> DatasetRecord:
    manifest = member.store.manifest
    source = manifest.sources[0]
    return DatasetRecord(
        PurePosixPath(source).name or source,
        source,
        manifest.digest,
        asdict(manifest.accounting),
        decisions=manifest.decisions,
        sources=manifest.sources,
        files=manifest.file_rows,
        holdout=member.holdout,
        reward=next(iter(manifest.columns.get("reward", ())), None),
    )


def _completed(
    old: DatasetRecord, job: dict[str, Any], description: Sequence[str]
) -> DatasetRecord:
    """A record of the first format, with what the run's other files can tell."""
    sources = (job.get("data") or {}).get("source")
    sources = tuple(map(absolute_name, sources)) if isinstance(sources, list) else ()
    columns = next((line for line in description if line.startswith("Columns")), "")
    reward = re.search(r"  reward=(.+?)(  \w+=|$)", columns)
    return replace(
        old,
        sources=sources if old.source in sources else (old.source,),
        holdout=Holdout(job.get("holdout") or 0.0, job.get("split_seed") or 0),
        reward=reward[1] if reward else None,
    )


def unseen_by(record: DatasetRecord, store: PreparedStore, is_ancestor: bool) -> Split | None:
    """Holds out the store's rows that the record's job did not train on. None if it read none."""
    manifest, holdout = store.manifest, record.holdout
    split = NOTHING_HELD
    with suppress(InputError):  # without its group or its time, no row is known to be unseen
        split = Split.by(store, holdout)
    if record.digest == manifest.digest or (record.decisions or None) == manifest.decisions:
        return split
    if not (record.files and manifest.file_rows):
        return _unseen_by_name(record, manifest, split)
    files = _paired(record, manifest)
    pairs = [(old, new) for old, new in files if old]
    if not pairs:
        return None
    if holdout.group and holdout.share and split.may_hold_any:
        return split  # even in a new file, a group that was trained on is no fresh evidence
    # If a run's own files are read into other episodes, a warning says so.
    is_same = [each.mark for each in record.files] == [each.mark for each in manifest.file_rows]
    if split.share and (is_ancestor or not is_same):
        was_continuing = record.accounting["episodes"] == 1
        has_ids = "episode" in manifest.columns and not was_continuing
        steps = record.accounting["transitions"] if was_continuing else None
        is_alike = all(_is_placed_alike(old, new, has_ids) for old, new in pairs)
        split = replace(split, continuing_steps=steps) if is_alike else NOTHING_HELD
    read = [_rows_read(old, new) for old, new in files]
    return _beyond(read, manifest, split)


def _unseen_by_name(record: DatasetRecord, manifest: Manifest, split: Split) -> Split | None:
    """For a table in memory, or a run or a store from before files were recorded."""
    if {*record.sources} & {*manifest.sources} and len(manifest.sources) <= len(record.sources):
        was_continuing = record.accounting["episodes"] == 1 and not record.holdout.group
        has_moved = was_continuing and record.accounting["rows"] != manifest.accounting.rows
        return NOTHING_HELD if has_moved and split.share else split
    read = [file.rows * _lies_in(file.path, record.sources) for file in manifest.file_rows]
    names = [each.path for each in record.files] or record.sources
    if not any(read) and not any(_lies_in(name, manifest.sources) for name in names):
        return None
    is_part = "episode" in manifest.columns and sum(read) in (0, manifest.accounting.rows)
    is_sure = is_part or record.holdout.group or split.after
    return _beyond(read, manifest, split if is_sure else NOTHING_HELD)


def _lies_in(path: str, sources: Sequence[str]) -> bool:
    return any(
        path == source or fnmatchcase(path, source) or fnmatchcase(path, f"{source}/*")
        for source in sources
    )


def _paired(record: DatasetRecord, manifest: Manifest) -> list[tuple[FileRows | None, FileRows]]:
    """Each file of now, after the recorded one that had its content, or else its path."""
    by_mark = {each.mark: each for each in record.files if each.mark}
    by_path = {each.path: each for each in record.files}
    return [(by_mark.get(new.mark) or by_path.get(new.path), new) for new in manifest.file_rows]


def _rows_read(old: FileRows | None, new: FileRows) -> int:
    """A file that was written anew may hold the old rows anywhere."""
    if old is None:
        return 0
    return min(old.rows, new.rows) if has_grown_from(new, old) else new.rows


def was_rewritten(record: DatasetRecord, manifest: Manifest) -> bool:
    return any(old and not has_grown_from(new, old) for old, new in _paired(record, manifest))


def _is_placed_alike(old: FileRows, new: FileRows, has_ids: bool) -> bool:
    """Whether the file's old rows are in the episodes that they were in."""
    if (old.size, old.mark) == (new.size, new.mark):
        return old.places == new.places
    return old.first_places == new.first_places or (has_ids and not has_grown_from(new, old))


def _beyond(read: Sequence[int], manifest: Manifest, split: Split) -> Split:
    """Also holds out what follows the rows that were read of each file."""
    if not 0 < sum(read) < manifest.accounting.rows or KEEP_ALL not in manifest.options.keep:
        return split
    firsts = accumulate((file.rows for file in manifest.file_rows), initial=0)
    spans = tuple((first, first + rows) for first, rows in zip(firsts, read, strict=False) if rows)
    return replace(split, spans=spans)


def _holds_out_new_files(member: Member, record: DatasetRecord) -> bool:
    """As far as counts can tell. Only a verdict's store knows which file a row came from."""
    manifest = member.store.manifest
    unread = sum(new.rows - _rows_read(old, new) for old, new in _paired(record, manifest))
    held_out = manifest.accounting.transitions - member.census.statistics.transitions
    return bool(member.split.after and record.files) and held_out <= unread


def overlap_warnings(data: OfflineData, lineage: Lineage) -> Iterator[str]:
    for member in data.members:
        ancestors = [each for each in lineage.ancestors if not _holds_out_new_files(member, each)]
        splits = [unseen_by(each, member.store, True) for each in ancestors]
        common = Split.common_to([member.split, *filter(None, splits)])
        left = take_census(member.store, common, data.placement).statistics.transitions
        if left > member.census.statistics.transitions:
            cause = "Give them all the same holdout and split_seed."
            if all(each.holdout == member.holdout for each in ancestors):
                cause = (
                    "Their settings agree, but the episodes have changed, or their ids have. Ids "
                    "that are made of files' paths change with the folder that all files share."
                )
            yield (
                f"{member.name}: the holdout overlaps rows that the --init-from run, or one before "
                "it, trained on. That flatters the held_out/ metrics, and a verdict will use only "
                f"what none of them trained on. {cause}"
            )
