"""Parses JSON text into row objects, one at a time."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from offbeat.datasets import limits
from offbeat.datasets.readers.textual.given_names import ADVICE, above_data, check_count
from offbeat.datasets.readers.textual.text import Block, Text
from offbeat.errors import printable

_CHUNK_LENGTH = 1 << 18
_SAMPLE_ROWS = 20
_CONTENT = re.compile(r"[^\s\ufeff]")  # files joined end to end keep their byte-order marks
_LONGEST_TOKEN = len("-Infinity")


class Row(NamedTuple):
    line: int
    length: int  # characters
    cells: Any  # by name, in every row that leaves this module


def starts_like_json(text: Text) -> bool:
    # Comments and code fences are not JSON, but are better refused as JSON than read as CSV.
    start = re.sub(r"\A\s*((//|#|```).*\n\s*)*", "", text.start)
    if re.match(r"\{|\[\s*([\[\]{]|$)", start):
        return True
    # An array on each line, unlike a CSV file that begins with a title or a cell in brackets.
    line, *rest = start.split("\n", 1)
    if not line.startswith("[") or "," not in line:
        return False
    with suppress(ValueError, RecursionError):
        return bool(json.loads(line))
    return not rest and bool(text.hints.names) and not re.search(r"\]\s*[;|\t]", line)


def first_row(text: Text) -> dict[str, Any]:
    """The first row, from which a dialect is told. Empty when the text is not JSON."""
    row = next(rows(text), None) if starts_like_json(text) else None
    return row.cells if row else {}


def rows(text: Text, block: Block | None = None) -> Iterator[Row]:
    """The rows in a text, or in one block of it: one after another, or within arrays."""
    cursor = _Cursor(text, block, lambda _: "") if block else _Cursor(text, Block(1, ""), text.read)
    if text.hints.names and cursor.peek() == "[":
        yield from _named(text, _listed_rows(cursor, len(text.hints.names)))
    while cursor.peek():
        yield from cursor.items(cursor.row) if cursor.take("[") else [cursor.row()]


def _listed_rows(cursor: "_Cursor", count: int) -> Iterator[Row]:
    """The first array tells whether each array is a row of `count` cells, or holds rows."""
    line = cursor.line
    cursor.take("[")
    rest = cursor.items(cursor.value)
    head = list(islice(rest, count + 1))
    kinds = {type(item.cells) for item in head}
    are_rows = kinds == {list} and (len(head) != count or all(len(i.cells) == count for i in head))
    if kinds <= {dict} or are_rows:
        yield from chain(head, rest)
        while cursor.take("["):
            yield from cursor.items(cursor.value)
        return
    yield Row(line, sum(item.length for item in head), [item.cells for item in chain(head, rest)])
    while cursor.peek():
        yield cursor.value()


def _named(text: Text, listed: Iterator[Row]) -> Iterator[Row]:
    head = list(islice(listed, _SAMPLE_ROWS))
    spelled = [
        [cell if isinstance(cell, str) else "" if cell is None else "0" for cell in row.cells]
        for row in head
        if isinstance(row.cells, list) and len(row.cells) == len(text.hints.names)
    ]
    skipped, names = above_data(text, spelled if len(spelled) == len(head) else [])
    for row in chain(head[skipped:], listed):
        if isinstance(row.cells, dict):
            yield row
        else:
            check_count(text, row.line, len(row.cells) if isinstance(row.cells, list) else 1)
            yield Row(row.line, row.length, dict(zip(names, row.cells, strict=True)))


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

    def items(self, item: Callable[[], Row]) -> Iterator[Row]:
        """Those of the array that has just been opened."""
        while not self.take("]"):
            yield item()
            if not self.take(",") and self.peek() != "]":
                raise self._text.error(self.line, "expected ',' or ']'. Is the file cut short?")

    def row(self) -> Row:
        if (first := self.peek()) != "{":
            found = repr(first) if first else "the end of the file"
            is_listed = first and first in '["-0123456789' and not self._text.hints.names
            advice = f" Are the rows arrays? {ADVICE}" if is_listed else ""
            problem = f"expected a row as a JSON object, found {found}.{advice}"
            raise self._text.error(self.line, problem)
        return self.value()

    def value(self) -> Row:
        self.peek()
        while True:
            try:
                cells, end = self._decoder.raw_decode(self._buffer, self._position)
                # A number may go on in the text that has not been read yet.
                may_go_on = type(cells) in (int, float) and end >= len(self._buffer) - len("e+")
                if may_go_on and self._extend():
                    continue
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
