"""Applying --names: telling the rows of data from a header or titles above them."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from offbeat.datasets.readers.textual.text import Text
from offbeat.datasets.roles import plain
from offbeat.errors import InputError, listing

VALUE = re.compile(r"[-+]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf)|\[[-+\[\s.]*\d.*", re.I | re.S)
ADVICE = "Name the columns, in order, with --names A,B,..."
_COMMENT = re.compile(r"#(?!([A-Z/0]+[!?]|N/A|#+)$)")  # and not a spreadsheet's error
_TRUTHS = ("true", "false")
_NO_VALUE = ("", "na", "n/a", "#n/a", "null", "none", "?", "-")

Cells = Sequence[str]


def check_count(text: Text, line: int, cells: int) -> None:
    if (count := len(text.hints.names)) != cells:
        problem = (
            f"--names gives {count:,} name{'s' * (count > 1)}, but the row has {cells:,} cells."
        )
        raise text.error(line, problem)


def above_data(text: Text, rows: Sequence[Cells]) -> tuple[int, list[str]]:
    """How many of a file's first rows hold no data, and the names in the file's own order."""
    names = list(text.hints.names)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"--names gives {listing(repeated)} more than once.")
    by_plain = {plain(name): name for name in names}
    body = [row for row in rows[1:] if len(row) >= len(names)]
    columns = list(zip(*(row[: len(names)] for row in body), strict=False))
    valued = [at for at, cells in enumerate(columns) if _mostly_values(cells)]
    skipped = 0
    for row in rows:
        own = [by_plain.get(plain(cell), "") for cell in row[: len(names)]]
        if sorted(own) == sorted(names):
            return skipped + 1, own
        if not _is_heading(row, valued, len(names)):
            break
        skipped += 1
    if skipped < len(rows) and _is_in_doubt(rows[skipped], rows[skipped + 1 :], bool(valued)):
        text.warn(
            "header",
            f"its first row ({listing(rows[skipped], 5)}) was read as data. If that is a header, "
            "remove it, or do without --names.",
        )
    return skipped, names


def _is_value(cell: str) -> bool:
    return bool(VALUE.fullmatch(cell)) or cell.lower() in _TRUTHS


def _is_word(cell: str) -> bool:
    return not _is_value(cell) and cell.lower() not in _NO_VALUE


def _mostly_values(cells: Cells) -> bool:
    return sum(map(_is_value, cells)) >= max(sum(map(_is_word, cells)), 1)


def _numbered(row: Cells) -> int:
    """How many cells begin the row as pandas numbers columns: an index, then 0, 1, 2..."""
    index = int(row[0] == "")
    run = list(takewhile(lambda pair: pair[1] == str(pair[0]), enumerate(row[index:])))
    return index + len(run) if len(run) > 1 else 0


def _is_heading(row: Cells, valued: Sequence[int], width: int) -> bool:
    """Whether it is a comment or a title, or has words where the columns have values."""
    if len(row) < width:
        return bool(_COMMENT.match(row[0])) or not any(map(_is_value, row))
    if _COMMENT.match(row[0]) and 0 in valued:
        return True
    numbered = _numbered(row)
    cells = [row[at] for at in valued if at >= numbered]
    return any(map(_is_word, cells)) and not any(map(_is_value, cells))


def _is_in_doubt(row: Cells, later: Sequence[Cells], has_values: bool) -> bool:
    if has_values:
        return _numbered(row) == len(row)
    recurs = any(a == b for other in later for a, b in zip(row, other, strict=False))
    return not recurs and not any(map(_is_value, row))
