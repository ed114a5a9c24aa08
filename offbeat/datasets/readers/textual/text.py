"""Decoded text, and what the readers of text formats share."""

import io
import re
from abc import abstractmethod
from collections.abc import Container, Iterator
from contextlib import closing
from typing import NamedTuple

import pyarrow as pa

from offbeat.core.encodings import codec_of
from offbeat.datasets import limits
from offbeat.datasets.readers.base import HEAD_BYTES, Part, Reader, SourceFile, reported_as
from offbeat.datasets.readers.textual.compression import compression_of, contents
from offbeat.errors import InputError

BLOCK_LENGTH = 4 << 20  # characters parsed at once; as Python objects they take ten times that
_TYPICAL_EXPANSION = 5
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_NPY_MAGIC = b"\x93NUMPY"  # its header is text, and its values may look like text


class Block(NamedTuple):
    """Whole lines of a text."""

    first_line: int
    text: str


class Text:
    """One file or zip member as characters, with every kind of line end turned into `\\n`."""

    def __init__(self, name: str, stream: io.BufferedReader) -> None:
        head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
        encoding, errors = codec_of(head)
        self.name = name
        self.start = head.decode(encoding, "replace")
        # Random bytes are one tenth control characters; fixed-width exports leave a few.
        controls = len(_CONTROL.findall(self.start))
        self.is_binary = controls > 1 + len(self.start) // 50 or head.startswith(_NPY_MAGIC)
        self._undecodable = f"{name}: damaged, or not in UTF-8, UTF-16 or Windows-1252"
        self._stream = io.TextIOWrapper(stream, encoding, errors)

    def read(self, length: int) -> str:
        with reported_as(self._undecodable):
            return self._stream.read(length)

    def blocks(self) -> Iterator[Block]:
        line = 1
        while text := self.read(BLOCK_LENGTH):
            with reported_as(self._undecodable):
                text += self._stream.readline(limits.LINE_LENGTH)
            last_line_start = text.rfind("\n", 0, -1) + 1
            if len(text) - last_line_start > limits.LINE_LENGTH:
                raise self.too_long(line + text.count("\n", 0, last_line_start))
            yield Block(line, text if text.endswith("\n") else text + "\n")
            line += text.count("\n")

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.name}, line {line}: {problem}")

    def too_long(self, line: int) -> InputError:
        return self.error(line, f"longer than the limit of {limits.LINE_LENGTH:,} characters.")


class TextReader(Reader):
    """A format made of text, in any supported compression and encoding."""

    @abstractmethod
    def recognises_text(self, text: Text) -> bool: ...

    @abstractmethod
    def read_text(self, text: Text, columns: Container[str] | None) -> Iterator[pa.Table]: ...

    def recognises(self, file: SourceFile, head: bytes) -> bool:
        with closing(contents(file)) as members:
            for member in members:
                text = Text(*member)
                return not text.is_binary and self.recognises_text(text)
        return False

    def parts(self, file: SourceFile) -> list[Part]:
        with file.open() as source:
            compressed = compression_of(source.read(HEAD_BYTES))
        return [Part(file, file.size * (_TYPICAL_EXPANSION if compressed else 1))]

    def read(self, part: Part, columns: Container[str] | None = None) -> Iterator[pa.Table]:
        with closing(contents(part.file)) as members:
            for member in members:
                text = Text(*member)
                if text.is_binary:
                    raise InputError(f"{text.name}: holds binary data, not {self.name}.")
                yield from self.read_text(text, columns)

    def first_table(self, file: SourceFile) -> pa.Table:
        return next(self.read(Part(file, file.size)), pa.table({}))
