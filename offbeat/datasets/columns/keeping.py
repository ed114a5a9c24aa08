"""Side columns, which reach the shards without being trained on: the group, and those kept."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.datasets import limits
from offbeat.datasets.columns import cells, paths, spellings
from offbeat.datasets.columns.fields import refuse_unusable
from offbeat.datasets.options import KEEP_ALL, KEEP_TIME, DataOptions
from offbeat.datasets.readers.base import FAULT_COLUMN
from offbeat.datasets.roles import Roles, is_id, is_row_number, matching, named_columns, plain

Kind = Literal["number", "time", "text"]
KEPT = "kept."  # begins the name of a kept column in a shard
ROW = "(row)"  # "*" keeps each row's number in the whole log under this name, unlisted
FIRST_LISTED = "(first)"  # and, always, where the stored list has the one that the log put first
_OTHER_GROUP = "(group)"

_SHORT_TEXT = 64  # bytes in a typical cell
_ROW_BYTES = 768  # of all that "*" keeps. They have no say in the size of a shard
_MOST_TRIED = 8 * limits.KEPT_COLUMNS
_NEARLY_ALL = 0.9
_ISO_TIME = r"^\d{4}[-/]\d{2}([-/]\d{2}([T ]\d.*)?)?$"
_CALENDAR = re.compile(
    r"((event|log|decision|action|visit|order|sent)_)?(date|day|week|month|dt|time|timestamp)"
    r"|(created|logged|recorded|occurred|sent)(_at|_on)?"
)
_TIME_WORD = re.compile(r"(^|_)(date|day|week|month|time|timestamp|datetime|ts|at)(_|$)")
_OF_ANOTHER_EVENT = re.compile(
    r"birth|dob|sign_?up|regist|join|enrol|hire|install|expir|due|first|last|prev|next|since|"
    r"updated|modified|death|start|end"
)


@dataclass(frozen=True)
class SideColumns:
    kept: dict[str, Kind] = field(default_factory=dict)
    time: str | None = None  # says when a row happened, whether or not it is kept
    group: tuple[str, ...] = ()
    other_groups: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by `group_entry`

    @property
    def grouping(self) -> list[str]:
        return [name for names in (self.group, *self.other_groups.values()) for name in names]

    @property
    def names(self) -> list[str]:
        return [*self.kept, *self.grouping]

    @cached_property
    def sources(self) -> frozenset[str]:
        """The stored columns that they may be read from, by their plain names."""
        return frozenset(plain(root) for name in self.names for root in paths.roots(name))


def group_entry(names: Sequence[str]) -> str:
    """What to put in `keep` for the hash of a group other than the declared one. It is unlisted."""
    return _OTHER_GROUP + ",".join(names)


def side_columns(
    tables: Sequence[pa.Table],
    options: DataOptions,
    roles: Roles,
    ignored: Sequence[str],
    file: str,
) -> SideColumns:
    """`tables` are the log's first, with its derived columns."""
    first = _FirstRows(tables, file)
    time, kept = _time_column(first, options, roles, ignored), dict[str, Kind]()
    if KEEP_ALL in options.keep:
        kept = dict(_likely_useful(first, [*roles.get("step", ()), *first.fields(ignored)]))
    if time and {KEEP_ALL, KEEP_TIME} & set(options.keep):
        kept[time] = "time"
    others = {
        entry: first.named(entry.removeprefix(_OTHER_GROUP).split(","), "a run's --column group")
        for entry in options.keep
        if entry.startswith(_OTHER_GROUP)
    }
    named = [name for name in options.keep if name not in (KEEP_ALL, KEEP_TIME, *others)]
    kept |= {name: _kind(first.cells(name)) or "text" for name in first.named(named, "--keep")}
    if time and time in kept:  # nanoseconds are too large for float64, and need not be exact
        kept[time] = "number" if _holds_numbers(first.cells(time)) else "time"
    group = first.named(options.columns.get("group", ()), "--column group")
    return SideColumns(kept, time, group, others)


def kept_values(table: pa.Table, side: SideColumns) -> dict[str, pa.Array]:
    """By their names in a shard. A cell that is odd or absent is NaN or null."""
    found = {}
    for name, kind in side.kept.items():
        values = pa.nulls(len(table), pa.string())
        if kind != "text":
            values = pa.array(np.full(len(table), np.nan))
        with suppress(ValueError, TypeError, pa.ArrowException):
            values = _converted(_column(table, name), kind)
        found[KEPT + name] = values
    return found


