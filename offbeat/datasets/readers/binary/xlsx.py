"""Excel workbooks, read a row at a time."""

import re
import warnings
import zipfile
from collections.abc import Container, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa

from offbeat.datasets import limits
from offbeat.datasets.readers.base import Declared, Part, Reader, SourceFile, decoding, runs
from offbeat.datasets.readers.binary.bundles import zip_names
from offbeat.datasets.readers.tensors import cells_to_arrow
from offbeat.datasets.readers.trees.array_layout import ACTION
from offbeat.datasets.roles import plain
from offbeat.errors import listing, printable, require_extra

LOADED_BYTES = 256 << 20  # the texts and styles that all sheets share are loaded whole
SHEET_COLUMN = "sheet"
_HEAD_ROWS = 100
_TABLE_CELLS = 200_000
_Row = Sequence[Any]


@dataclass(frozen=True)
class _Table:
    sheet: Any
    names: tuple[str, ...]
    titles: int  # rows above the table
    first: int  # of its rows of values, among those that are not empty
    cells: int  # in the first rows


class XlsxReader(Reader):
    name = "xlsx"

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        return "xl/workbook.xml" in zip_names(file, head)

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with self._opened(part.file) as book:
            tables = _chosen(book, part.file.hints.names)
            for table in tables:
                wanted = {
                    at: name
                    for at, name in enumerate(table.names)
                    if columns is None or name in columns
                } or dict(enumerate(table.names))
                for rows in runs(islice(_rows(table.sheet), table.first, None), len, _TABLE_CELLS):
                    cells = [[row[at] if at < len(row) else None for row in rows] for at in wanted]
                    found = pa.table(list(map(cells_to_arrow, cells)), list(wanted.values()))
                    if len(tables) > 1 and SHEET_COLUMN not in table.names:
                        titles = pa.repeat(table.sheet.title, len(rows))
                        found = found.append_column(SHEET_COLUMN, titles)
                    yield found

    def declared(self, file: SourceFile) -> Declared:
        with self._opened(file) as book:
            tables = _chosen(book, file.hints.names)
            read = [table.sheet.title for table in tables]
            notes = [
                f"Passed over {table.titles} rows above the table in {printable(title)}."
                for title, table in zip(read[:3], tables, strict=False)
                if table.titles
            ]
            doubts: list[str] = []
            for sheet in book.worksheets:
                if sheet.title not in read and next(_rows(sheet), None):
                    other = _table(sheet, file.hints.names)
                    is_rival = other and _has_action(other) == _has_action(tables[0])
                    (doubts if is_rival else notes).append(
                        f"The sheet {printable(sheet.title)} is not read, as the log is taken "
                        f"from {listing(read)}. To read it instead, save it as a file of its own."
                    )
        if len(read) > 1:
            doubts.append(
                f"The sheets {listing(read)} have the same columns, and are read one after another."
                f" If each is an episode, pass --column episode={SHEET_COLUMN}. To read one, pass "
                f"--where \"{SHEET_COLUMN} = 'NAME'\"."
            )
        return Declared(notes=tuple(notes), warnings=tuple(doubts))

    @contextmanager
    def _opened(self, file: SourceFile) -> Iterator[Any]:
        require_extra("xlsx", "openpyxl", "defusedxml")
        import openpyxl

        with decoding(file.name, self.name), file.open() as source:
            _check_sizes(zipfile.ZipFile(source).infolist(), file.size)
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                book = openpyxl.load_workbook(source, read_only=True, data_only=True)
            with closing(book):
                yield book


def _check_sizes(members: Sequence[zipfile.ZipInfo], size: int) -> None:
    if sum(m.file_size for m in members) > max(
        limits.EXPANSION_FREE_BYTES, limits.EXPANSION * size
    ):
        raise ValueError(f"it expands to more than {limits.EXPANSION} times its size")
    for member in members:
        is_loaded = member.filename.endswith(".xml") and "worksheets/" not in member.filename
        if is_loaded and member.file_size > LOADED_BYTES:
            raise ValueError(
                f"its {member.filename} is over {LOADED_BYTES >> 20} MiB. Save the sheet as CSV"
            )


def _rows(sheet: Any) -> Iterator[_Row]:
    """Those that are not empty."""
    sheet.reset_dimensions()  # many writers state them wrongly
    return (row for row in sheet.iter_rows(values_only=True) if _filled(row))


def _filled(row: _Row) -> list[Any]:
    return [cell for cell in row if cell is not None and cell != ""]


def _chosen(book: Any, names: tuple[str, ...]) -> list[_Table]:
    """The visible sheet that looks most like a log, and those with the same columns."""
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    tables = [table for sheet in visible if (table := _table(sheet, names))]
    if not tables and names:
        raise ValueError(f"no sheet has a table of {len(names)} columns, as --names gives")
    if not tables:
        raise ValueError(
            "no sheet has a row of column names above its values. Give the names with --names"
        )
    best = max(tables, key=lambda table: (_has_action(table), table.cells))
    return [table for table in tables if set(table.names) == set(best.names)]


def _has_action(table: _Table) -> bool:
    return any(ACTION.fullmatch(re.split(r"[_\d]", plain(name))[0]) for name in table.names)


def _table(sheet: Any, names: tuple[str, ...]) -> _Table | None:
    """The header is the row with the most texts, among those about as wide as the table."""
    rows = list(islice(_rows(sheet), _HEAD_ROWS))
    counts = [len(_filled(row)) for row in rows]
    texts = [sum(isinstance(cell, str) for cell in _filled(row)) for row in rows]
    wide = [at for at, count in enumerate(counts) if 2 * count > max(counts) > 1]
    if not wide:
        return None
    top = max(wide, key=texts.__getitem__)
    is_header = 2 * texts[top] > counts[top] and top + 1 < len(rows)
    if names:
        is_header = is_header and texts[top] == counts[top] > texts[top + 1]
        top = top if is_header else wide[0]
        used = {at for row in rows[top:] for at, cell in enumerate(row) if cell is not None}
        if max(used) - min(used) + 1 != len(names):
            return None
        header: _Row = [None] * min(used) + list(names)
    elif is_header:
        header = rows[top]
    else:
        return None
    labels = tuple(f"Unnamed: {at}" if c in (None, "") else str(c) for at, c in enumerate(header))
    return _Table(sheet, labels, top, top + is_header, sum(counts[top:]))
