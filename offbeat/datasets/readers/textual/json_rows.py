"""Parses JSON text into row objects, one at a time."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from offbeat.datasets import limits
from offbeat.datasets.readers.textual.text import Block, Text
from offbeat.errors import printable

_CHUNK_LENGTH = 1 << 18
_CONTENT = re.compile(r"[^\s\ufeff]")  # files joined end to end keep their byte-order marks
_LONGEST_TOKEN = len("-Infinity")


class Row(NamedTuple):
    line: int
    length: int  # characters
    cells: dict[str, Any]


def starts_like_json(text: Text) -> bool:
    # Comments and code fences are not JSON, but are better refused as JSON than read as CSV.
    return re.match(r"\s*((//|#|```).*\n\s*)*(\{|\[\s*([\[\]{]|$))", text.start) is not None


def first_row(text: Text) -> dict[str, Any]:
    """The first row, from which a dialect is told. Empty when the text is not JSON."""
    row = next(rows(text), None) if starts_like_json(text) else None
    return row.cells if row else {}


def rows(text: Text, block: Block | None = None) -> Iterator[Row]:
    """The objects in a text, or in one block of it: one after another, or within arrays."""
    cursor = _Cursor(text, block, lambda _: "") if block else _Cursor(text, Block(1, ""), text.read)
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.row()
            continue
        while not cursor.take("]"):
            yield cursor.row()
            if not cursor.take(",") and cursor.peek() != "]":
                raise text.error(cursor.line, "expected ',' or ']'. Is the file cut short?")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {printable(key)} appears twice")
    return cells


class _Cursor:
    """A position in text that is read only as far as the current row needs."""

    _decoder = json.JSONDecoder(object_pairs_hook=_object)

    def __init__(self, text: Text, start: Block, read: Callable[[int], str]) -> None:
        self._text, self._read = text, read
        self.line, self._buffer = start
        self._position = 0

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while not (found := _CONTENT.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._extend():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def row(self) -> Row:
        if (first := self.peek()) != "{":
            found = repr(first) if first else "the end of the file"
            raise self._text.error(self.line, f"expected a row as a JSON object, found {found}.")
        while True:
            try:
                cells, end = self._decoder.raw_decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                at_end = error.pos >= len(self._buffer) - _LONGEST_TOKEN
                if (at_end or error.msg.startswith("Unterminated")) and self._extend():
                    continue
                where = self.line + self._buffer.count("\n", self._position, error.pos)
                problem = f"cut short or not valid JSON ({error.msg}: line {where})"
            except RecursionError:
                problem = f"nested deeper than the limit of {limits.NESTING}"
            except ValueError as error:
                problem = f"unreadable: {error}"
            raise self._text.error(self.line, f"the row is {problem}.")
        row = Row(self.line, end - self._position, cells)
        self._advance(end)
        return row

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        held = len(self._buffer) - self._position
        if held > limits.LINE_LENGTH:
            raise self._text.too_long(self.line)
        # Doubling keeps the repeated attempts at a long row linear in its length.
        more = self._read(min(max(held, _CHUNK_LENGTH), limits.LINE_LENGTH + 1 - held))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)
