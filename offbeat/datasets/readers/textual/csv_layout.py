"""Finds the separator and the header of a CSV file from its first lines."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from statistics import multimode

from offbeat.datasets import limits
from offbeat.datasets.readers.textual.given_names import VALUE, above_data, check_count
from offbeat.datasets.readers.textual.text import Text

SEPARATORS = "\t;|,"  # the comma loses ties: it is also a decimal mark and a list's separator
_SAMPLE_ROWS = 200
_SAMPLE_LENGTH = 1 << 18
_SPARE_SPACES = re.compile(r'("[^"]*")|^ +| +$|( ) +', re.MULTILINE)

csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_LENGTH))


@dataclass(frozen=True)
class CsvLayout:
    separator: str
    names: list[str]
    header_line: int  # the last one, should a name hold a line break
    width: int  # cells in a typical row; more than the names when rows end in a separator
    has_header: bool
    agreement: float  # the share of sampled rows that are the header or fit it
    is_aligned: bool = False  # whether any run of spaces is one separator


Layout = CsvLayout  # its released name


def find_layout(sample: str, count: int = 0) -> CsvLayout | None:
    """The reading of the sample that most rows agree with, if any gives two or more columns.

    One that gives `count` columns comes first.
    """

    def merit(layout: CsvLayout | None) -> tuple[bool, float]:
        if layout is None:
            return False, 0
        return layout.agreement >= 0.5 and count == len(layout.names), layout.agreement

    sample, stated = _without_hint(sample)
    layouts = [_layout(sample, mark) for mark in stated or SEPARATORS if mark in sample]
    best = max(filter(None, layouts), key=merit, default=None)
    # Spaces also stand in prose and within cells, so they are the last resort.
    if not stated and merit(best) < (bool(count), 0.5):
        best = max(best, _aligned_layout(sample, count), key=merit)
    return best


def named_layout(text: Text, sample: str, layout: CsvLayout) -> CsvLayout:
    """The layout with the user's names. Its header line is the last line that holds no data."""
    sample, stated = _without_hint(sample)
    lines, rows = _first_rows(_as_words(sample) if layout.is_aligned else sample, layout.separator)
    count = len(text.hints.names)
    if not _typical(len(_trimmed(row)) for row in rows) <= count <= layout.width:
        fullest = max(range(len(rows)), key=lambda at: len(rows[at]) == layout.width)
        check_count(text, lines[fullest], len(_trimmed(rows[fullest])))
    skipped, names = above_data(text, rows)
    last_skipped = lines[skipped - 1] if skipped else bool(stated)
    if layout.is_aligned and not skipped:
        last_skipped = lines[0] - 1
    return replace(layout, names=names, header_line=last_skipped, has_header=True)


def squeezed(lines: str) -> str:
    """With one space between cells, and none around them."""
    is_tight = not lines.startswith(" ") and not any(run in lines for run in ("  ", " \n", "\n "))
    return lines if is_tight else _SPARE_SPACES.sub(r"\1\2", lines)


def _without_hint(sample: str) -> tuple[str, str]:
    """The sample with Excel's `sep=;` line left blank, and the separator that it states."""
    stated = re.match(r'"?sep=(.)"?\1*\n', sample, re.IGNORECASE)
    return (sample[stated.end() - 1 :], stated[1]) if stated else (sample, "")


def _as_words(sample: str) -> str:
    """Squeezed, and with the comments at its top left blank, unless they may be a header."""
    lines = re.sub(r"(?m)^# ", "#", squeezed(_shortened(sample))).split("\n")
    first = next((at for at, line in enumerate(lines) if line[:1] not in "#"), 0)
    spaces = lines[first].count(" ")
    top = [line if line.count(" ") == spaces else "" for line in lines[:first]]
    return "\n".join(top + lines[first:])


def _aligned_layout(sample: str, count: int) -> CsvLayout | None:
    """Cells between spaces, as numpy.savetxt writes them."""
    sample = _as_words(sample)
    if not (layout := _layout(sample, " ")):
        return None
    rows = [row for row in _first_rows(sample, " ")[1] if len(row) == layout.width]
    cells = [cell for row in rows[1:] or rows for cell in row]
    numbers = sum(bool(VALUE.fullmatch(cell)) and not cell.endswith(",") for cell in cells)
    if 2 * numbers <= len(cells) and count != layout.width:
        return None
    names = [layout.names[0].removeprefix("#"), *layout.names[1:]]
    return replace(layout, names=names, is_aligned=True)


def _layout(sample: str, separator: str) -> CsvLayout | None:
    lines, rows = _first_rows(sample, separator)
    if not rows:
        return None
    width = _typical(map(len, rows))
    header = _header_index(rows, width)
    body = rows[header + 1 :]
    width = _typical(map(len, body or [rows[header]]))
    # A last column without a name counts only if it holds values.
    used = max(len(_trimmed(row)) for row in rows[header:])
    names = rows[header][:used]
    if len(names) < 2:
        return None
    fitting = sum(len(_trimmed(row)) <= len(names) <= len(row) for row in rows[header:])
    return CsvLayout(
        separator,
        _column_names(names),
        lines[header],
        width=max(width, len(names)),
        has_header=_are_names(names),
        agreement=fitting / len(rows),
    )


def _shortened(sample: str) -> str:
    end = sample.find("\n", _SAMPLE_LENGTH) + 1
    return sample[:end] if end and sample.count("\n", 0, end) > 20 else sample


def _first_rows(sample: str, separator: str) -> tuple[list[int], list[list[str]]]:
    """The line on which each row ends, and its trimmed cells. Blank rows are left out."""
    reader = csv.reader(io.StringIO(_shortened(sample)), delimiter=separator, skipinitialspace=True)
    stripped = ([cell.strip() for cell in row] for row in reader)
    found = [(reader.line_num, row) for row in islice(filter(any, stripped), _SAMPLE_ROWS)]
    return [line for line, _ in found], [row for _, row in found]


def _header_index(rows: list[list[str]], width: int) -> int:
    """The fullest row of words above the first row of values. Rows above it are titles."""
    used = _typical(len(_trimmed(row)) for row in rows)
    full = [index for index, row in enumerate(rows) if len(_trimmed(row)) >= used]
    first_values = next((index for index in full if any(map(VALUE.fullmatch, rows[index]))), None)
    if first_values is None:
        return full[0]

    def merit(index: int) -> tuple[bool, int]:
        cells = _trimmed(rows[index])
        return used <= len(cells) <= width, len(set(cells))

    wide = [index for index in range(first_values) if 2 * sum(map(bool, rows[index])) > used]
    return max(wide, key=merit, default=first_values)


def _are_names(cells: list[str]) -> bool:
    values = [cell for cell in cells if VALUE.fullmatch(cell)]
    # pandas numbers unnamed columns, so many whole numbers beside a word can still be a header.
    most = len(cells) if all(map(str.isdigit, values)) else len(cells) / 2
    return len(values) < most


def _column_names(header: list[str]) -> list[str]:
    header = [header[0].removeprefix("# "), *header[1:]]  # as numpy.savetxt writes it
    names: dict[str, None] = {}
    for index, name in enumerate(header):
        name = name or f"unnamed: {index}"
        while name in names:
            name = f"duplicate {index}: {name}"  # a prefix, so that `state_*` does not match it
        names[name] = None
    return list(names)


def _trimmed(row: list[str]) -> list[str]:
    end = len(row)
    while end and not row[end - 1]:
        end -= 1
    return row[:end]


def _typical(counts: Iterable[int]) -> int:
    return max(multimode(counts))
