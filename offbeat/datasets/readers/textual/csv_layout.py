"""Finds the separator and the header of a CSV file from its first lines."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from statistics import multimode

from offbeat.datasets import limits

SEPARATORS = "\t;|,"  # the comma loses ties: it is also a decimal mark and a list's separator
_SAMPLE_ROWS = 200
_SAMPLE_LENGTH = 1 << 18
_VALUE = re.compile(r"[-+]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf)|\[[-+\[\s.]*\d.*", re.I | re.S)

csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_LENGTH))


@dataclass(frozen=True)
class CsvLayout:
    separator: str
    names: list[str]
    header_line: int  # the last one, should a name hold a line break
    width: int  # cells in a typical row; more than the names when rows end in a separator
    has_header: bool
    agreement: float  # the share of sampled rows that are the header or fit it


Layout = CsvLayout  # its released name


def find_layout(sample: str) -> CsvLayout | None:
    """The reading of the sample that most rows agree with, if any gives two or more columns."""
    stated = re.match(r'"?sep=(.)"?\1*\n', sample, re.IGNORECASE)  # Excel's hint
    if stated:
        sample = sample[stated.end() - 1 :]
    separators = stated[1] if stated else SEPARATORS
    layouts = [_layout(sample, separator) for separator in separators if separator in sample]
    return max(filter(None, layouts), key=lambda layout: layout.agreement, default=None)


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


def _first_rows(sample: str, separator: str) -> tuple[list[int], list[list[str]]]:
    """The line on which each row ends, and its trimmed cells. Blank rows are left out."""
    end = sample.find("\n", _SAMPLE_LENGTH) + 1
    short = sample[:end] if end and sample.count("\n", 0, end) > 20 else sample
    reader = csv.reader(io.StringIO(short), delimiter=separator, skipinitialspace=True)
    stripped = ([cell.strip() for cell in row] for row in reader)
    found = [(reader.line_num, row) for row in islice(filter(any, stripped), _SAMPLE_ROWS)]
    return [line for line, _ in found], [row for _, row in found]


def _header_index(rows: list[list[str]], width: int) -> int:
    """The fullest row of words above the first row of values. Rows above it are titles."""
    used = _typical(len(_trimmed(row)) for row in rows)
    full = [index for index, row in enumerate(rows) if len(_trimmed(row)) >= used]
    first_values = next((index for index in full if any(map(_VALUE.fullmatch, rows[index]))), None)
    if first_values is None:
        return full[0]

    def merit(index: int) -> tuple[bool, int]:
        cells = _trimmed(rows[index])
        return used <= len(cells) <= width, len(set(cells))

    wide = [index for index in range(first_values) if 2 * sum(map(bool, rows[index])) > used]
    return max(wide, key=merit, default=first_values)


def _are_names(cells: list[str]) -> bool:
    values = [cell for cell in cells if _VALUE.fullmatch(cell)]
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
