"""Rewrites numbers that have decimal commas or thousands marks, such as 1.234,5, as 1234.5."""

from collections import defaultdict
from collections.abc import Container

import pyarrow as pa
import pyarrow.compute as pc

from offbeat.errors import InputError, printable

_LEAD = r"[1-9]\d{0,2}"
_SPACES = " '\u00a0\u202f"  # between thousands in French and Swiss exports
_EXPONENT = r"([eE][-+]?\d+)?"
_OTHER = {",": ".", ".": ","}


def _matches(cells: pa.ChunkedArray, number: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, f"^[-+]?({number})$")


def _plain(mark: str) -> str:
    return rf"\d*[{mark}]\d+{_EXPONENT}"


def _grouped(mark: str) -> str:
    """Numbers with thousands marks that can only have `mark` as their decimal mark."""
    other = _OTHER[mark]
    return rf"{_LEAD}(([{other}{_SPACES}]\d{{3}})+[{mark}]\d+|([{other}]\d{{3}}){{2,}})"


def _doubtful(mark: str) -> str:
    return rf"{_LEAD}[{mark}]\d{{3}}"


class DecimalMarks:
    """Learns from one file's tables, in order, which marks each column uses.

    Only 1,234 and 1.234 can be read two ways. Other cells of the column settle them, or else
    the other columns do; failing both, the file is refused, or in a tolerated column the cell is
    left empty.
    """

    def __init__(self, file_name: str, separator: str, tolerated: Container[str] = ()) -> None:
        self._tolerated = tolerated
        self._file_name = file_name
        self._separator = separator
        self._marks: dict[str, set[str]] = defaultdict(set)  # column -> decimal marks seen
        self._file_marks: set[str] = set()
        self._grouping: set[str] = set()  # columns seen with thousands marks
        self._rows_before = 0

    def normalised(self, table: pa.Table, wanted: list[str]) -> pa.Table:
        """The wanted columns. All are evidence, so the result does not depend on the choice."""
        columns = dict(zip(table.column_names, table.columns, strict=True))
        if "," in self._file_marks or any(map(_has_comma_number, columns.values())):
            for name, cells in columns.items():
                self._learn(name, cells)
            table = pa.table({name: self._rewritten(name, columns[name]) for name in wanted})
        self._rows_before += len(table)
        return table.select(wanted)

    def _learn(self, name: str, cells: pa.ChunkedArray) -> None:
        for mark in _OTHER:
            if pc.any(_matches(cells, _grouped(mark))).as_py():
                self._grouping.add(name)
                self._marks[name].add(mark)
            elif mark not in self._marks[name] and _holds(cells, mark):
                sure = pc.and_not(_matches(cells, _plain(mark)), _matches(cells, _doubtful(mark)))
                if pc.any(sure).as_py():
                    self._marks[name].add(mark)
        self._file_marks |= self._marks[name]

    def _rewritten(self, name: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        marks = self._marks[name] or self._file_marks
        if self._separator == "," and "." in self._file_marks and "," in self._marks[name]:
            return cells  # beside decimal points, a quoted "3,4" is a pair or a label
        for mark in _OTHER:
            is_decimal = marks == {mark} or (mark == "." and "," not in marks)
            is_thousands = marks == {_OTHER[mark]} and name in self._grouping
            if not is_decimal and not is_thousands and _holds(cells, mark):
                if name in self._tolerated:
                    cells = pc.if_else(_matches(cells, _doubtful(mark)), None, cells)
                self._refuse_doubtful(name, cells, mark)
        if name in self._grouping and len(marks) == 1:
            (mark,) = marks
            grouped = _matches(cells, f"{_grouped(mark)}|{_doubtful(_OTHER[mark])}")
            bare = pc.replace_substring_regex(cells, f"[{_OTHER[mark]}{_SPACES}]", "")
            cells = pc.if_else(grouped, bare, cells)
        if "," not in marks or not _holds(cells, ","):
            return cells
        return pc.if_else(
            _matches(cells, _plain(",")), pc.replace_substring(cells, ",", "."), cells
        )

    def _refuse_doubtful(self, name: str, cells: pa.ChunkedArray, mark: str) -> None:
        index = pc.index(_matches(cells, _doubtful(mark)), True).as_py()
        if index >= 0:
            cell = cells[index].as_py()
            raise InputError(
                f"{self._file_name}, data row {self._rows_before + index} (counted from 0), column "
                f"{printable(name)}: cannot tell whether the {mark!r} in {cell} marks decimals or "
                "thousands. Save the file with decimal points and no thousands marks."
            )


def _holds(cells: pa.ChunkedArray, character: str) -> bool:
    """A quick look at the raw bytes, which spares most columns the patterns."""
    buffers = (chunk.buffers()[2] for chunk in cells.chunks)
    return any(buffer and character.encode() in buffer.to_pybytes() for buffer in buffers)


def _has_comma_number(cells: pa.ChunkedArray) -> bool:
    number = f"{_plain(',')}|{_grouped(',')}|{_grouped('.')}"
    return _holds(cells, ",") and bool(pc.any(_matches(cells, number)).as_py())