class _FirstRows:
    def __init__(self, tables: Sequence[pa.Table], file: str) -> None:
        self.tables, self.file = tables, file
        self.names = [name for name in tables[0].column_names if name != FAULT_COLUMN]

    def named(self, patterns: Sequence[str], flag: str) -> tuple[str, ...]:
        [spelled] = paths.spelled_out(
            {"": tuple(patterns)}, self.tables[0], self.file, flag
        ).values()
        indirect = [name for name in spelled if name[:1] == "-" or "." in name]
        made = paths.with_columns(self.tables[0][:1], indirect).column_names
        return matching(spelled, [name for name in made if name != FAULT_COLUMN], flag, self.file)

    def cells(self, name: str) -> pa.Array:
        """The first that are filled. There are none if the column cannot be read."""
        for table in self.tables:
            with suppress(ValueError, TypeError, pa.ArrowException):
                if (at := paths.find_column(table, name)) is not None:
                    refuse_unusable(table.field(at))
                    table = pa.table({name: table[at].drop_null()[: spellings.SAMPLE_ROWS]})
                array = cells.without_missing_words(_column(table, name)).drop_null()
                if len(array):
                    return array[: spellings.SAMPLE_ROWS]
        return pa.nulls(0)

    def fields(self, names: Sequence[str]) -> Iterator[str]:
        """The names, with those of its fields in place of a column of structs."""

        def inside(name: str, kind: pa.DataType) -> Iterator[str]:
            if not pa.types.is_struct(kind) or name.count(".") >= limits.NESTING:
                yield name
                return
            for child in kind:
                yield from inside(f"{name}.{child.name}", child.type)

        types = dict(zip(self.tables[0].schema.names, self.tables[0].schema.types, strict=True))
        return (each for name in names for each in inside(name, types[name]))


def _column(table: pa.Table, name: str) -> pa.Array:
    table = paths.with_columns(table, [name], amounts=[name])
    at = paths.find_column(table, name)
    return pa.nulls(len(table)) if at is None else cells.unwrapped(table[at])


def _time_column(
    first: _FirstRows, options: DataOptions, roles: Roles, ignored: Sequence[str]
) -> str | None:
    if "time" in roles:
        return roles["time"][0]
    if "time" in options.columns:
        return next(iter(first.named(options.columns["time"], "--column time")), None)
    known = named_columns("time", [*ignored, *roles.get("obs", ()), *roles.get("step", ())])
    ranked: list[tuple[tuple[bool, ...], int, str]] = []
    for name in dict.fromkeys([*known, *ignored[:_MOST_TRIED]]):
        array, words = first.cells(name), plain(name)
        is_dated, is_named = _kind(array) == "time", name in known or _CALENDAR.fullmatch(words)
        if is_dated or (is_named and _holds_numbers(array)):
            is_other = bool(_OF_ANOTHER_EVENT.search(words))
            # Dates outrank numbers, since `time` may count seconds and `day` the days of a week.
            rank = is_other, not is_named, not is_dated, name not in known, words != "timestamp"
            ranked.append((rank, len(ranked), name))
    return min(ranked)[-1] if ranked else None


def _likely_useful(first: _FirstRows, names: Sequence[str]) -> Iterator[tuple[str, Kind]]:
    names = [name for name in names if not is_row_number(name)]
    names.sort(key=lambda name: not (is_id(name) or _TIME_WORD.search(plain(name))))
    count, room = 0, _ROW_BYTES
    for name in names[:_MOST_TRIED]:
        array = first.cells(name)
        if (kind := _kind(array)) is None:
            continue
        size = 8
        if kind == "text" and cells.is_text(array):
            size = 4 + pc.mean(pc.binary_length(array)).as_py()
        if size <= min(room, 4 + _SHORT_TEXT) and count < limits.KEPT_COLUMNS:
            count, room = count + 1, room - size
            yield name, kind


def _holds_numbers(array: pa.Array) -> bool:
    if cells.is_text(array):
        return spellings.mostly(array, spellings.NUMBER, _NEARLY_ALL)
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(test(array.type) for test in tests)


def _kind(array: pa.Array) -> Kind | None:
    """None for lists, maps and bytes."""
    if _holds_numbers(array):
        is_inexact = (np.abs(cells.numbers(array)) >= limits.EXACT_INTEGER).any()
        return "text" if is_inexact and cells.holds_whole_numbers(array) else "number"
    if cells.holds_truths(array):
        return "number"
    if pa.types.is_date(array.type) or pa.types.is_timestamp(array.type):
        return "time"
    if pa.types.is_time(array.type) or pa.types.is_duration(array.type):
        return "number"
    if not cells.is_text(array) or spellings.mostly(array, rf"{spellings.LIST}|^\{{"):
        return None
    return "time" if spellings.mostly(array, _ISO_TIME, _NEARLY_ALL) else "text"


def _converted(array: pa.Array, kind: Kind) -> pa.Array:
    if kind == "text":
        texts = cells.texts(array)
        is_short = pc.less_equal(pc.binary_length(texts), limits.KEPT_TEXT)
        return pc.if_else(is_short, texts, None).cast(pa.string())
    if kind == "time" and cells.is_text(array):
        array = pc.if_else(spellings.matches(array, _ISO_TIME), array, None)
    if pa.types.is_temporal(array.type) or (kind == "time" and cells.is_text(array)):
        values = cells.instants(array)
    elif kind == "time":
        values = np.full(len(array), np.nan)
    else:
        values = cells.numbers(cells.truths_as_numbers(array))[:, 0]
    return pa.array(np.where(np.isfinite(values), values, np.nan))
