"""How a log is read: the user's options, over what checks have settled, over its layout's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.datasets.columns import cells
from offbeat.datasets.columns.deriving import Deriver
from offbeat.datasets.columns.layout import FILE_COLUMN, infer_layout
from offbeat.datasets.columns.shifts import check_shifts
from offbeat.datasets.columns.spellings import loosely
from offbeat.datasets.options import DataOptions, merged, seconds_in, unix_unit
from offbeat.datasets.prepare.interpreting.findings import BEGINS_LATE, Finding
from offbeat.datasets.prepare.interpreting.layouts import recognise
from offbeat.datasets.prepare.staging import Piece, warnings_in
from offbeat.datasets.storage.store import SHARD_MARK
from offbeat.errors import InputError, listing, printable

SAMPLE_ROWS, _SAMPLE_BYTES = 200, 64 << 20
_ADDING_UP = ("categorical", "ignore_features")  # the user's names join those of a layout


class Reading:
    """Creating one reads only the first rows. `settled` are the findings of earlier attempts."""

    def __init__(
        self,
        pieces: Iterable[Piece],
        given: DataOptions,
        name: str,
        settled: Sequence[Finding] = (),
    ) -> None:
        if added := [each for finding in settled for each in finding.options.get("where", ())]:
            given = given.model_copy(update={"where": (*given.where, *added)})
        self.warnings: list[str] = []
        tables, first, deriver = _first_tables(pieces, given, name, self.warnings)
        late = (f.options["columns"].values() for f in settled if BEGINS_LATE in f.cause)
        for [column] in (each for names in late for each in names):
            tables = [table.append_column(column, pa.nulls(len(table))) for table in tables]
        self.file, self.sample = first.part.file.name, tables[0]
        declared = first.reader.declared(first.part.file)
        self.declared = declared = recognise(tables[0], declared, given, first.reader.name)
        if given.columns.get("action") not in (None, declared.columns.get("action")):
            # How a layout's action counts says nothing of another.
            rest = {key: each for key, each in declared.options.items() if key != "first_position"}
            self.declared = declared = replace(declared, options=rest)
        implied = dict(declared.options)
        for finding in settled:
            implied = merged(implied, finding.options)
        own = given.given
        for added_to in _ADDING_UP:
            if names := [*implied.get(added_to, ()), *getattr(given, added_to)]:
                own[added_to] = tuple(dict.fromkeys(names))
        options, regrouped = DataOptions(**merged(implied, own)), []
        ids = given.columns.get("episode")
        if ids and options.one_step and options.rules > 1 and "group" not in options.columns:
            options = options.model_copy(update={"columns": options.columns | {"group": ids}})
            regrouped.append(
                f"With --one-step each row is an episode, so {listing(ids)} is taken as the "
                "group, whose rows are held out together (--column group=NAME)."
            )
        if options.episode_per_file:
            tables = [
                table.append_column(FILE_COLUMN, pa.repeat("", len(table))) for table in tables
            ]
            self.sample = tables[0]
        try:
            layout = infer_layout(tables, options, declared, self.file, deriver)
        except InputError as error:  # a wrong encoding garbles the columns' names
            raise type(error)(" ".join([str(error), *warnings_in(tables[0])])) from None
        # Flags for both kinds of end outrank a stated limit, which recorders often overrun.
        flagged = {"terminated", "truncated"} <= layout.roles.keys()
        stated = {
            "time_limit": options.time_limit or (None if flagged else declared.time_limit),
            "action_space": options.action_space or declared.action_space,
        }
        self.options = options.model_copy(update=stated)
        self.layout = replace(layout, options=self.options)
        check_shifts(self.layout)

        columns = {
            role: names
            for role, names in declared.columns.items()
            if role not in options.columns and names and layout.roles.get(role) == names
        }
        overridden = own.keys() - {"shift", "columns", *_ADDING_UP}
        self.recognised: dict[str, Any] = merged(
            {"columns": columns} if columns else {},
            {name: value for name, value in declared.options.items() if name not in overridden},
        )
        self.notes = (*declared.notes, *map(str, settled), *regrouped)

    @property
    def max_gap(self) -> float | None:
        """In the units that the time column is decoded to."""
        gap = self.options.max_gap
        if gap is None or "time" not in self.layout.roles:
            return None
        if self.layout.has_dates:
            return 1e6 * (seconds_in(gap) if isinstance(gap, str) else gap)
        if not isinstance(gap, str):
            return gap
        [name] = self.layout.roles["time"]
        times = cells.instants(cells.unwrapped(self.layout.shaped(self.sample)[name]))
        if unit := unix_unit(times):
            return seconds_in(gap) * unit
        raise InputError(
            f"{self.file}: {printable(name)} holds plain numbers, whose unit is not known. Give "
            f"--max-gap as a number in that unit, and not as {printable(gap)}."
        )


def _first_tables(
    pieces: Iterable[Piece], options: DataOptions, name: str, warnings: list[str]
) -> tuple[list[pa.Table], Piece, Deriver | None]:
    """Enough rows to tell what the columns hold, and the piece that the first come from."""
    tables: list[pa.Table] = []
    first = deriver = None
    for piece in pieces:
        file = piece.part.file.name
        for table in piece.tables():
            if SHARD_MARK in (table.schema.metadata or {}):
                raise InputError(
                    f"{file}: this is one shard of a prepared store. Give the store's folder; "
                    "if that has no manifest, prepare the log again."
                )
            first = first or piece
            if options.derive or options.where:
                deriver = deriver or Deriver.of(table, options.derive, options.where, file)
                table, kept = deriver.apply(piece.with_absent(table, deriver.inputs), file)
                if kept is not None:
                    warnings += [] if tables else _parted_spellings(table, kept, options.where)
                    table = table.filter(kept)
            tables += [table] if len(table) else []
            if (
                sum(map(len, tables)) >= SAMPLE_ROWS
                or sum(t.nbytes for t in tables) > _SAMPLE_BYTES
            ):
                return tables, first, deriver
    if first is None:
        raise InputError(f"{name}: the log is empty: it has zero rows.")
    if not tables:
        raise InputError(f"{name}: --where keeps none of its rows.")
    return tables, first, deriver


def _parted_spellings(table: pa.Table, kept: np.ndarray, where: Sequence[str]) -> Iterator[str]:
    """SQL compares text exactly, so a filter on 'auto' leaves out 'Auto'."""
    conditions = " ".join(where).casefold()
    for name in (each for each in table.column_names if each.casefold() in conditions):
        if cells.holds_categories(array := cells.unwrapped(table[name])):
            inside, outside = (
                {*pc.unique(array.filter(side)).to_pylist()} - {None} for side in (kept, ~kept)
            )
            known = {loosely(word): word for word in inside}
            for word in sorted(each for each in outside - inside if loosely(each) in known)[:1]:
                yield (
                    f"--where keeps {printable(repr(known[loosely(word)]))} in {printable(name)} "
                    f"but leaves out {printable(repr(word))}, which differs only in spelling. To "
                    "ignore case, compare with ILIKE."
                )
