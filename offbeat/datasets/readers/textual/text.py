"""Decoded text, and what the readers of text formats share."""

import codecs
import io
import re
from abc import abstractmethod
from collections.abc import Callable, Container, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from offbeat.core.encodings import codec_of
from offbeat.datasets import limits
from offbeat.datasets.readers.base import (
    HEAD_BYTES,
    WARNING_MARK,
    Hints,
    Part,
    Reader,
    SourceFile,
    reported_as,
)
from offbeat.datasets.readers.textual.compression import check_expansion, compression_of, contents
from offbeat.errors import InputError, printable

BLOCK_LENGTH = 4 << 20  # characters parsed at once; as Python objects they take ten times that
_NO_HINTS = Hints()
_TYPICAL_EXPANSION = 5
_STRAY_BYTES = re.compile("[\udc80-\udcff]+")  # as surrogateescape keeps them
_WORD = re.compile("[\\w\udc80-\udcff]{0,20}[\udc80-\udcff][\\w\udc80-\udcff]{0,20}")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_NPY_MAGIC = b"\x93NUMPY"  # its header is text, and its values may look like text


class Block(NamedTuple):
    """Whole lines of a text."""

    first_line: int
    text: str


class Text:
    """One file or zip member as characters, with every kind of line end turned into `\\n`."""

    def __init__(self, name: str, stream: io.BufferedReader, hints: Hints = _NO_HINTS) -> None:
        head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
        encoding, errors = codec_of(head, hints.encoding)
        self.name, self.hints = name, hints
        self._warnings: dict[str, str] = {}  # the first on each subject
        self.start = head.decode(encoding, "replace")
        # Random bytes are one tenth control characters; fixed-width exports leave a few.
        controls = len(_CONTROL.findall(self.start))
        self.is_binary = controls > 1 + len(self.start) // 50 or head.startswith(_NPY_MAGIC)
        tried = hints.encoding or "UTF-8, UTF-16 or Windows-1252"
        self._undecodable = f"{name}: damaged, or not in {tried} (--encoding NAME takes another)"
        self._is_lenient = errors != "strict"
        self._stream = io.TextIOWrapper(
            stream, encoding, "surrogateescape" if self._is_lenient else errors
        )
        if not encoding.startswith("utf") and _shows_utf_8(head):
            self.warn("encoding", f"it looks like UTF-8, but was read with --encoding {encoding}.")

    def read(self, length: int) -> str:
        return self._decoded(self._stream.read, length)

    def warn(self, subject: str, doubt: str) -> None:
        self._warnings.setdefault(subject, f"{self.name}: {doubt}")

    def warnings_about(self, table: pa.Table) -> str:
        """An encoding is in no doubt where it touches only titles and unread columns."""
        return " ".join(
            warning
            for subject, warning in self._warnings.items()
            if subject != "encoding" or not _is_ascii(table)
        )

    def _decoded(self, read: Callable[[int], str], length: int) -> str:
        """Bytes that are not UTF-8 are taken as Windows-1252, which no file can confirm."""
        with reported_as(self._undecodable):
            text = read(length)
            if text.isascii() or not self._is_lenient or not (stray := _STRAY_BYTES.search(text)):
                return text
            word = _WORD.findall(text, max(stray.start() - 20, 0), stray.end() + 20)[0]
            self.warn(
                "encoding",
                f"it is not UTF-8, so it was read as Windows-1252, which gives "
                f"{printable(repr(_as_western(word)))}. Name its encoding with --encoding: cp1252 "
                "if that is right, or else another, such as cp1251, gbk or cp932.",
            )
            return _as_western(text)

    def blocks(self) -> Iterator[Block]:
        line = 1
        while text := self.read(BLOCK_LENGTH):
            text += self._decoded(self._stream.readline, limits.LINE_LENGTH)
            last_line_start = text.rfind("\n", 0, -1) + 1
            if len(text) - last_line_start > limits.LINE_LENGTH:
                raise self.too_long(line + text.count("\n", 0, last_line_start))
            yield Block(line, text if text.endswith("\n") else text + "\n")
            line += text.count("\n")

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.name}, line {line}: {problem}")

    def too_long(self, line: int) -> InputError:
        return self.error(line, f"longer than the limit of {limits.LINE_LENGTH:,} characters.")


def _as_western(text: str) -> str:
    return _STRAY_BYTES.sub(
        lambda run: run[0].encode(errors="surrogateescape").decode("cp1252"), text
    )


def _is_ascii(table: pa.Table) -> bool:
    """Nested cells are not looked into, and count against it."""
    return "".join(table.column_names).isascii() and all(
        pc.all(pc.string_is_ascii(cells), min_count=0).as_py()
        if cells.type == pa.string()
        else not pa.types.is_nested(cells.type)
        for cells in table.columns
    )


def _shows_utf_8(head: bytes) -> bool:
    with suppress(UnicodeDecodeError):
        return not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    return False


class TextReader(Reader):
    """A format made of text, in any supported compression and encoding."""

    @abstractmethod
    def recognises_text(self, text: Text) -> bool: ...

    @abstractmethod
    def read_text(self, text: Text, columns: Container[str] | None) -> Iterator[pa.Table]: ...

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        with closing(contents(file)) as members:
            for member in members:
                text = Text(*member, file.hints)
                return not text.is_binary and self.recognises_text(text)
        return False

    def parts(self, file: SourceFile) -> list[Part]:
        with file.open() as source:
            compressed = compression_of(source.read(HEAD_BYTES))
        if compressed:
            check_expansion(file)
        return [Part(file, file.size * (_TYPICAL_EXPANSION if compressed else 1))]

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with closing(contents(part.file)) as members:
            for member in members:
                text = Text(*member, part.file.hints)
                if text.is_binary:
                    raise InputError(f"{text.name}: holds binary data, not {self.name}.")
                for table in self.read_text(text, columns):
                    doubts = text.warnings_about(table)
                    yield table.replace_schema_metadata({WARNING_MARK: doubts}) if doubts else table

    def first_table(self, file: SourceFile) -> pa.Table:
        return next(self.read(Part(file, file.size)), pa.table({}))
